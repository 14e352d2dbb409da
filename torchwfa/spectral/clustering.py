"""A stochastic start: cluster the pasts by the futures that they predict, and count."""

import numpy as np
import torch
from numpy.typing import NDArray

from torchwfa.automata.stochastic import Tables
from torchwfa.spectral.hankel import Hankel
from torchwfa.spectral.svd import SVD

_SAMPLE = 10_000
_ITERATIONS = 15
_CHUNK = 100_000


def cluster_counts(hankel: Hankel, svd: SVD, k: int, rng: np.random.Generator) -> Tables:
    """Counts of the transitions between k clusters of positions. A cluster may be empty."""
    embedding, size = (svd.U * svd.D).astype(np.float32), hankel.pasts.shape[0]

    def directions(positions: NDArray | slice) -> NDArray:
        points = hankel.pasts[positions].astype(np.float32) @ embedding
        return points / np.linalg.norm(points, axis=1, keepdims=True).clip(min=1e-30)

    centres = _k_means(directions(rng.integers(size, size=min(size, _SAMPLE))), k, rng)
    state = np.concatenate(
        [(directions(slice(at, at + _CHUNK)) @ centres.T).argmax(axis=1) for at in range(0, size, _CHUNK)]
    )

    alphabet = hankel.alphabet
    (num_actions, num_levels), num_observations = alphabet.reward_levels.shape, alphabet.num_observations
    action, observation, level = (field.numpy()[hankel.symbols] for field in alphabet.events)
    before, after = state[hankel.steps], state[hankel.steps + 1]
    openings = _count((state[hankel.openings], hankel.opening_kinds), (k, num_observations + 2))
    return Tables(
        start=torch.stack([openings[:, :-1].sum(dim=1), _count((before,), (k,)) / len(before)]),
        first=openings[:, :-2],
        transition=_count((action, before, level, after), (num_actions, k, num_levels, k)).flatten(2),
        emission=_count((action, after, observation), (num_actions, k, num_observations + 2))[..., :-1],
    )


def _count(indices: tuple[NDArray, ...], shape: tuple[int, ...]) -> torch.Tensor:
    counts = np.bincount(np.ravel_multi_index(indices, shape), minlength=int(np.prod(shape)))
    return torch.from_numpy(counts.reshape(shape)).to(torch.get_default_dtype())


def _k_means(points: NDArray, k: int, rng: np.random.Generator) -> NDArray:
    """Centres [k, dimensions] of unit vectors [n, dimensions], seeded as in k-means++."""
    centres, distance = np.empty((k, points.shape[1]), dtype=points.dtype), np.full(len(points), 2.0)
    for i in range(k):
        centres[i] = points[rng.choice(len(points), p=distance / distance.sum())]
        distance = np.minimum(distance, (1 - points @ centres[i]).clip(min=1e-12))
    for _ in range(_ITERATIONS):
        members = np.eye(k, dtype=points.dtype)[(points @ centres.T).argmax(axis=1)]
        sums = members.T @ points + 1e-6 * centres
        centres = sums / np.linalg.norm(sums, axis=1, keepdims=True).clip(min=1e-30)
    return centres
