"""Every choice that `fit` offers, checked before any work starts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from torchwfa.checks import check_choice, check_count, check_seed, check_weight
from torchwfa.models.emission import Emission
from torchwfa.models.emissions import FAMILIES, family_named
from torchwfa.planning.solve import check_planner
from torchwfa.policies.choice import CANDIDATES, MODEL
from torchwfa.policies.objective import Objective
from torchwfa.spectral.start import METHODS, check_sketch_size, check_states

ACCELERATORS = ("cpu", "cuda")
DENSE_MODELS = ("stochastic", "signed")
"""These read several sensors as one observation."""
CODEBOOK = "codebook"
EPOCHS, _STATES_BESIDE_A_CRITIC = 20, 4
# Any other family of emissions names a tensor train of its own.
MODELS = (
    "auto",
    "stochastic",
    "tt",
    "signed",
    CODEBOOK,
    *(name for name in FAMILIES if name != "categorical"),
)


def family_of(model: str) -> type[Emission]:
    return family_named(model if model in FAMILIES else "categorical")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """See `fit`."""

    gamma: float = 0.95
    horizon: int | None = None
    renewal: Mapping[str, float] | None = None
    rules: str | Sequence[str] | None = None
    prices: Mapping[str, Any] | None = None
    seed: int = 0
    num_states: int | None = None
    candidate: str = "auto"
    model: str = "auto"
    init: str = "auto"
    sketch_size: int | None = None
    search: bool = True
    pause_at: int | None = None
    """The states past which the search does not grow for now."""
    max_epochs: int | None = None
    learning_rate: float | None = None
    returns_weight: float = 0.3
    accelerator: str = "cpu"
    planner: str = "point_based"
    planner_seconds: float | None = None
    estimate: bool = True
    shield: bool = True
    loggers: Sequence[Any] = ()
    callbacks: Sequence[Any] = ()

    def __post_init__(self) -> None:
        check_seed(self.seed)
        check_states(self.num_states)
        check_choice("model", self.model, MODELS)
        check_choice("candidate", self.candidate, ("auto", *CANDIDATES))
        if self.candidate not in ("auto", MODEL) and (self.horizon or self.renewal):
            raise ValueError(
                f"candidate={self.candidate} takes no horizon or renewal; only the model plans for those"
            )
        check_choice("init", self.init, (*METHODS, "random"))
        check_sketch_size(self.sketch_size)
        for name in ("search", "estimate", "shield"):
            if not isinstance(getattr(self, name), bool):
                raise ValueError(f"{name} must be true or false; got {getattr(self, name)!r}")
        if self.max_epochs is not None:
            check_count("max_epochs", self.max_epochs, least=0)
        if self.learning_rate is not None:
            check_weight("learning_rate", self.learning_rate)
        check_weight("returns_weight", self.returns_weight)
        check_choice("accelerator", self.accelerator, ACCELERATORS)
        if self.accelerator == "cuda" and not torch.cuda.is_available():
            raise ValueError("accelerator is cuda, but torch sees no GPU; use cpu")
        check_planner(self.planner, self.planner_seconds, self.objective)
        if self.loggers or self.callbacks:
            _check_watchers(self.loggers, self.callbacks)

    @cached_property
    def objective(self) -> Objective:
        return Objective.checked(self.gamma, self.horizon, self.renewal, self.rules, self.prices)

    @property
    def searches(self) -> bool:
        """Signed weights have no states to merge: the singular values choose their number."""
        return self.search and self.model != "signed"

    @property
    def epochs(self) -> int:
        """Of fine-tuning. It seldom betters a search, so after one it runs only for those who set it up."""
        if self.max_epochs is not None:
            return self.max_epochs
        own = self.learning_rate, self.returns_weight, self.accelerator
        usual = own == (Settings.learning_rate, Settings.returns_weight, Settings.accelerator)
        return 0 if self.searches and usual and not (self.loggers or self.callbacks) else EPOCHS

    @property
    def wanted(self) -> str:
        """The candidate. Whoever says what model to fit, or how to plan on it, is asking for that plan."""
        shaped = self.num_states or self.model != "auto" or not self.search or self.planner != "point_based"
        return (
            MODEL if self.candidate == "auto" and (shaped or self.horizon or self.renewal) else self.candidate
        )

    def beside_a_critic(self) -> "Settings":
        """For a model that will not choose the actions, and so may be small."""
        model = "tt" if self.model == "auto" else self.model  # which tries no codebook
        return replace(self, model=model, num_states=self.num_states or _STATES_BESIDE_A_CRITIC, max_epochs=0)

    def check_grows(self) -> None:
        if not self.searches:
            raise ValueError(
                "learning in rounds grows the states, so it needs a stochastic model and search=true"
            )

    def generator(self) -> torch.Generator:
        return torch.Generator().manual_seed(int(self.seed))


def _check_watchers(loggers: Sequence[Any], callbacks: Sequence[Any]) -> None:
    import pytorch_lightning as pl

    for watcher in callbacks:
        if not isinstance(watcher, pl.Callback):
            raise ValueError(f"each of callbacks must be a Lightning Callback; got {watcher!r}")
    for watcher in loggers:
        if not isinstance(watcher, pl.loggers.Logger):
            raise ValueError(f"logger must be a Lightning Logger, or a list of them; got {watcher!r}")
