"""A learned stochastic process, kept as its cores: a move, and then a reading from each factor."""

from __future__ import annotations

import copy
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from scipy import sparse

from torchwfa.automata.stochastic import StochasticWFA
from torchwfa.automata.tensor_train import TensorTrainWFA
from torchwfa.automata.wfa import WFA
from torchwfa.checks import check_cells
from torchwfa.data.names import Names
from torchwfa.planning.dynamics import Dynamics
from torchwfa.planning.filter import Filter, stored_arrays, trust_in_start
from torchwfa.planning.sampling import observation_classes

# The planner drops moves and readings this rare, and steps this unlikely, which makes it many times as fast.
_RARE, _NEVER = 1e-4, 1e-6
_FEWEST_CLASSES = 32
_LEAST_LOG_LIKELIHOOD = -200.0


@dataclass(frozen=True, eq=False)
class FactoredDynamics(Filter):
    """B_ao = transitions[a] · diag(emission[0, a, :, o₁]) ⋯, with factors padded to N values by zeros."""

    names: Names
    transitions: NDArray
    """[actions, k, k]. What a row leaves short of 1 is the probability that the process ends."""
    emission: NDArray
    """[factors, actions + 1, k, N]; the last is what is seen before any action."""
    missed: NDArray
    """[factors, actions]: how often the plan expects each reading to be missing."""
    rewards: NDArray
    fitted_start: NDArray
    """[k], already scaled by the trust in it."""
    typical: NDArray

    @classmethod
    @torch.no_grad()
    def learned(cls, wfa: StochasticWFA, names: Names, episodes: int, missed: ArrayLike) -> FactoredDynamics:
        wfa = copy.deepcopy(wfa).cpu().double()
        tables = wfa.tables()
        emission = torch.cat([tables.emission[..., :-1], tables.first[:, None]], dim=1).numpy()
        for table, size in zip(emission, wfa.factor_sizes, strict=True):
            table[..., size:] = 0
        start, typical = tables.start.numpy()
        return cls(
            names, wfa.transitions().numpy(), emission / emission.sum(axis=3, keepdims=True),
            np.array(missed, float), wfa.rewards().numpy(), trust_in_start(episodes) * start, typical,
        )  # fmt: skip

    def to_stored(self) -> dict[str, Any]:
        fields = self._shapes(self.names, self.num_states, self.num_factors)
        return {name: torch.tensor(getattr(self, name)) for name in fields}

    @classmethod
    def from_stored(cls, names: Names, stored: dict[str, Any]) -> FactoredDynamics:
        shapes = cls._shapes(names, len(stored["typical"]), len(stored["emission"]))
        return cls(names, **stored_arrays(stored, shapes))

    @staticmethod
    def _shapes(names: Names, k: int, num_factors: int) -> dict[str, tuple[int, ...]]:
        num_actions, sizes = len(names.actions), _factor_sizes(names, num_factors)
        return {
            "transitions": (num_actions, k, k),
            "emission": (len(sizes), num_actions + 1, k, max(sizes)),
            "missed": (len(sizes), num_actions),
            "rewards": (k, num_actions),
            "fitted_start": (k,),
            "typical": (k,),
        }

    @property
    def num_factors(self) -> int:
        return len(self.emission)

    @cached_property
    def unit(self) -> NDArray:  # type: ignore[override]
        return np.ones(self.num_states)

    @property
    def beta(self) -> NDArray:
        return self.fitted_start + (1 - self.fitted_start.sum()) * self.typical

    def opened(self, readings: NDArray) -> NDArray:
        midway = (1 - self.fitted_start.sum()) * self.typical @ self.transitions / len(self.transitions)
        actions = (np.full(len(readings), action) for action in range(len(midway) + 1))
        shown = _lifted(np.stack([self._log_shown(action, readings) for action in actions], axis=1))
        state = np.einsum("bas,as->bs", shown, np.vstack([midway, self.fitted_start]))
        return np.where((readings < 0).all(axis=1, keepdims=True), self.beta, state)

    def advanced(self, state: NDArray, action: NDArray, readings: NDArray) -> NDArray:
        moved = _lifted(self._log_shown(action, readings))
        for taken in np.unique(action):
            moved[action == taken] *= state[action == taken] @ self.transitions[taken]
        return moved

    def listed(self, rng: np.random.Generator) -> Dynamics:
        sizes, k = _factor_sizes(self.names, self.num_factors), self.num_states
        emission = self.emission
        if self.missed.any():  # then that is one more reading, and comes first
            missed = np.pad(self.missed, ((0, 0), (0, 1)))[..., None, None]
            emission = np.concatenate([missed.repeat(k, axis=2), (1 - missed) * emission], axis=3)
            sizes = tuple(size + 1 for size in sizes)
        count = max(_FEWEST_CLASSES, k)
        if math.prod(sizes) <= 2 * count:
            count = math.prod(sizes)
        *shown, first = (observation_classes(own, sizes, count, rng) for own in emission.swapaxes(0, 1))
        operators = sparse.vstack(list(map(_likely_steps, self.transitions, shown)), format="csr")
        names = Names(self.names.actions, (tuple(map(str, range(count))),))
        starts, extremes = np.vstack([first * self.beta, self.beta]), np.quantile(self.rewards, [0, 1])
        return Dynamics(names, operators, self.rewards, self.unit, starts, self.typical, extremes)

    def to_wfa(self) -> WFA:
        (num_actions, k, _), sizes = self.transitions.shape, _factor_sizes(self.names, self.num_factors)
        beta, tau = torch.from_numpy(self.beta), torch.from_numpy(self.rewards.mean(axis=1))
        moves, emission = torch.from_numpy(self.transitions / num_actions), torch.from_numpy(self.emission)
        if len(sizes) == 1:
            check_cells("the dense automaton", num_actions * sizes[0], k, k)
            return WFA.from_tensors(
                beta, (moves[:, None] * emission[0, :-1].mT[:, :, None]).flatten(0, 1), tau
            )
        # What is shown depends on the action, so that is carried from core to core beside the state.
        check_cells("the automaton's cores", sum(sizes), num_actions * k, num_actions * k)
        cores = [torch.block_diag(*moves).unflatten(0, (num_actions, k))]
        cores += [
            own[:-1].flatten(0, 1).T[:size].diag_embed() for own, size in zip(emission, sizes, strict=True)
        ]
        cores[-1] = cores[-1].unflatten(2, (num_actions, k)).sum(dim=2)
        return TensorTrainWFA.from_cores(beta, cores, tau)

    @cached_property
    def _log_emission(self) -> NDArray:
        """[factors, actions + 1, N + 1, k]. The last reading, −1, says nothing."""
        logs = np.log(self.emission.clip(min=1e-300)).swapaxes(2, 3)
        return np.pad(logs, ((0, 0), (0, 0), (0, 1), (0, 0)))

    def _log_shown(self, action: NDArray, readings: NDArray) -> NDArray:
        """log P(readings | action, next state), [batch, k]."""
        return np.asarray(
            sum(own[action, seen] for own, seen in zip(self._log_emission, readings.T, strict=True))
        )


