"""What every built-in process offers to a simulator."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from torchwfa.data.names import Named
from torchwfa.data.trajectories import MISSING


class Step(NamedTuple):
    observation: NDArray
    """[batch], or [batch, sensors]: indices; or with real-valued sensors, floats as an agent takes them."""
    reward: NDArray
    """[batch]"""
    terminated: NDArray
    """[batch]"""


class Episodes(ABC):
    """A batch of episodes under way, with their hidden state."""

    first: NDArray | None = None
    """What each showed before the first action, if anything."""
    truncated: NDArray = np.array(False)
    """[batch]: whether each has been cut short by the environment itself."""
    survival: NDArray = np.array(1.0)
    """[batch]: the chance that each outlived the last step, where they do not end by lot."""
    allowed: NDArray | None = None
    """[batch, actions]: which may be taken next; None, for all."""
    hidden: NDArray | None = None
    """[batch]: each one's state, if the world is a learned model."""

    @abstractmethod
    def step(self, action: NDArray) -> Step:
        """action: [batch], in range. What an episode gives after it has ended is not read."""

    def step_alone(self, action: int) -> tuple[Any, float, bool]:
        """The same for a batch of one, without that axis. Its rewards are not averaged."""
        observation, reward, terminated = self.step(np.array([action]))
        return observation[0], float(reward[0]), bool(terminated[0])


class Environment(Named, ABC):
    """A process that can be simulated."""

    discount: float | None
    _most_at_once = 1_000_000

    @abstractmethod
    def _begin(self, batch_size: int, rng: np.random.Generator, averaged: bool) -> Episodes:
        """averaged: pay each reward's expectation given the history, if that is known."""

    def _may_end_after(self, steps: int) -> bool:
        """Whether it may have an end of its own, such as a time limit, that a cut at this step would hide."""
        return False

    def _to_stored(self) -> dict[str, Any]:
        """What it remembers between episodes. Ours draw on the generator that they are given."""
        return {}

    def _restore(self, stored: dict[str, Any]) -> None:
        pass


def blank(observation: NDArray, rows: NDArray) -> None:
    """Make these rows' readings missing."""
    observation[rows] = np.nan if observation.dtype.kind == "f" else MISSING


def check_environment(env: object) -> None:
    if not isinstance(env, Environment):
        raise ValueError(f"expected a POMDP or a built-in environment; got {type(env).__name__}")


def checked_actions(action: ArrayLike, batch_size: int, num_actions: int) -> NDArray:
    action = np.asarray(action)
    if action.shape != (batch_size,) or action.dtype.kind not in "iu":
        raise ValueError(f"action must be {batch_size} integers, one for each episode")
    if action.min() < 0 or action.max() >= num_actions:
        raise ValueError(f"an action is out of range: they run from 0 to {num_actions - 1}")
    return action.astype(np.int64)
