"""What the learner's parametrisations have in common."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from torchwfa.automata.wfa import WFA
from torchwfa.checks import check_cells, check_count
from torchwfa.data.events import Events, Openings
from torchwfa.data.names import Names
from torchwfa.models.filter import Filter

_IMAGINED_EPISODES = 4


def trust_in_start(episodes: int) -> float:
    """A start fitted to few episodes is far too sure of itself. The rest goes to a moment in mid-episode."""
    return episodes / (episodes + _IMAGINED_EPISODES)


class ProcessWFA(WFA, ABC):
    """A model of P(observations, rewards | actions), which is a WFA for g under the uniform policy.

    Its β, B and τ are computed from its parameters, over symbols action · observations + observation.

    Attributes:
        factor_sizes: how many values each factor of an observation takes.
        reward_levels: [actions, levels], float64 on the CPU: the reward that each level stands for.
        reward_offsets: [k, actions]: the part of the expected reward that levels are too coarse to hold.
    """

    reward_levels: Tensor
    reward_offsets: Tensor

    def __init__(self, factor_sizes: Sequence[int], num_states: int, reward_levels: Tensor) -> None:
        nn.Module.__init__(self)  # WFA's own would make β, B and τ free parameters
        self.num_actions = len(reward_levels)
        self.factor_sizes = tuple(check_count("num_observations", size) for size in factor_sizes)
        k = check_count("num_states", num_states)
        check_cells("the transitions", *reward_levels.shape, k, k)
        check_cells("the emissions", len(factor_sizes), self.num_actions, k, max(factor_sizes))
        # Not a buffer: `.to()` would round it to the weights' dtype, or fail on MPS, which has no float64.
        self.reward_levels = reward_levels.cpu().double().clone()
        self.register_state_dict_post_hook(_store_levels)
        self.register_load_state_dict_pre_hook(_restore_levels)
        self.register_buffer("reward_offsets", torch.zeros(k, self.num_actions))

    @abstractmethod
    def scan_events(
        self, events: Events, first: Openings, x: Tensor, lengths: Tensor
    ) -> tuple[Tensor, Tensor]:
        """`scan` for strings of events x [batch, time], after their openings."""

    @abstractmethod
    def log_probabilities(self, states: Tensor, log_scale: Tensor, events: Events, x: Tensor) -> Tensor:
        """log P(event | history, action), [batch, time], from the scan of those strings."""

    @abstractmethod
    def beliefs(self, states: Tensor) -> Tensor:
        """Scanned states [..., k], scaled to probability 1."""

    @abstractmethod
    def operators(self) -> Tensor:
        """[actions, observations, k, k]: the matrix of each observation, given the action."""

    @abstractmethod
    def transitions(self) -> Tensor:
        """[actions, k, k]: `operators` summed over the observations."""

    @abstractmethod
    def level_probabilities(self) -> Tensor:
        """[actions, k, levels]"""

    @abstractmethod
    def _deployed(self, names: Names, episodes: int, missing: NDArray) -> Filter:
        """A float64 copy for an agent, from a log of so many episodes. missing: as in `Model`."""

    def rewards(self) -> Tensor:
        """R, [k, actions]."""
        probabilities = self.level_probabilities()
        levels = self.reward_levels.to(probabilities)
        return torch.einsum("asl,al->sa", probabilities, levels) + self.reward_offsets

    @property
    def B(self) -> Tensor:  # type: ignore[override]
        check_cells("the dense B", self.num_symbols, self.num_states, self.num_states)
        return self.operators().flatten(0, 1) / self.num_actions

    @property
    def M(self) -> Tensor:
        return self.transitions().mean(dim=0)

    @property
    def tau(self) -> Tensor:  # type: ignore[override]
        return self.rewards().mean(dim=1)

    @property
    def num_symbols(self) -> int:
        return self.num_actions * prod(self.factor_sizes)

    @property
    def num_states(self) -> int:
        return len(self.reward_offsets)


def _store_levels(wfa: ProcessWFA, state: dict[str, Any], prefix: str, _: Any) -> None:
    state[f"{prefix}reward_levels"] = wfa.reward_levels


def _restore_levels(wfa: ProcessWFA, state: dict[str, Any], prefix: str, *_: Any) -> None:
    levels = state.pop(f"{prefix}reward_levels", wfa.reward_levels)
    wfa.reward_levels = levels.cpu().double().clone()
