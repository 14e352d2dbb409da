"""A process with a matrix for each action and observation: a known model, or signed weights."""

from __future__ import annotations

import copy
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import sparse

from torchwfa.automata.signed import SignedWFA
from torchwfa.automata.wfa import WFA
from torchwfa.checks import check_cells
from torchwfa.data.names import Names
from torchwfa.envs.pomdp import POMDP
from torchwfa.kernels.sparse import advance, parts
from torchwfa.planning.filter import NEGLIGIBLE, Filter, stored_arrays, trust_in_start

# A signed automaton's probabilities are differences, so small ones are noise.
_SIGNED_NEGLIGIBLE = 1e-2


@dataclass(frozen=True, eq=False)
class Dynamics(Filter):
    """b · B_ao · unit is the probability of o after a; the rest of 1 is the chance that the process ends."""

    names: Names
    operators: sparse.csr_array
    """[actions · observations · k, k]: each B_ao, stacked."""
    rewards: NDArray
    unit: NDArray
    starts: NDArray
    """[observations + 1, k]: the start times the probability of each first observation; the last is β."""
    typical: NDArray
    reward_range: NDArray
    """[2]: the least and the greatest."""

    @classmethod
    def of(cls, pomdp: POMDP) -> Dynamics:
        k = len(pomdp.states)
        starts = np.zeros((len(pomdp.observations) + 1, k))
        starts[-1] = pomdp.start
        extremes = np.array([pomdp.R.min(), pomdp.R.max()])
        return cls(pomdp._names, pomdp._operators, pomdp.R, np.ones(k), starts, np.full(k, 1 / k), extremes)

    @classmethod
    @torch.no_grad()
    def learned(cls, wfa: SignedWFA, names: Names, episodes: int) -> Dynamics:
        wfa = copy.deepcopy(wfa).cpu().double()
        operators, starts, unit = wfa.operators().numpy(), wfa.starts().numpy(), wfa.unit.numpy()
        typical, trust = starts[-2] / (starts[-2] @ unit), trust_in_start(episodes)
        midway = np.vstack([(typical @ operators).mean(axis=0), typical])
        starts = trust * np.delete(starts, -2, axis=0) / (starts[-1] @ unit) + (1 - trust) * midway
        stacked, extremes = operators.reshape(-1, len(unit)), np.array(wfa.reward_levels.aminmax())
        return cls(names, sparse.csr_array(stacked), wfa.rewards().numpy(), unit, starts, typical, extremes)

    def to_stored(self) -> dict[str, Any]:
        arrays = dict(zip(("rows", "columns", "weights"), parts(self.operators), strict=True))
        arrays |= {name: getattr(self, name) for name in self._shapes(self.names, self.num_states)}
        return {name: torch.tensor(array) for name, array in arrays.items()}

    @classmethod
    def from_stored(cls, names: Names, stored: dict[str, Any]) -> Dynamics:
        k = len(stored["unit"])
        arrays = stored_arrays(stored, cls._shapes(names, k) | {"weights": (len(stored["columns"]),)})
        operators = sparse.csr_array(
            (arrays.pop("weights"), stored["columns"].numpy(), stored["rows"].numpy()),
            shape=(len(names.actions) * math.prod(names.sizes) * k, k),
        )
        operators.check_format(full_check=True)
        return cls(names, operators, **arrays)

    @staticmethod
    def _shapes(names: Names, k: int) -> dict[str, tuple[int, ...]]:
        rewards, starts = (k, len(names.actions)), (math.prod(names.sizes) + 1, k)
        return {"rewards": rewards, "unit": (k,), "starts": starts, "typical": (k,), "reward_range": (2,)}

    @property
    def num_actions(self) -> int:
        return len(self.names.actions)

    @property
    def num_observations(self) -> int:
        return len(self.starts) - 1

    @cached_property
    def signed(self) -> bool:
        return bool((self.unit != 1).any() or (self.operators.data < 0).any())

    @property
    def negligible(self) -> float:
        return _SIGNED_NEGLIGIBLE if self.signed else NEGLIGIBLE

    @cached_property
    def transitions(self) -> sparse.csr_array:
        """[actions · k, k]: Σ_o B_ao for each action, stacked."""
        k, entries = self.num_states, self.operators.tocoo()
        symbol, state = np.divmod(entries.row, k)
        row = symbol // self.num_observations * k + state
        return sparse.csr_array((entries.data, (row, entries.col)), shape=(self.num_actions * k, k))

    def opened(self, readings: NDArray) -> NDArray:
        return self.starts[readings[:, 0]]

    def advanced(self, state: NDArray, action: NDArray, readings: NDArray) -> NDArray:
        seen, moved = readings[:, 0] >= 0, np.empty(state.shape)
        symbol = action * self.num_observations + readings[:, 0]
        moved[seen] = advance(state[seen], self.operators, symbol[seen])
        moved[~seen] = advance(state[~seen], self.transitions, action[~seen])
        return moved

    def listed(self, rng: np.random.Generator) -> Dynamics:
        return self

    def to_wfa(self) -> WFA:
        check_cells("the dense automaton", *self.operators.shape)
        return self._under_uniform_policy(self.operators)

    def summed_wfa(self) -> WFA:
        """The same with the observations summed out, which has the same ω and is much smaller."""
        return self._under_uniform_policy(self.transitions)

    def _under_uniform_policy(self, stacked: sparse.csr_array) -> WFA:
        B = (stacked / self.num_actions).toarray().reshape(-1, self.num_states, self.num_states)
        return WFA.from_tensors(*map(torch.from_numpy, (self.starts[-1], B, self.rewards.mean(axis=1))))
