"""Rewards as a few levels, so that they can be part of a symbol."""

import numpy as np
from numpy.typing import NDArray

_EXACT_LEVELS = 12
_ROUNDED_LEVELS = 6


def reward_levels(action: NDArray, reward: NDArray, num_actions: int) -> tuple[NDArray, NDArray]:
    """Each step's level [steps], and the mean reward of each level [actions, levels].

    Every action has its own levels: its distinct rewards where they are few, else clusters of them.
    """
    level, means = np.zeros(len(reward), dtype=np.int64), np.zeros((num_actions, _EXACT_LEVELS))
    order = np.argsort(action, kind="stable")
    for a, steps in enumerate(np.split(order, np.bincount(action, minlength=num_actions).cumsum()[:-1])):
        values, inverse, counts = np.unique(reward[steps], return_inverse=True, return_counts=True)
        if len(values) > _EXACT_LEVELS:
            cluster = _clusters(values, counts)
            inverse = cluster[inverse]
            values = np.bincount(cluster, values * counts) / np.bincount(cluster, counts)
        level[steps], means[a] = inverse, np.pad(values, (0, _EXACT_LEVELS - len(values)), mode="edge")
    return level, means[:, : level.max() + 1]


def _clusters(values: NDArray, counts: NDArray) -> NDArray:
    """Cut sorted values, again and again, where that removes the most squared error. → cluster [values].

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
    return np.repeat(np.arange(len(bounds) - 1), np.diff(bounds))
