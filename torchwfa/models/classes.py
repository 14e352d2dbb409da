"""The planner's view of a learned model: few enough observations to list, and no steps too rare to matter."""

from __future__ import annotations

import itertools
import math
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.special import softmax

from torchwfa.kernels.clusters import k_means, members

if TYPE_CHECKING:
    from torchwfa.models.model import Model

_FEWEST_CLASSES, _SAMPLES, _CLUSTERED_SAMPLES = 32, 20_000, 4000
# Dropping moves and readings this rare, and steps this unlikely, makes planning many times as fast.
_RARE, _NEVER = 1e-4, 1e-6


def observation_classes(model: Model, action: int, rng: np.random.Generator) -> NDArray:
    """P(class | next state), [classes, k], for classes of observations that say much the same about it.

    An agent that sees the observation can do whatever one that sees only its class can, so a plan on the
    classes does not overclaim.
    """
    k, missing = model.num_states, model.missing[:, action]
    possible = [
        range(-int(rate > 0), size * (rate < 1))
        for size, rate in zip(model.factor_sizes, missing, strict=True)
    ]
    count, total = max(_FEWEST_CLASSES, k), math.prod(map(len, possible))

    def log_likelihoods(readings: NDArray) -> NDArray:
        read = np.log(np.where(readings < 0, missing, 1 - missing)).sum(axis=1, keepdims=True)
        return read + model.log_likelihoods(np.full(len(readings), action), readings)

    def every_observation() -> NDArray:
        return log_likelihoods(np.array(list(itertools.product(*possible))))

    if total <= 2 * count:
        return np.exp(every_observation())
    # Each state draws as many as every other, so a draw's importance weight is its posterior.
    states = np.arange(k).repeat(-(-_SAMPLES // k))
    drawn = model.sample_readings(np.full(len(states), action), states, rng)
    weights = posteriors = softmax(log_likelihoods(drawn), axis=1)
    centres = k_means(np.sqrt(rng.choice(posteriors, _CLUSTERED_SAMPLES)), count, rng)
    if total <= _SAMPLES:
        every = every_observation()
        weights, posteriors = np.exp(every), softmax(every, axis=1)
    classes = members(np.sqrt(posteriors), centres) @ weights
    return classes / classes.sum(axis=0)


def likely_steps(transition: NDArray, emission: NDArray) -> sparse.csr_array:
    """[k, k] and [observations, k] → each transition · diag(emission), stacked, with the rows' sums kept."""
    k, (state, following) = len(transition), np.nonzero(transition >= _RARE)
    seen = sparse.csr_array(np.where(emission.T >= _RARE, emission.T, 0))[following].tocoo()
    weight = transition[state, following][seen.row] * seen.data
    likely = weight >= _NEVER
    state, following, weight = state[seen.row[likely]], following[seen.row[likely]], weight[likely]
    weight *= transition.sum(axis=1)[state] / np.bincount(state, weight, minlength=k)[state]
    return sparse.csr_array((weight, (seen.col[likely] * k + state, following)), shape=(emission.size, k))
