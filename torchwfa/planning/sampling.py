"""Planning where there are too many observations to list."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.special import softmax

from torchwfa.kernels.clusters import k_means, members

_SAMPLES, _CLUSTERED_SAMPLES = 20_000, 4000


def observation_classes(
    emission: NDArray, sizes: Sequence[int], count: int, rng: np.random.Generator
) -> NDArray:
    """P(class | state), [count, k], for classes of observations that say much the same about the state.

    emission: [factors, k, N]. An agent that sees the observation can do whatever one that sees only its
    class can, so a plan on the classes does not overclaim.
    """
    logs, total = np.log(emission.clip(min=1e-300)).swapaxes(1, 2), math.prod(sizes)

    def log_likelihoods(readings: Sequence[NDArray]) -> NDArray:
        return np.asarray(sum(own[seen] for own, seen in zip(logs, readings, strict=True)))

    def every_observation() -> NDArray:
        return log_likelihoods(np.unravel_index(np.arange(total), sizes))

    if total == count:
        return np.exp(every_observation())
    # Each state draws as many as every other, so a draw's importance weight is its posterior.
    weights = posteriors = softmax(log_likelihoods([_draws(own, rng) for own in emission]), axis=1)
    centres = k_means(np.sqrt(rng.choice(posteriors, _CLUSTERED_SAMPLES)), count, rng)
    if total <= _SAMPLES:
        every = every_observation()
        weights, posteriors = np.exp(every), softmax(every, axis=1)
    shown = members(np.sqrt(posteriors), centres) @ weights
    return shown / shown.sum(axis=0)


def _draws(emission: NDArray, rng: np.random.Generator) -> NDArray:
    """[k, N] → one factor's readings, as many from each state in turn."""
    return np.concatenate([rng.choice(len(row), -(-_SAMPLES // len(emission)), p=row) for row in emission])
