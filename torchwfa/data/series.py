"""Episodes laid end to end: arrays [steps], which lengths [episodes] cut."""

import numpy as np
from numpy.typing import NDArray


def firsts(lengths: NDArray) -> NDArray:
    """[episodes]: the index of each one's first step."""
    return lengths.cumsum() - lengths


def ages(lengths: NDArray) -> NDArray:
    """[steps]: how many steps of its episode came before each."""
    return np.arange(lengths.sum()) - firsts(lengths).repeat(lengths)


def lagged(values: NDArray, lengths: NDArray, first: NDArray | float) -> NDArray:
    """[steps, ...]: the value of the step before; and at the start of each episode, first [episodes, ...]."""
    before = np.roll(values, 1, axis=0)
    before[firsts(lengths)] = first
    return before


def streaks(holds: NDArray, lengths: NDArray) -> NDArray:
    """[steps]: for how many steps in a row of its episode a condition [steps] has held, with this one."""
    index = np.arange(len(holds))
    last_failure = np.maximum.accumulate(np.where(holds, -1, index))
    return np.minimum(index - last_failure, ages(lengths) + 1)


def discounted_sums(values: NDArray, discount: float, stop: NDArray | None = None) -> NDArray:
    """[steps, ...]: Σᵢ discountⁱ · values[t + i], to the array's end or to before each one's stop [steps]."""
    sums, reach = np.concatenate([values, 0.0 * values[:1]], dtype=float), 1
    while reach < len(values) and discount**reach:  # each pass doubles the steps that a sum holds
        sums[:-reach] += discount**reach * sums[reach:]
        reach *= 2
    if stop is None:
        return sums[:-1]
    return np.asarray(sums[:-1] - (discount ** (stop - np.arange(len(stop))) * sums[stop].T).T)


def trend(values: NDArray, along: NDArray, unit: NDArray) -> tuple[float, float]:
    """The least-squares slope of values [n] along [n], and the z of its score test.

    Only the units [n] are taken to be independent, as in a cluster-robust standard error.
    """
    if not len(values) or not np.ptp(along):
        return 0.0, 0.0
    along = along - along.mean()
    scores = np.bincount(unit, along * (values - values.mean()))
    return float(scores.sum() / (along @ along)), float(scores.sum() / (np.linalg.norm(scores) or np.inf))
