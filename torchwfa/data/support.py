"""Where the behaviour policy never went, in terms of what was observed."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import gammaln, ndtr

from torchwfa.data.series import lagged, streaks, trend
from torchwfa.data.trajectories import Trajectories

CLEAR_Z = 3.3
"""Chance alone takes a score this far from 0 once in a thousand times."""
CLEAR_CHANCE = 2 * ndtr(-CLEAR_Z)

# A context speaks for itself once the actions' overall shares have less than this weight in its posterior.
_SHUNNED = 0.3
_CONCENTRATIONS = np.logspace(-2, 7, 19)
_CHANCE = 0.01
# An action's own after-effects are given this many steps to die down.
_TRANSIENT = 10
_USUAL = 2 / 3


class Deadline(NamedTuple):
    """The log never went more than so many steps without this action."""

    action: int
    steps: int


def readings_before(data: Trajectories) -> NDArray:
    """[steps, sensors]: what was last shown before each action."""
    after = data.observation.reshape(data.num_steps, -1)
    first = np.where(data._midway[:, None], -1, data.first_observation.reshape(data.num_episodes, -1))
    return lagged(after, data.lengths, first)


def raw_before(data: Trajectories, sensor: int) -> NDArray | None:
    """[steps]: the numbers behind a column of `readings_before`, if it is binned."""
    if (key := data._names.key_of(sensor)) not in data.raw:
        return None
    return lagged(data.raw[key], data.lengths, np.where(data._midway, np.nan, data.first_raw[key]))


def blind_spots(data: Trajectories) -> list[NDArray]:
    """For each sensor, [readings + 1, actions]: the share of a reading in which an action is unknown.

    It is 0 or 1, but for a bin that holds the end of an action's range. A missing reading, last, has 0.
    """
    tables, num_actions = [], len(data.actions)
    for sensor, (reading, size) in enumerate(zip(readings_before(data).T, data._names.sizes, strict=False)):
        table = shunned(reading, size, data.action, num_actions).astype(float)
        if (raw := raw_before(data, sensor)) is not None:
            uses = np.bincount(reading % (size + 1), minlength=size + 1).clip(min=1)
            for action, (low, high) in enumerate(ranges(raw, data.action, num_actions)):
                outside = np.bincount(reading[(raw < low) | (raw > high)], minlength=size + 1)
                table[:, action] = np.maximum(table[:, action], outside / uses)
        tables.append(table)
    return tables


def shunned(context: NDArray, size: int, action: NDArray, num_actions: int, fewest: int = 1) -> NDArray:
    """[size + 1, actions]: whether an action [steps] followed a context [steps] too seldom for chance.

    The behaviour policy is cloned by empirical Bayes: in each context it is drawn from a Dirichlet about the
    actions' overall shares, with the likeliest concentration. A context of −1 is none.
    """
    pairs = (context.astype(int) * num_actions + action)[context >= 0]
    counts = np.bincount(pairs, minlength=(size + 1) * num_actions).reshape(-1, num_actions).astype(float)
    visits, (rows, columns) = counts.sum(axis=1), counts.nonzero()
    shares = (counts.sum(axis=0) / max(1, visits.sum()))[columns]

    def log_likelihood(concentration: float) -> float:
        cells = gammaln(counts[rows, columns] + concentration * shares) - gammaln(concentration * shares)
        return float(cells.sum() - (gammaln(visits + concentration) - gammaln(concentration)).sum())

    concentration = max(_CONCENTRATIONS[::-1], key=log_likelihood)
    thin = counts < np.minimum(fewest, counts.max(axis=1, keepdims=True))
    return np.asarray(thin & (concentration / (visits + concentration) < _SHUNNED)[:, None])


def ranges(raw: NDArray, action: NDArray, num_actions: int) -> NDArray:
    """[actions, 2]: the readings [steps] between which each was taken. An end set by chance is infinite."""
    order = np.argsort(raw, kind="stable")[: np.count_nonzero(~np.isnan(raw))]
    raw, action = raw[order], action[order]
    return np.array(
        [[-_end(-raw[::-1], action[::-1] == a), _end(raw, action == a)] for a in range(num_actions)]
    )


def _end(ordered: NDArray, taken: NDArray) -> float:
    """Fisher's exact test sets the steps past an action's last use against as many before it."""
    if not taken.any():
        return np.inf
    stop = int(np.searchsorted(ordered, ordered[taken][-1], side="right"))
    past, inside = len(ordered) - stop, taken[:stop][::-1][: len(ordered) - stop]
    # The chance that all its uses among those steps would fall before that.
    if np.prod(1 - past / (past + len(inside) - np.arange(inside.sum()))) > _CHANCE:
        return np.inf
    return float(f"{(ordered[stop - 1] + ordered[stop]) / 2:.15g}")  # it may come to name a bin


def deadlines(data: Trajectories, gamma: float) -> list[Deadline]:
    """For each action that may be what keeps the process well, the likeliest first.

    Either rewards worsen as it waits; or it is an exception to one usual action, with waits that the discount
    can see past. Short episodes hide long waits, so the mean wait at the late hazard is allowed too.
    """
    uses = np.bincount(data.action)
    excess, found = data.reward - (np.bincount(data.action, data.reward) / uses.clip(min=1))[data.action], {}
    for action in np.flatnonzero((uses > 0) & (uses < _USUAL * data.num_steps)).tolist():
        waited = streaks(data.action != action, data.lengths)
        late, overdue = waited > _TRANSIENT, lagged(waited, data.lengths, 0) > waited.max() / 2
        steps = int(max(waited.max(), overdue.sum() // (1 + np.count_nonzero(waited[overdue] == 0))))
        z = trend(excess[late], waited[late], np.cumsum(waited == 1)[late])[1]
        if z < -CLEAR_Z or (uses.max() >= _USUAL * data.num_steps and gamma**steps > _CHANCE):
            found[Deadline(action, steps)] = z
    return sorted(found, key=found.__getitem__)