def _factor_sizes(names: Names, num_factors: int) -> tuple[int, ...]:
    return names.sizes if num_factors > 1 else (math.prod(names.sizes),)


def _lifted(logs: NDArray) -> NDArray:
    """exp, with a row [batch, …] scaled up where many sensors make all of it vanishingly small."""
    peak = logs.max(axis=tuple(range(1, logs.ndim)), keepdims=True)
    return np.exp(logs + np.maximum(_LEAST_LOG_LIKELIHOOD - peak, 0))


def _likely_steps(transition: NDArray, shown: NDArray) -> sparse.csr_array:
    """[k, k] and [observations, k] → each transition · diag(shown), stacked, with the rows' sums kept."""
    k, (state, following) = len(transition), np.nonzero(transition >= _RARE)
    seen = sparse.csr_array(np.where(shown.T >= _RARE, shown.T, 0))[following].tocoo()
    weight = transition[state, following][seen.row] * seen.data
    likely = weight >= _NEVER
    state, following, weight = state[seen.row[likely]], following[seen.row[likely]], weight[likely]
    weight *= transition.sum(axis=1)[state] / np.bincount(state, weight, minlength=k)[state]
    return sparse.csr_array((weight, (seen.col[likely] * k + state, following)), shape=(shown.size, k))
