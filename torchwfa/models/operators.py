"""A process as a matrix for each action and observation: all that a planner reads."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import sparse

from torchwfa.automata.wfa import WFA
from torchwfa.checks import check_cells
from torchwfa.data.names import Names
from torchwfa.models.filter import NEGLIGIBLE, Filter

# A signed automaton's probabilities are differences, so small ones are noise.
_SIGNED_NEGLIGIBLE = 1e-2


@dataclass(frozen=True, eq=False)
class Operators(Filter):
    """b · B_ao · unit is the probability of o after a; the rest of 1 is the chance that the process ends.

    A `Model` gives them, and so do a known POMDP and signed weights, whose agents also track with them.
    """

    names: Names
    B: sparse.csr_array
    """[actions · observations · k, k]: each B_ao, stacked."""
    rewards: NDArray
    unit: NDArray
    starts: NDArray
    """[observations + 1, k]: the start times the probability of each first observation; the last is β."""
    typical: NDArray
    reward_range: NDArray
    """[2]: the least and the greatest."""

    @property
    def num_actions(self) -> int:
        return len(self.names.actions)

    @property
    def num_observations(self) -> int:
        return len(self.starts) - 1

    @cached_property
    def signed(self) -> bool:
        return bool((self.unit != 1).any() or (self.B.data < 0).any())

    @property
    def negligible(self) -> float:
        return _SIGNED_NEGLIGIBLE if self.signed else NEGLIGIBLE

    @cached_property
    def transitions(self) -> sparse.csr_array:
        """[actions · k, k]: Σ_o B_ao for each action, stacked."""
        k, entries = self.num_states, self.B.tocoo()
        symbol, state = np.divmod(entries.row, k)
        row = symbol // self.num_observations * k + state
        return sparse.csr_array((entries.data, (row, entries.col)), shape=(self.num_actions * k, k))

    def under(self, policy: NDArray) -> NDArray:
        """The theorem's M [k, k], for Π [k, actions]."""
        chosen = sparse.hstack(list(map(sparse.diags_array, policy.T)))
        return (chosen @ self.transitions).toarray()

    def opened(self, readings: NDArray) -> NDArray:
        return self.starts[readings[:, 0]]

    def advanced(self, state: NDArray, action: NDArray, readings: NDArray) -> NDArray:
        from torchwfa.kernels.sparse import advance  # numba is slow to import

        seen, moved = readings[:, 0] >= 0, np.empty(state.shape)
        symbol = action * self.num_observations + readings[:, 0]
        moved[seen] = advance(state[seen], self.B, symbol[seen])
        moved[~seen] = advance(state[~seen], self.transitions, action[~seen])
        return moved

    def predicted(self, action: int, factor: int) -> NDArray:
        return (self.B @ self.unit).reshape(self.num_actions, -1, self.num_states)[action].T

    def operators(self, rng: np.random.Generator) -> Operators:
        return self

    def to_wfa(self) -> WFA:
        check_cells("the dense automaton", *self.B.shape)
        B = (self.B / self.num_actions).toarray().reshape(-1, self.num_states, self.num_states)
        return WFA.from_tensors(*map(torch.from_numpy, (self.starts[-1], B, self.rewards.mean(axis=1))))
