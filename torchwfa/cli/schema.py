"""Every key of the configuration, with its type. The files in configs/ say what each means."""

import difflib
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any

from omegaconf import MISSING, DictConfig, OmegaConf
from omegaconf.errors import ValidationError

from torchwfa.checks import check_choice


@dataclass
class Env:
    name: str = MISSING


@dataclass
class World(Env):
    """One of ours."""

    gauges: int | None = None


@dataclass
class Tiger(World):
    noise_bits: int = 0


@dataclass
class Gridworld(World):
    maze: str = "rooms"
    path: str | None = None


@dataclass
class Pocman(World):
    sparse: bool = False


@dataclass
class Pomdp(World):
    path: str = MISSING


@dataclass
class Gym(Env):
    id: str = MISSING
    options: dict[str, Any] = field(default_factory=dict)
    copies: int = 64


@dataclass
class Log(Env):
    path: str = MISSING
    action: Any = None
    reward: str | None = None
    cost: str | None = None
    observation: Any = None
    next_observation: Any = None
    episode: str | None = None
    step: str | None = None
    terminated: str | None = None
    truncated: str | None = None
    probability: str | None = None
    allowed: str | None = None
    bins: Any = None
    missing: Any = None
    sees_rewards: bool = False
    encoding: str | None = None


@dataclass
class Data:
    """Counts are floats, since that is how Hydra reads 1e6."""

    steps: float = 100_000
    rounds: Any = None
    episode_length: float | None = None
    seconds: float | None = None


@dataclass
class Init:
    name: str = "auto"
    size: int | None = None


@dataclass
class Model:
    name: str = "auto"
    states: int | None = None
    search: bool = False


@dataclass
class Planner:
    name: str = "point_based"
    seconds: float | None = None


@dataclass
class Trainer:
    max_epochs: int | None = None
    learning_rate: float | None = None
    returns_weight: float = 0.3
    accelerator: str = "cpu"
    devices: int = 1
    logger: Any = None
    callbacks: Any = None


@dataclass
class Controller:
    nodes: int | None = None


@dataclass
class Evaluation:
    episodes: float = 4000


@dataclass
class Config:
    env: Env = field(default_factory=Env)
    data: Data = field(default_factory=Data)
    init: Init = field(default_factory=Init)
    model: Model = field(default_factory=Model)
    planner: Planner = field(default_factory=Planner)
    trainer: Trainer = field(default_factory=Trainer)
    controller: Controller = field(default_factory=Controller)
    evaluation: Evaluation = field(default_factory=Evaluation)
    seed: int = 0
    gamma: float | None = None
    horizon: int | None = None
    renewal: Any = None
    rules: Any = None
    candidate: str = "auto"
    estimate: bool = True
    shield: bool = True
    report: bool = True
    export: bool = True
    resume: str | None = None


ENVS = {kind.__name__.lower(): kind for kind in (Tiger, Gridworld, Pocman, Pomdp, Gym, Log)}
_KINDS = {"Integer": "a whole number", "Float": "a number", "bool": "true or false", "string": "one name"}


def typed(cfg: DictConfig) -> Config:
    """Refuses an unknown key, a missing one, or a value of the wrong type."""
    for key in sorted(OmegaConf.missing_keys(cfg)):
        raise ValueError(f"{key} is needed: add {key}=... to the command")
    given: Any = OmegaConf.to_container(cfg, resolve=True)
    check_choice("env.name", name := OmegaConf.select(cfg, "env.name"), ENVS)
    blank = Config(env=ENVS[name]())
    try:
        config = OmegaConf.to_object(OmegaConf.merge(blank, _known(given, blank, "")))
    except ValidationError as error:
        fault, key = str(error).splitlines()[0], str(error.full_key)
        kind = next((f"must be {words}" for word, words in _KINDS.items() if word in fault), None)
        raise ValueError(f"{key} {kind}; got {error.value!r}" if kind else f"{key}: {fault}") from None
    assert isinstance(config, Config)
    return config


def _known(given: Any, blank: Any, prefix: str) -> Any:
    """Without the user's own keys, such as +tag=a. Those may stand at the top, unless they look like ours."""
    if not is_dataclass(blank):
        return given
    keys = [own.name for own in fields(blank)]
    if not isinstance(given, dict):
        raise ValueError(
            f"{prefix[:-1]} holds the keys {', '.join(keys)}; set one, such as {prefix}{keys[-1]}="
        )
    for key in set(given) - set(keys):
        if alike := difflib.get_close_matches(str(key), keys, 1, 0.6 if prefix else 0.75):
            raise ValueError(f"there is no key {prefix}{key}; did you mean {prefix}{alike[0]}?")
        if prefix:
            raise ValueError(f"there is no key {prefix}{key}; here {prefix[:-1]} has {', '.join(keys)}")
    return {key: _known(given[key], getattr(blank, key), f"{prefix}{key}.") for key in keys if key in given}
