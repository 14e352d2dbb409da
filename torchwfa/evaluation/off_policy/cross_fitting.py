"""A learned policy is flattered by the steps that chose it. Two halves of the log show by how much."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from torchwfa.evaluation.off_policy.doubly_robust import DoublyRobust
from torchwfa.evaluation.off_policy.linearised import Linearised
from torchwfa.evaluation.off_policy.logged import Logged
from torchwfa.evaluation.off_policy.occupancy import Occupancy
from torchwfa.models.model import Model
from torchwfa.policies.policy import Policy
from torchwfa.threads import side_by_side


class Fold(NamedTuple):
    steps: NDArray
    """[steps]: whether each is in it."""
    model: Model
    policy: Policy
    """Learned as the one that is judged was, but from these steps alone."""


def values_on(
    log: Logged, fold: Fold, occupancies: Sequence[Occupancy], rng: np.random.Generator
) -> list[float]:
    """What one fold says of each fold's policy, from their occupancies in its model."""
    part = log.part(fold.steps)
    return list(map(DoublyRobust(part, part.steps(fold.model), occupancies[0], rng).value, occupancies))


def cross_fitted(
    whole: Linearised,
    method: DoublyRobust,
    on_all: Sequence[Occupancy],
    values: NDArray,
    logged_return: float,
) -> Linearised:
    """whole: the method's estimate. on_all: the folds' policies in its model.

    values: [judging fold, policy's fold].
    """
    weights = side_by_side(lambda occupancy: method.weights(occupancy)[0], on_all)
    apparent, seen, unseen = (
        np.mean([own.returns.mean() for own in on_all] + np.array(weights) @ method.residuals),
        values.trace() / 2,
        values[::-1].trace() / 2,
    )

    # The whole log also has a sharper model than a half, and gives a better policy. Both may be more luck,
    # so both are believed only as far as the other half confirmed the gain.
    gain = apparent - logged_return
    confirmed = float(np.clip((unseen - logged_return) / gain, 0, 1)) if gain > 0 else 0.0
    checked = unseen + confirmed * (apparent - (seen + unseen) / 2)
    further = (whole.value - apparent) * (confirmed if whole.value > apparent else 1)
    # Where the folds choose differently, each one's luck also steers the other's policy, so it counts twice.
    unsteady = method.log.by_unit((weights[0] - weights[1]) / 2 * method.residuals)
    # Where only one half's policy fails, the whole's may be as good as the other.
    doubted = min(abs(values[0, 1] - values[1, 0]) / 2, whole.value - checked - further)
    variance, bias = whole.variance + unsteady @ unsteady, np.maximum([further, doubted], 0)
    return whole._replace(value=float(checked + further), variance=variance, bias=bias)
