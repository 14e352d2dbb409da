"""A known partially observable Markov decision process."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from scipy.sparse import csr_array

from torchwfa.automata.wfa import WFA
from torchwfa.checks import check_cells, check_names
from torchwfa.data.names import Names
from torchwfa.envs.environment import Environment, Episodes, Step
from torchwfa.models.operators import Operators

ROUNDING = 1e-3
"""How far from 1 a distribution may sum; it is then renormalised."""

MAX_OUTCOMES = 2**25


class Outcomes(NamedTuple):
    """Every way that a step can go, sorted by state and then action. Each field is [outcomes]."""

    state: NDArray
    action: NDArray
    next_state: NDArray
    observation: NDArray
    probability: NDArray


class POMDP(Environment):
    """A process whose model is known.

    Args:
        start: [states], the start distribution μ.
        T: [states, actions, states], T[s, a, s′] = P(s′ | s, a).
        O: [states, actions, observations], O[s′, a, o] = P(o | a, s′), indexed by the *end* state.
        R: [states, actions]; or a function of the index arrays (s, a, s′, o), sorted by s and then a.
        discount: γ, if the model has one.
        states, actions, observations: names.

    Attributes of the same names hold float64 arrays and tuples of str. `R` is the expected reward.
    """

    def __init__(
        self,
        start: ArrayLike,
        T: ArrayLike,
        O: ArrayLike,
        R: ArrayLike | Callable[[NDArray, NDArray, NDArray, NDArray], ArrayLike],
        *,
        discount: float | None = None,
        states: Sequence[str] | None = None,
        actions: Sequence[str] | None = None,
        observations: Sequence[str] | None = None,
    ) -> None:
        self.start = distributions("start", start)
        self.T = distributions("T", T)
        self.O = distributions("O", O)
        k = len(self.start)
        if (
            (self.start.ndim, self.O.ndim) != (1, 3)
            or self.T.shape != (*self.O.shape[:2], k)
            or len(self.T) != k
        ):
            raise ValueError(
                "start, T and O must have shapes [states], [states, actions, states] and [states, actions, "
                f"observations]; got {list(self.start.shape)}, {list(self.T.shape)} and {list(self.O.shape)}"
            )
        if discount is not None and not 0 <= discount <= 1:
            raise ValueError(f"the discount must lie between 0 and 1; got {discount}")
        self.discount = discount
        self.states = check_names("states", states, k)
        readings = check_names("observations", observations, self.O.shape[2])
        self._names = Names(check_names("actions", actions, self.O.shape[1]), (readings,))

        self._outcomes = outcomes = _list_outcomes(self.T, self.O)
        if callable(R):
            rewards = np.asarray(R(*outcomes[:4]), dtype=np.float64)
        elif np.shape(R) == self.T.shape[:2]:
            rewards = np.asarray(R, dtype=np.float64)[outcomes.state, outcomes.action]
        else:
            raise ValueError(f"R must have shape {list(self.T.shape[:2])}; got {list(np.shape(R))}")
        if rewards.shape != outcomes.state.shape or not np.isfinite(rewards).all():
            raise ValueError("R must give one finite reward for each outcome, not NaN or infinity")
        self._outcome_rewards = rewards
        self.R = np.zeros(self.T.shape[:2])
        np.add.at(self.R, (outcomes.state, outcomes.action), outcomes.probability * rewards)

    def to_wfa(self, policy: ArrayLike | None = None) -> WFA:
        """The lemma: the float64 automaton of g(h) = E[reward | h] · P(h) under a policy.

        policy: Π [states, actions], uniform by default. Symbol = action · observations + observation.
        """
        k, num_actions, num_observations = self.O.shape
        check_cells("the dense automaton", num_actions * num_observations, k, k)
        policy = distributions("policy", np.full_like(self.R, 1 / num_actions) if policy is None else policy)
        if policy.shape != self.R.shape:
            raise ValueError(f"policy must have shape {list(self.R.shape)}; got {list(policy.shape)}")
        B = np.einsum("sa,sat,tao->aost", policy, self.T, self.O).reshape(-1, k, k)
        tau = (policy * self.R).sum(axis=1)
        return WFA.from_tensors(*map(torch.from_numpy, (self.start, B, tau)))

    @cached_property
    def _operators(self) -> Operators:
        """B_ao = T[:, a, :] · diag(O[:, a, o]). Nothing is seen before the first action."""
        k, num_actions, num_observations = self.O.shape
        state, action, next_state, observation, probability = self._outcomes
        row = (action * num_observations + observation) * k + state
        B = csr_array((probability, (row, next_state)), shape=(num_actions * num_observations * k, k))
        starts = np.vstack([np.zeros((num_observations, k)), self.start])
        extremes = np.quantile(self.R, [0, 1])
        return Operators(self._names, B, self.R, np.ones(k), starts, np.full(k, 1 / k), extremes)

    def __repr__(self) -> str:
        return f"POMDP({len(self.states)} states, {self._names.describe()}, discount={self.discount})"

    def _begin(self, batch_size: int, rng: np.random.Generator, averaged: bool) -> Episodes:
        return _Episodes(self, batch_size, rng, averaged)

    @cached_property
    def _lottery(self) -> tuple[NDArray, NDArray]:
        """The outcomes' running probability, and where those of each (state, action) begin."""
        pairs = self._outcomes.state * len(self.actions) + self._outcomes.action
        return self._outcomes.probability.cumsum(), np.searchsorted(pairs, np.arange(self.R.size + 1))


