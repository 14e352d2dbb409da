"""Keep a plan away from the steps that the data says little about."""

import dataclasses

import numpy as np
from numpy.typing import NDArray

from torchwfa.planning.dynamics import Dynamics
from torchwfa.planning.informed import seen_state_values

_STANDARD_ERRORS, _IMAGINED_DISASTERS = 0.3, 1.0


def cautious(dynamics: Dynamics, visits: NDArray, gamma: float) -> Dynamics:
    """With each reward lowered by what that step's value is in doubt by. visits: [k, actions].

    The doubt has the two terms of a Bernstein bound: the standard error of the next state's value, and
    the chance of an outcome that has not been seen yet, taken to be the worst.
    """
    q = seen_state_values(dynamics, gamma)
    value = q.max(axis=0)
    mean, square = ((dynamics.transitions @ power).reshape(q.shape) for power in (value, value**2))
    error = gamma * np.sqrt((square - mean**2).clip(min=0) / (visits.T + 1))
    unseen = (q - q.min()) * _IMAGINED_DISASTERS / (visits.T + _IMAGINED_DISASTERS + 1e-9)
    return dataclasses.replace(dynamics, rewards=dynamics.rewards - (_STANDARD_ERRORS * error + unseen).T)
