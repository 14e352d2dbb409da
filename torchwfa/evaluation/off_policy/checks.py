"""Tests of what an estimate assumes, against the log itself."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import bdtrc, stdtrit

from torchwfa.data.names import counted
from torchwfa.data.series import trend
from torchwfa.data.support import CLEAR_CHANCE, CLEAR_Z
from torchwfa.data.trajectories import Trajectories
from torchwfa.evaluation.off_policy.behaviour import Behaviour
from torchwfa.evaluation.off_policy.doubly_robust import DoublyRobust
from torchwfa.evaluation.off_policy.logged import Logged

_FEWEST_STEPS, _STEPS_FOR_EACH_ACTION = 200, 20


class Failure(NamedTuple):
    size: float
    """How far it may move a return."""
    text: str
    """What failed, and what to do."""


def too_small(data: Trajectories) -> str | None:
    least = max(_FEWEST_STEPS, _STEPS_FOR_EACH_ACTION * len(data.actions))
    if data.num_steps >= least:
        return None
    return (
        f"The log is too small to judge a policy by: it has {counted(data.num_steps, 'step')}, and needs at "
        f"least {least:,}. The policy is a guess, and no gain is claimed."
    )


def one_action(data: Trajectories) -> str | None:
    if len(data.actions) > 1:
        return None
    return (
        f"The log has only one action, '{data.actions[0]}', so there is nothing to choose and no gain "
        "to claim. Log the other actions too."
    )


def unflagged_endings(data: Trajectories) -> Iterator[Failure]:
    """An action after which most episodes stop, though few do after the others, has ended them."""
    lasts = data.action[data.lengths.cumsum() - 1][~data.terminated]
    stops, uses = (np.bincount(actions, minlength=len(data.actions)) for actions in (lasts, data.action))
    for action in np.flatnonzero(2 * stops > uses):
        if len(uses) * bdtrc(stops[action] - 1, len(lasts), uses[action] / data.num_steps) < CLEAR_CHANCE:
            yield Failure(
                math.inf,
                f"Episodes stop after '{data.actions[action]}' ({stops[action]:,} times of "
                f"{uses[action]:,}), but have no end flag, so they are taken to go on. If they end there, "
                "add a column named terminated that is true in those rows.",
            )


def failed_checks(log: Logged, residuals: NDArray, behaviour: Behaviour, length: float) -> Iterator[Failure]:
    """residuals: [steps], the model's. length: the discounted number of steps in an episode."""

    def drift(values: NDArray, along: NDArray) -> float:
        return _at_either_end(values, along, log.unit) * length

    alike = np.bincount(log.age)
    order, age = np.linspace(0, 1, len(residuals)), (alike.cumsum() - alike / 2)[log.age] / len(residuals)
    by_age = drift(residuals, age) if log.data.num_episodes > 1 else 0.0
    if by_age:
        yield Failure(
            by_age,
            "Rewards or endings depend on the episode's age, or change over time, in a way that the model "
            "misses. Log the age, or whatever changes with it, as a sensor.",
        )
    # A filter follows a drift as if it were a hidden state, so whole returns show its size better.
    episodes = np.arange(len(behaviour.surprises))
    in_returns = _at_either_end(behaviour.surprises, episodes / len(episodes), episodes)
    in_the_process = drift(residuals, order)
    size = max(in_the_process, drift(behaviour.residuals, order), in_returns)
    if in_the_process:
        yield Failure(
            size,
            "The process drifts: the same steps turn out otherwise late in the log than early in it. Use "
            "only the recent episodes, or log what changed as a sensor.",
        )
    elif size:
        yield Failure(
            size,
            "The logged decisions drift: they earn more at one end of the log than at the other, so no "
            "one figure stands for current practice. Use only the recent episodes, or give that practice as "
            "a rule.",
        )
    if (size := abs(anchor(behaviour, CLEAR_CHANCE))) and not by_age:
        yield Failure(
            size,
            f"The model misses what the log's own episodes earned, by about "
            f"{abs(behaviour.surprises.mean()):.3g}. Something that matters is not in the readings: "
            "add a sensor for it, such as the episode's age.",
        )


def _at_either_end(values: NDArray, along: NDArray, unit: NDArray) -> float:
    """How far their trend along [0, 1] takes values [n] from the middle; 0 if that may be chance."""
    slope, z = trend(values, along, unit)
    return abs(slope) / 2 if abs(z) > CLEAR_Z else 0.0


def too_coarse(who: str, method: DoublyRobust) -> Iterator[Failure]:
    """The estimate is adjusted for what the bins round off, but only to first order."""
    parts = method.log.by_unit(method.own_weights[0] * method.within_bins)
    if abs(parts.sum()) > CLEAR_Z * np.linalg.norm(parts - parts.mean()):
        yield Failure(
            abs(parts.sum()),
            "The logged decisions and their outcomes both go by finer differences than the bins keep, which "
            f"moves the return of {who.lower()} by about {abs(parts.sum()):.3g}. Use more bins; or log what "
            "the decisions go by, such as the difference of two readings, as a sensor.",
        )


def anchor(behaviour: Behaviour, chance: float = 0.05) -> float:
    """What episodes really earned beyond what was expected of them, less what may be chance."""
    surprises = behaviour.surprises
    if len(surprises) < 2:
        return 0.0
    margin = stdtrit(len(surprises) - 1, 1 - chance / 2) * surprises.std(ddof=1) / math.sqrt(len(surprises))
    return float(np.sign(surprises.mean()) * max(0, abs(surprises.mean()) - margin))
