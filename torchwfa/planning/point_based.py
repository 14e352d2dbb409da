"""Point-based value iteration, along trials from the start."""

import dataclasses
import functools
import itertools
import math
import time
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from torchwfa.bars import advance, bar
from torchwfa.deadline import seconds_left
from torchwfa.envs.pomdp import POMDP
from torchwfa.models.operators import Operators
from torchwfa.planning.bounds import MAX_DEPTH, LowerBound, UpperBound

_EPSILON = 0.1  # the chance of a random action, at each step of a trial
_LONGEST_ROUND, _TRIALS_FOR_A_START = 256, 8
# The upper bound's share of the work, while the lower one is rising and once it has settled.
_SHARE_WHILE_RISING, _SHARE_ONCE_SETTLED = 0.2, 0.9
_PRECISION, _FINEST_GAIN = 1e-4, 1e-6
_WORK_OF_A_CALL = 3e4


class AlphaVectors(NamedTuple):
    values: NDArray
    """[vectors, k]"""
    actions: NDArray
    """[vectors]"""
    penalties: NDArray | None
    """[vectors, k]: what penalties, if there were any, took from the values."""
    bounds: tuple[float, float] | None = None
    """On the optimal value from the start, where they were asked for."""
    steps: NDArray | None = None
    """[vectors]: with a horizon, the step that each is for, in order."""


def plan_point_based(
    operators: Operators,
    gamma: float,
    *,
    seed: int,
    seconds: float,
    work: float,
    certify: bool,
    penalties: NDArray | None = None,
) -> AlphaVectors:
    """Alpha vectors that are good from the start, with `penalties` [k, actions] taken from the rewards.

    Stops when the bounds meet, after `seconds`, or after `work`; and, unless it is to certify its result,
    when a whole round of trials gains next to nothing. Only the limit on seconds can make two runs differ.
    """
    called = time.monotonic()
    compile_kernels()
    began, spent = time.monotonic(), 0.0
    seconds = max(seconds - (began - called), seconds / 2)  # a first run must not be all compiling
    planner = _Planner(operators, gamma, seed, penalties)
    with bar("Planning", 1, "plan", at_most=True):
        for _ in planner.steps(certify):
            before, spent = spent, max(planner.lower.work / work, (time.monotonic() - began) / seconds)
            advance(spent - before, "plan")
            if spent > 1 or not seconds_left():
                break
    return AlphaVectors(*planner.lower.alpha_vectors(), planner.bounds() if certify else None)


@functools.cache
def compile_kernels() -> None:
    """Run every kernel once, on the smallest of problems."""
    for _ in _Planner(POMDP([1], [[[1]]], [[[1]]], [[1]])._operators, 0.5, seed=0).steps(certify=True):
        pass


class _Planner:
    def __init__(
        self, operators: Operators, gamma: float, seed: int, penalties: NDArray | None = None
    ) -> None:
        if penalties is not None:
            operators = dataclasses.replace(operators, rewards=operators.rewards - penalties)
        self._gamma, self._rng = gamma, np.random.default_rng(seed)
        self._depth = min(MAX_DEPTH, 2 + int(math.log(0.02) / math.log(max(gamma, 0.5))))
        self._spread = float(np.ptp(operators.reward_range))
        self.lower = LowerBound(operators, gamma, penalties)
        self._upper = None if operators.signed else UpperBound(operators, self.lower)
        mass = operators.starts @ operators.unit
        possible = mass > operators.negligible
        self._starts = operators.starts[possible] / mass[possible, None]
        self._chances = mass[possible] / mass[possible].sum()

    def steps(self, certify: bool) -> Iterator[None]:
        """Plan, pausing after each small piece of work."""
        lower, share, owed = self.lower, _SHARE_WHILE_RISING, 0.0
        # A round forgets the vectors that it did not use, so it must try every likely start.
        shortest = max(16, round(_TRIALS_FOR_A_START / (self._chances**2).sum()))
        longest = max(shortest, _LONGEST_ROUND)
        for round_number in itertools.count():
            trials, gain, scale = min(shortest << round_number, longest), 0.0, self._scale()
            # Precision is cheap while the vectors are few.
            tolerance = min(_PRECISION, 1e-9 * len(lower) ** 2) * scale
            lower.vectors.used[:] = False
            for _ in range(trials):
                before, draws = lower.work, self._rng.random((self._depth, 2)) / [_EPSILON, 1]
                gain += yield from lower.trial(self._start(), draws, (1 - self._gamma) * tolerance)
                owed += (lower.work - before) * share / (1 - share)
                while owed > 0 and self._upper is not None:
                    before = lower.work
                    self._upper.tighten(self._start(), (1 - self._gamma) * _FINEST_GAIN * scale)
                    owed -= lower.work - before
                    yield
            lower.keep(lower.vectors.used)
            settled = trials == longest and gain / trials <= max(tolerance, _FINEST_GAIN * scale)
            if (settled and not certify) or np.ptp(self.bounds()) <= _PRECISION * scale:
                return
            share = _SHARE_ONCE_SETTLED if settled else _SHARE_WHILE_RISING

    def bounds(self) -> tuple[float, float]:
        lower = self._chances @ [self.lower.at(start) for start in self._starts]
        if self._upper is None:
            return float(lower), math.inf
        upper = self._chances @ [self._upper.at(start) for start in self._starts]
        return float(lower), float(max(lower, upper))  # rounding can cross them

    def _scale(self) -> float:
        """What a difference in value is large or small beside."""
        value = abs(self.lower.at(self._starts[-1]))
        spread = self._spread or value or 1.0
        return min(value, spread) + 0.01 * spread

    def _start(self) -> NDArray:
        self.lower.scratch.work[0] += _WORK_OF_A_CALL
        return self._starts[self._rng.choice(len(self._starts), p=self._chances)]
