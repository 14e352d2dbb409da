"""What the learner's two parametrisations have in common."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor, nn

from torchwfa import functional
from torchwfa.automata.wfa import WFA
from torchwfa.checks import check_cells, check_count


class Events(NamedTuple):
    """What each of the learner's symbols stands for. Each field is [events] integers.

    An event is a step with its reward: rewards teach the learner, although the agent never sees them.
    With O observations, observation O says that the process ended, and O + 1 that the reading is missing.
    """

    action: Tensor
    observation: Tensor
    level: Tensor


class ProcessWFA(WFA, ABC):
    """A model of P(observations, rewards | actions), which is a WFA for g under the uniform policy.

    Its β, B and τ are computed from its parameters, over symbols action · observations + observation.

    Attributes:
        reward_levels: [actions, levels], float64: the reward that each level stands for.
        reward_offsets: [k, actions]: the part of the expected reward that levels are too coarse to hold.
    """

    reward_levels: Tensor
    reward_offsets: Tensor

    def __init__(self, num_observations: int, num_states: int, reward_levels: Tensor) -> None:
        nn.Module.__init__(self)  # WFA's own would make β, B and τ free parameters
        self.num_actions = len(reward_levels)
        self.num_observations = check_count("num_observations", num_observations)
        k = check_count("num_states", num_states)
        check_cells("B", self.num_actions, max(num_observations, reward_levels.shape[1]), k, k)
        self.register_buffer("reward_levels", reward_levels.double().clone())
        self.register_buffer("reward_offsets", torch.zeros(k, self.num_actions))

    @abstractmethod
    def starts(self) -> Tensor:
        """[observations + 2, k]: the start, times the probability of each first observation; the start
        where none is seen; and the state in the middle of an episode, of which nothing is known."""

    @abstractmethod
    def unit(self) -> Tensor:
        """[k]: a state's product with this is its probability."""

    @abstractmethod
    def event_operators(self, events: Events) -> Tensor:
        """[events, k, k]: the matrix of each event, given its action."""

    @abstractmethod
    def operators(self) -> Tensor:
        """[actions, observations, k, k]: the matrix of each observation, given the action."""

    @abstractmethod
    def level_probabilities(self) -> Tensor:
        """[actions, k, levels]"""

    @abstractmethod
    def log_probabilities(self, states: Tensor, log_scale: Tensor, events: Events, symbols: Tensor) -> Tensor:
        """log P(event | history, action), [batch, time], from the scan of those symbols [batch, time]."""

    def scan_events(
        self, events: Events, starts: Tensor, symbols: Tensor, lengths: Tensor
    ) -> tuple[Tensor, Tensor]:
        """`scan` for strings of events [batch, time], which begin in these rows [batch] of `starts()`."""
        return functional.scan(self.starts()[starts], self.event_operators(events), symbols, lengths)

    def beliefs(self, states: Tensor) -> Tensor:
        """Scanned states [..., k], scaled to probability 1: as they are, while no weight is negative."""
        return states

    def rewards(self) -> Tensor:
        """R, [k, actions]."""
        probabilities = self.level_probabilities()
        levels = self.reward_levels.to(probabilities.dtype)
        return torch.einsum("asl,al->sa", probabilities, levels) + self.reward_offsets

    @property
    def beta(self) -> Tensor:  # type: ignore[override]
        return self.starts()[self.num_observations]

    @property
    def B(self) -> Tensor:  # type: ignore[override]
        return self.operators().flatten(0, 1) / self.num_actions

    @property
    def tau(self) -> Tensor:  # type: ignore[override]
        return self.rewards().mean(dim=1)

    @property
    def num_symbols(self) -> int:
        return self.num_actions * self.num_observations

    @property
    def num_states(self) -> int:
        return len(self.reward_offsets)
