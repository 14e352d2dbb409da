"""Cluster vectors by their direction."""

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

_ITERATIONS = 10


def directions(points: NDArray) -> NDArray:
    """Rows [n, dimensions] at length 1; zero stays zero."""
    return points / np.linalg.norm(points, axis=1, keepdims=True).clip(min=np.finfo(points.dtype).tiny)


def k_means(points: NDArray, k: int, rng: np.random.Generator) -> NDArray:
    """Centres [k, dimensions] of unit vectors [n, dimensions], seeded as in k-means++."""
    centres, distance = np.empty((k, points.shape[1]), dtype=points.dtype), np.full(len(points), 2.0)
    for i in range(k):
        cumulative = distance.cumsum()
        centres[i] = points[np.searchsorted(cumulative, rng.random() * cumulative[-1])]
        distance = np.minimum(distance, (1 - points @ centres[i]).clip(min=1e-12))
    for _ in range(_ITERATIONS):
        centres = directions(members(points, centres) @ points + 1e-6 * centres)
    return centres


def members(points: NDArray, centres: NDArray) -> sparse.csc_array:
    """[k, n]: 1 where a centre is the nearest to a point."""
    nearest, n = (points @ centres.T).argmax(axis=1), len(points)
    return sparse.csc_array((np.ones(n, points.dtype), nearest, np.arange(n + 1)), shape=(len(centres), n))
