"""What planning and acting need to know of a process, whether it was learned or given."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import sparse

from torchwfa.automata.process import ProcessWFA
from torchwfa.automata.wfa import WFA
from torchwfa.checks import check_cells, check_names
from torchwfa.envs.pomdp import POMDP
from torchwfa.kernels.sparse import advance, parts

# Below this probability, an observation is taken to be impossible.
_NEGLIGIBLE = 1e-200
# A signed automaton's probabilities are differences, so small ones are noise.
_SIGNED_NEGLIGIBLE = 1e-2
# Learned weights this small are dropped, which makes planning several times as fast.
_NEVER = 1e-9
_IMAGINED_EPISODES = 4
_DENSE_FIELDS = ("rewards", "unit", "starts", "typical")


@dataclass(frozen=True, eq=False)
class Dynamics:
    """An automaton with the policy divided out. All float64.

    A state b is scaled so that b · unit = 1. Then b · B_ao · unit is the probability of observation o
    after action a, and what those leave short of 1 is the probability that the process ends.
    """

    actions: tuple[str, ...]
    observations: tuple[str, ...]
    operators: sparse.csr_array
    """[actions · observations · k, k]: each B_ao, stacked."""
    rewards: NDArray
    """[k, actions]"""
    unit: NDArray
    """[k]: all ones, unless the weights are signed."""
    starts: NDArray
    """[observations + 1, k]: the start given each first observation, times its probability; the last is β."""
    typical: NDArray
    """[k]: a state that rules nothing out."""
    reward_range: tuple[float, float]

    @classmethod
    def of(cls, pomdp: POMDP) -> Dynamics:
        k = len(pomdp.states)
        starts = np.zeros((len(pomdp.observations) + 1, k))
        starts[-1] = pomdp.start
        return cls(
            pomdp.actions, pomdp.observations, pomdp._operators, pomdp.R, np.ones(k), starts,
            typical=np.full(k, 1 / k), reward_range=(float(pomdp.R.min()), float(pomdp.R.max())),
        )  # fmt: skip

    @classmethod
    @torch.no_grad()
    def learned(
        cls, wfa: ProcessWFA, actions: Sequence[str], observations: Sequence[str], episodes: int
    ) -> Dynamics:
        """episodes: how many beginnings the automaton was fitted to."""
        wfa = copy.deepcopy(wfa).cpu().double()
        operators, starts, unit = wfa.operators().numpy(), wfa.starts().numpy(), wfa.unit().numpy()
        operators[np.abs(operators) < _NEVER] = 0
        typical = starts[-1] / (starts[-1] @ unit)
        # A start fitted to few episodes is far too sure of itself, so it leans on a moment in mid-episode.
        midway = np.vstack([(typical @ operators).mean(axis=0), typical])
        trust = episodes / (episodes + _IMAGINED_EPISODES)
        starts = trust * starts[:-1] / (starts[-2] @ unit) + (1 - trust) * midway
        return cls(
            tuple(actions), tuple(observations), sparse.csr_array(operators.reshape(-1, len(unit))),
            wfa.rewards().numpy(), unit, starts, typical,
            reward_range=(float(wfa.reward_levels.min()), float(wfa.reward_levels.max())),
        )  # fmt: skip

    def to_stored(self) -> dict[str, Any]:
        arrays = dict(zip(("rows", "columns", "weights"), parts(self.operators), strict=True))
        arrays |= {name: getattr(self, name) for name in _DENSE_FIELDS}
        return {name: torch.tensor(array) for name, array in arrays.items()} | {
            name: list(getattr(self, name)) for name in ("actions", "observations", "reward_range")
        }

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> Dynamics:
        """Compiled code reads these arrays unchecked, so a file's word is not taken for them."""
        actions, observations = (
            check_names(kind, stored[kind], len(stored[kind])) for kind in ("actions", "observations")
        )
        dense = [stored[name].double().numpy() for name in _DENSE_FIELDS]
        k = len(stored["unit"])
        operators = sparse.csr_array(
            (stored["weights"].double().numpy(), stored["columns"].numpy(), stored["rows"].numpy()),
            shape=(len(actions) * len(observations) * k, k),
        )
        operators.check_format(full_check=True)
        if [array.shape for array in dense] != [(k, len(actions)), (k,), (len(observations) + 1, k), (k,)]:
            raise ValueError("the automaton's arrays do not fit together")
        if not all(np.isfinite(array).all() for array in (*dense, operators.data)):
            raise ValueError("the automaton holds NaN or infinity")
        rewards, unit, starts, typical = dense
        low, high = stored["reward_range"]
        return cls(actions, observations, operators, rewards, unit, starts, typical, (low, high))

    @property
    def num_states(self) -> int:
        return len(self.unit)

    @cached_property
    def signed(self) -> bool:
        return bool((self.unit != 1).any() or (self.operators.data < 0).any())

    @property
    def negligible(self) -> float:
        return _SIGNED_NEGLIGIBLE if self.signed else _NEGLIGIBLE

    @cached_property
    def transitions(self) -> sparse.csr_array:
        """[actions · k, k]: Σ_o B_ao for each action, stacked."""
        k, entries = self.num_states, self.operators.tocoo()
        symbol, state = np.divmod(entries.row, k)
        row = symbol // len(self.observations) * k + state
        return sparse.csr_array((entries.data, (row, entries.col)), shape=(len(self.actions) * k, k))

    def to_wfa(self) -> WFA:
        """The automaton of g under the uniform policy, over symbols action · observations + observation."""
        k, num_actions = self.rewards.shape
        check_cells("the dense automaton", num_actions * len(self.observations), k, k)
        return self._under_uniform_policy(self.operators)

    def summed_wfa(self) -> WFA:
        """The same with the observations summed out, which has the same ω and is much smaller."""
        return self._under_uniform_policy(self.transitions)

    def _under_uniform_policy(self, stacked: sparse.csr_array) -> WFA:
        k, num_actions = self.rewards.shape
        B = (stacked / num_actions).toarray().reshape(-1, k, k)
        return WFA.from_tensors(*map(torch.from_numpy, (self.starts[-1], B, self.rewards.mean(axis=1))))

    def start(self, observation: NDArray) -> NDArray:
        """The states [batch, k] after first observations [batch]; −1 for none."""
        state = self.starts[observation]
        state[~(state @ self.unit > self.negligible)] = self.starts[-1]
        return state / (state @ self.unit)[:, None]

    def update(self, state: NDArray, action: NDArray, observation: NDArray) -> NDArray:
        """Filter states [batch, k] through actions and observations [batch]; −1 for a missing one."""
        seen, symbol = observation >= 0, action * len(self.observations) + observation
        typical = np.broadcast_to(self.typical, state.shape)
        result, pending = typical.copy(), np.ones(len(state), dtype=bool)
        # If the observation is impossible here, trust it over the past; if impossible anywhere, ignore it.
        for eligible, before, matrices, index in (
            (seen, state, self.operators, symbol),
            (seen, typical, self.operators, symbol),
            (True, state, self.transitions, action),
        ):
            rows = np.flatnonzero(pending & eligible)
            moved = advance(before[rows], matrices, index[rows])
            mass = moved @ self.unit
            possible = (mass > self.negligible) & np.isfinite(mass)
            result[rows[possible]] = moved[possible] / mass[possible, None]
            pending[rows[possible]] = False
        return result
