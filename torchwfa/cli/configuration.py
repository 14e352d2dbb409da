"""From the configuration to the library's own terms."""

import dataclasses
import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium
from hydra.errors import HydraException, OverrideParseException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

import torchwfa
from torchwfa.checks import MAX_SENSORS, MAX_STEPS, check_choice, check_count
from torchwfa.cli import schema
from torchwfa.cli.schema import Config
from torchwfa.data.stream import Data
from torchwfa.envs.environment import Environment
from torchwfa.envs.gauges import TELLING_GAUGES
from torchwfa.envs.gym_import import MOST_COPIES, SimulatorError, made_by_id
from torchwfa.evaluation.returns import episode_steps
from torchwfa.evaluation.simulation import MAX_EPISODES
from torchwfa.formats.tokens import read_text
from torchwfa.learning.settings import ACCELERATORS, Settings
from torchwfa.planning.distillation import MAX_PAIRS, check_distillable
from torchwfa.ranks import ALONE, Ranks

log = logging.getLogger(__name__)

# An installed package holds its own copy; a checkout keeps them beside it.
_PACKAGE = Path(__file__).resolve().parents[1]
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"

_MOST_DEVICES = 256
_UNKNOWN_KEY = re.compile(r"Could not override '(\w+)'")
_PLUGIN = re.compile(r"Could not find 'hydra/(?:launcher|sweeper)/(joblib|optuna|submitit)")

OmegaConf.register_new_resolver(
    "if_set", lambda key, then, other: other if key is None else then, replace=True
)


@contextmanager
def faults_as_value_errors() -> Iterator[None]:
    try:
        yield
    except (SimulatorError, HydraException, OmegaConfBaseException) as error:
        if plugin := _PLUGIN.search(str(error)):
            raise ValueError(
                f"Hydra's {plugin[1]} plugin is needed: pip install 'torchwfa[{plugin[1]}]'"
            ) from error
        if (key := _UNKNOWN_KEY.search(str(error))) and key[1] in schema.Log.__dataclass_fields__:
            raise ValueError(f"{key[1]} is an option of the log: write env.{key[1]}=") from error
        advice = """\nQuote a name with brackets, commas or accents twice, as in 'env.cost="Paid (€)"'"""
        raise ValueError(str(error) + advice * isinstance(error, OverrideParseException)) from error


def checked(cfg: DictConfig) -> Config:
    """Every check that reads no file, and does not depend on the machine that will do the work."""
    config = schema.typed(cfg)
    trainer, data = config.trainer, config.data
    check_choice("trainer.accelerator", trainer.accelerator, ACCELERATORS)
    settings = settings_of(
        dataclasses.replace(config, trainer=dataclasses.replace(trainer, accelerator="cpu"))
    )
    check_count("trainer.devices", trainer.devices, most=_MOST_DEVICES)
    check_count("data.steps", whole(data.steps), most=MAX_STEPS)
    check_count("evaluation.episodes", whole(config.evaluation.episodes), least=2, most=MAX_EPISODES)
    if data.episode_length is not None:
        check_count("data.episode_length", whole(data.episode_length))
    if config.controller.nodes is not None:
        check_distillable(settings.objective)
        check_count("controller.nodes", config.controller.nodes, most=MAX_PAIRS)
    if isinstance(config.env, schema.Gym):
        check_count("env.copies", config.env.copies, most=MOST_COPIES)
    if getattr(config.env, "path", None) is None and (env := environment_of(config.env)) is not None:
        episode_steps(settings.objective, env)
    if in_rounds(config):
        settings.check_grows()
        if trainer.devices > 1:
            raise ValueError(
                "learning in rounds runs in one process: leave out trainer=ddp, or sweep over seeds"
            )
    return config


def gymnasium_maker(env: schema.Env) -> Callable[[], gymnasium.Env]:
    assert isinstance(env, schema.Gym)
    return partial(made_by_id, env.id, **env.options)


def environment_of(env: schema.Env) -> Environment | None:
    """The process, if it is one of ours; None for a log or Gymnasium."""
    if (world := _world(env)) is None or (gauges := getattr(env, "gauges", None)) is None:
        return world
    idle = check_count("env.gauges", gauges, least=TELLING_GAUGES, most=MAX_SENSORS) - TELLING_GAUGES
    return torchwfa.with_gauges(world, idle)


def _world(env: schema.Env) -> Environment | None:
    match env:
        case schema.Tiger(noise_bits=bits):
            return torchwfa.with_noise(torchwfa.tiger(), bits) if bits else torchwfa.tiger()
        case schema.Gridworld(maze=maze, path=path):
            return torchwfa.gridworld(maze if path is None else read_text(path))
        case schema.Pocman(sparse=sparse):
            return torchwfa.pocman(sparse)
        case schema.Pomdp(path=path):
            return torchwfa.read_pomdp(path)
    return None


def log_of(env: schema.Log, ranks: Ranks = ALONE) -> Data:
    from torchwfa.formats.parquet import holds_parquet  # these import pandas
    from torchwfa.formats.streaming import shared_stream

    options = dataclasses.asdict(env)
    path, _ = Path(options.pop("path")), options.pop("name")
    if ranks.led(partial(holds_parquet, path)):
        log.info("Reading %s", path)
        return shared_stream(path, ranks, **options)
    return ranks.led(partial(torchwfa.read_log, path, **options))


def rounds_of(config: Config) -> int | None:
    """None, to choose them from the steps."""
    given = config.data.rounds
    if given is None:
        return None if config.env.name == "gym" else 1
    if config.env.name == "log" and given != 1:
        raise ValueError("data.rounds needs a simulator to collect more steps from, and env=log has none")
    return None if given == "auto" else check_count("data.rounds, unless it is auto,", given)


def in_rounds(config: Config) -> bool:
    return rounds_of(config) != 1 or config.env.name == "gym"


def settings_of(config: Config, env: Environment | None = None) -> Settings:
    own_discount = None if env is None else env.discount
    return Settings(
        gamma=next(gamma for gamma in (config.gamma, own_discount, Settings.gamma) if gamma is not None),
        horizon=config.horizon,
        renewal=config.renewal,
        rules=config.rules,
        candidate=config.candidate,
        seed=config.seed,
        num_states=config.model.states,
        model=config.model.name,
        init=config.init.name,
        sketch_size=config.init.size,
        search=config.model.search,
        max_epochs=config.trainer.max_epochs,
        learning_rate=config.trainer.learning_rate,
        returns_weight=config.trainer.returns_weight,
        accelerator=config.trainer.accelerator,
        planner=config.planner.name,
        planner_seconds=config.planner.seconds,
        estimate=config.estimate,
        shield=config.shield,
    )


def whole(number: Any) -> Any:
    return int(number) if isinstance(number, float) and number.is_integer() else number
