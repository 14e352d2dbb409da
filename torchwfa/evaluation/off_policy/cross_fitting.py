"""A learned policy is flattered by the steps that chose it. Two halves of the log show by how much."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from torchwfa.evaluation.off_policy.doubly_robust import DoublyRobust
from torchwfa.evaluation.off_policy.linearised import Linearised
from torchwfa.evaluation.off_policy.occupancy import Occupancy
from torchwfa.models.model import Model
from torchwfa.policies.policy import Policy


class Fold(NamedTuple):
    steps: NDArray
    """[steps]: whether each is in it."""
    model: Model
    policy: Policy
    """Learned as the one that is judged was, but from these steps alone."""


def cross_fitted(
    whole: Linearised,
    method: DoublyRobust,
    folds: Sequence[Fold],
    simulated: Callable[..., Iterable[Occupancy]],
    logged_return: float,
    rng: np.random.Generator,
) -> Linearised:
    """whole: the method's estimate. simulated: from a policy and some models, to its occupancies in them."""
    models = method.steps.model, *(fold.model for fold in folds)
    on_all, *by_fold = zip(*(simulated(fold.policy, *models) for fold in folds), strict=True)
    values = np.empty((2, 2))  # [judging fold, policy's fold]
    for row, fold, occupancies in zip(values, folds, by_fold, strict=True):
        part = method.log.part(fold.steps)
        row[:] = list(map(DoublyRobust(part, part.steps(fold.model), occupancies[0], rng).value, occupancies))
    apparent, seen, unseen = (
        np.mean(list(map(method.value, on_all))),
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
    first, second = (method.weights(occupancy)[0] for occupancy in on_all)
    unsteady = method.log.by_unit((first - second) / 2 * method.residuals)
    # Where only one half's policy fails, the whole's may be as good as the other.
    doubted = min(abs(values[0, 1] - values[1, 0]) / 2, whole.value - checked - further)
    variance, bias = whole.variance + unsteady @ unsteady, np.maximum([further, doubted], 0)
    return whole._replace(value=float(checked + further), variance=variance, bias=bias)