class _Episodes(Episodes):
    def __init__(self, pomdp: POMDP, batch_size: int, rng: np.random.Generator, averaged: bool) -> None:
        self._pomdp, self._rng, self._belief = pomdp, rng, None
        self._state = rng.choice(len(pomdp.start), batch_size, p=pomdp.start)
        if averaged:
            check_cells("a belief for each episode", batch_size, len(pomdp.start))
            self._belief = np.tile(pomdp.start, (batch_size, 1))

    def step(self, action: NDArray) -> Step:
        pomdp, (cumulative, bounds) = self._pomdp, self._pomdp._lottery
        # The outcomes of one (state, action) are neighbours and sum to 1, so one search draws them all.
        pair = self._state * len(pomdp.actions) + action
        drawn = cumulative.searchsorted(pair + self._rng.random(len(pair)))
        drawn = np.minimum(np.maximum(drawn, bounds[pair]), bounds[1:][pair] - 1)
        self._state, observation = pomdp._outcomes.next_state[drawn], pomdp._outcomes.observation[drawn]
        reward = pomdp._outcome_rewards[drawn]
        if self._belief is not None:
            reward = np.einsum("bs,bs->b", self._belief, pomdp.R.T[action])
            moved = pomdp._operators.advanced(self._belief, action, observation[:, None])
            self._belief = moved / moved.sum(axis=1, keepdims=True)
        return Step(observation, reward, np.zeros(len(pair), dtype=bool))

    def step_alone(self, action: int) -> tuple[Any, float, bool]:
        pomdp, (cumulative, bounds) = self._pomdp, self._pomdp._lottery
        pair = self._state.item() * len(pomdp.actions) + action
        drawn = bisect_left(
            cumulative.data, pair + self._rng.random(), bounds.item(pair), bounds.item(pair + 1) - 1
        )
        self._state[0] = pomdp._outcomes.next_state[drawn]
        return pomdp._outcomes.observation[drawn], pomdp._outcome_rewards.item(drawn), False


def distributions(name: str, table: ArrayLike) -> NDArray:
    """A float64 copy whose last axis sums to exactly 1."""
    rows = np.asarray(table.detach().cpu() if isinstance(table, torch.Tensor) else table, dtype=np.float64)
    if rows.ndim == 0 or rows.size == 0 or not (rows >= 0).all():
        raise ValueError(f"{name} must be an array of probabilities, none negative or NaN")
    sums = rows.sum(axis=-1, keepdims=True)
    if (wrong := off_by_more_than_rounding(sums)).any():
        index = np.argwhere(wrong)[0]
        raise ValueError(f"{name}{index[:-1].tolist() or ''} sums to {sums[tuple(index)]:g}, not 1")
    return rows / sums


def off_by_more_than_rounding(sums: NDArray) -> NDArray:
    return np.abs(sums - 1) > ROUNDING + 1e-12


def _list_outcomes(T: NDArray, O: NDArray) -> Outcomes:
    k, num_actions, num_observations = O.shape
    count = ((T > 0).sum(axis=0).T * (O > 0).sum(axis=2)).sum()
    check_cells("the list of this model's possible steps", count, limit=MAX_OUTCOMES)
    state, action, next_state = T.nonzero()
    emissions = csr_array(O.reshape(k * num_actions, num_observations))
    seen = emissions[next_state * num_actions + action].tocoo()
    state, action, next_state = state[seen.row], action[seen.row], next_state[seen.row]
    return Outcomes(
        state, action, next_state, seen.col.astype(np.int64), T[state, action, next_state] * seen.data
    )
