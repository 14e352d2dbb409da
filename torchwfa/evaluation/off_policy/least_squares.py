"""A policy's return on unseen episodes, with no model: least-squares temporal differences (LSTD).

Its value is taken to be linear in some features, and is fitted to the steps at which the log did as it would.
For linear features that is the doubly robust estimate too (Uehara, Huang and Jiang, 2020).
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from torchwfa.data.features import Moments
from torchwfa.evaluation.off_policy.linearised import UNSEEN_OUTCOMES, Linearised

_RIDGE = 1e-3  # in steps


class Valued(NamedTuple):
    estimate: Linearised
    length: float
    """The discounted steps of an episode."""
    unsupported: float
    """The share of those that rest on the ridge, and on no logged step."""
    extrapolation: float
    """The steps' negative weights, beside the sum of all; at most 1. Interpolation needs none."""


def lstd(moments: Moments, basis: NDArray, ratio: NDArray, opens: NDArray, gamma: float) -> Valued:
    """basis: [moments, d], which can form a constant. opens: the moments at which episodes truly began.

    ratio: [moments], 0 where the logged action is not the policy's. The rest weigh as much as this.
    """
    steps, episode = np.flatnonzero((ratio > 0) & (moments.action >= 0)), moments.episode
    now, discount = basis[steps] * ratio[steps, None], gamma * moments.goes_on[steps]
    change, reward = basis[steps] - basis[steps + 1] * discount[:, None], moments.reward[steps]
    system = now.T @ change + _RIDGE * np.eye(basis.shape[1])
    weights = np.linalg.solve(system, now.T @ reward)
    riesz = np.linalg.solve(system.T, basis[opens].mean(axis=0))
    occupancy, residuals, starts = now @ riesz, reward - change @ weights, basis[opens] @ weights

    influence = np.bincount(episode[steps], occupancy * residuals, episode[-1] + 1).astype(float)
    np.add.at(influence, episode[opens], (starts - starts.mean()) / len(opens))
    # A fit hides each feature's worth of noise from the residuals.
    influence *= np.sqrt(len(steps) / max(1, len(steps) - basis.shape[1]))
    length = float(occupancy.sum())
    heaviest = occupancy @ occupancy / max(np.abs(occupancy).sum(), 1e-300)
    unseen = UNSEEN_OUTCOMES * heaviest * np.abs(np.quantile(np.append(residuals, 0), [0, 1]))
    extrapolation = float(-occupancy.clip(max=0).sum() / (abs(length) or 1))
    # Every episode's discounted share of endings is 1, counting the discount as one.
    accounted = float(occupancy @ (1 - discount))
    return Valued(
        Linearised(float(starts.mean()), influence, 0.0, unseen, np.zeros(2)),
        length,
        abs(1 - accounted),
        min(1.0, extrapolation),
    )


def whitened(features: NDArray, most: int) -> NDArray:
    """[n, d] → [n, at most `most`]: a constant, and then the principal components, largest first."""
    centred = features - features.mean(axis=0)
    variances, axes = np.linalg.eigh((centred.T @ centred).astype(float) / len(centred))
    kept = np.flatnonzero(variances > 1e-6 * variances[-1] + 1e-30)[::-1][: most - 1]
    components = centred @ np.pad(axes[:, kept] / np.sqrt(variances[kept]), ((0, 0), (1, 0))).astype(
        centred.dtype
    )
    components[:, 0] = 1
    return np.asarray(components)
