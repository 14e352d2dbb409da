"""An estimate together with each unit's influence on it, from which its interval follows."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

from torchwfa.policies.estimate import Interval

_QUANTILE = 0.95
# The rule of three: an outcome that was never logged may still have been expected so many times.
UNSEEN_OUTCOMES = 3


class Linearised(NamedTuple):
    value: float
    influence: NDArray
    """[units]: each one's part in the error."""
    variance: float
    """That of errors which belong to no unit."""
    unseen: NDArray
    """[2]: how far down and up outcomes too rare for the log could move it."""
    bias: NDArray
    """[2]: how far down and up it may be out, however long the log."""

    def less(self, other: Linearised) -> Linearised:
        unseen = np.hypot(self.unseen, other.unseen[::-1])
        parts = self.value - other.value, self.influence - other.influence, self.variance + other.variance
        return Linearised(*parts, unseen, self.bias + other.bias[::-1])

    @property
    def margins(self) -> NDArray:
        """[2]: chance's. By Satterthwaite's rule, a few units with most of the influence widen them."""
        squares = self.influence**2
        if not (variance := squares.sum() + self.variance):
            return self.unseen
        freedom = 2 / (len(squares) * np.var(squares / variance) + 1e-300)
        return np.hypot(
            stdtrit(max(2, min(freedom, len(squares) - 1)), _QUANTILE) * math.sqrt(variance), self.unseen
        )

    def interval(self, least: float, most: float, rounding: float) -> Interval:
        down, up = self.margins + self.bias
        value, low, high = np.clip([self.value, self.value - down, self.value + up], least, most).tolist()
        return Interval(value, float(low - rounding), float(high + rounding))
