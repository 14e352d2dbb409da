"""Rewards as a few levels, so that they can be part of a symbol."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_EXACT_LEVELS = 12
_ROUNDED_LEVELS = 6


class RewardLevels(NamedTuple):
    """Every action has its own levels: its distinct rewards where they are few, else clusters of them."""

    means: NDArray
    """[actions, levels]. An action with fewer levels repeats its last."""
    bounds: NDArray
    """[actions, levels − 1]: the rewards between levels."""

    @classmethod
    def fit(cls, action: NDArray, reward: NDArray, num_actions: int) -> RewardLevels:
        """action, reward: [steps], in which every action occurs."""
        means, bounds = np.empty((num_actions, _EXACT_LEVELS)), np.full((num_actions, _EXACT_LEVELS), np.inf)
        order = np.argsort(action.astype(np.min_scalar_type(num_actions)), kind="stable")
        for a, rewards in enumerate(np.split(reward[order], np.bincount(action).cumsum()[:-1])):
            values, counts = np.unique(rewards, return_counts=True)
            firsts = np.arange(len(values)) if len(values) <= _EXACT_LEVELS else _clusters(values, counts)
            own = np.add.reduceat(values * counts, firsts) / np.add.reduceat(counts, firsts)
            means[a] = np.pad(
                values if len(own) == len(values) else own, (0, _EXACT_LEVELS - len(own)), "edge"
            )
            bounds[a, : len(own) - 1] = (values[firsts[1:] - 1] + values[firsts[1:]]) / 2
        most = np.isfinite(bounds).sum(axis=1).max()
        return cls(means[:, : most + 1], bounds[:, :most])

    def of(self, action: NDArray, reward: NDArray) -> NDArray:
        """Each step's level, [steps]."""
        level = np.zeros(len(reward), dtype=np.int32)
        for bound in self.bounds.T:
            level += reward > bound[action]
        return level


def _clusters(values: NDArray, counts: NDArray) -> NDArray:
    """Cut sorted values, again and again, where that removes the most squared error. → each piece's start.

    Unlike quantiles, this gives a rare disaster a level of its own.
    """
    weights = np.concatenate([[0], counts.cumsum()])
    sums = np.concatenate([[0], ((values - np.median(values)) * counts).cumsum()])

    def explained(low: NDArray, high: NDArray) -> NDArray:
        return (sums[high] - sums[low]) ** 2 / np.maximum(weights[high] - weights[low], 1)

    bounds, cuts = np.array([0, len(values)]), np.arange(1, len(values))
    for _ in range(_ROUNDED_LEVELS - 1):
        piece = np.searchsorted(bounds, cuts, side="right")
        low, high = bounds[piece - 1], bounds[piece]
        gain = explained(low, cuts) + explained(cuts, high) - explained(low, high)
        bounds = np.union1d(bounds, cuts[gain.argmax()])
    return bounds[:-1]
