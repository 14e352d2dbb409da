"""A policy graph running in a model: a Markov chain on pairs of a node and a state."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, bicgstab

from torchwfa.models.model import Model

_PRECISION, _MOST_SWEEPS = 1e-6, 100_000


class Chain:
    """Node n takes actions[n]. Edge e leads from its source to its target.

    shown[e, next state] is the edge's probability. The source −1 is the start of an episode.
    """

    def __init__(
        self, model: Model, gamma: float, actions: NDArray, source: NDArray, target: NDArray, shown: NDArray
    ) -> None:
        k, nodes, inner = model.num_states, len(actions), source >= 0
        self._gamma, self._rewards = gamma, model.rewards.T[actions]
        self._groups = [(np.flatnonzero(actions == a), model.transitions[a]) for a in np.unique(actions)]
        self._starts = np.zeros((nodes, k))
        np.add.at(self._starts, target[~inner], model.beta * shown[~inner])
        rows, columns = ((own[inner, None] * k + np.arange(k)).ravel() for own in (source, target))
        self._edges = sparse.csr_array((shown[inner].ravel(), (rows, columns)), shape=(nodes * k, nodes * k))

    def occupancy(self) -> NDArray:
        """[nodes, k]: the discounted time spent in each pair."""
        arrivals = self._edges.T

        def step(weights: NDArray) -> NDArray:
            moved = np.empty_like(weights)
            for nodes, transition in self._groups:
                moved[nodes] = weights[nodes] @ transition
            return arrivals @ moved.ravel()

        return self._discounted_sum(step, self._starts).clip(min=0)

    def values(self) -> NDArray:
        """[nodes, k]: the return from each pair."""

        def step(values: NDArray) -> NDArray:
            ahead = (self._edges @ values.ravel()).reshape(values.shape)
            for nodes, transition in self._groups:
                ahead[nodes] = ahead[nodes] @ transition.T
            return ahead.ravel()

        return self._discounted_sum(step, self._rewards)

    def worth(self, occupancy: NDArray) -> float:
        return float((occupancy * self._rewards).sum())

    def _discounted_sum(self, step: Callable[[NDArray], NDArray], first: NDArray) -> NDArray:
        """x = first + γ step(x)."""
        gamma, wanted = self._gamma, first.ravel()
        system = LinearOperator(
            (first.size,) * 2, lambda x: x - gamma * step(x.reshape(first.shape)), dtype=float
        )
        with np.errstate(all="ignore"):
            x = bicgstab(
                system, wanted, 1 + 0 * wanted if wanted.any() else None, rtol=_PRECISION / 100, maxiter=300
            )[0]
        # That is quick, but can break down. Sweeps are sure, and have nothing to do if it did not.
        enough = _PRECISION * np.abs(wanted).sum()
        if not np.abs(wanted - system @ x).sum() <= np.abs(wanted).sum():
            x = wanted.copy()
        for _ in range(_MOST_SWEEPS):
            x += (error := wanted - system @ x)
            if np.abs(error).sum() <= enough:
                return x.reshape(first.shape)
        raise ValueError(f"the return of a policy graph does not settle at gamma={gamma}")
