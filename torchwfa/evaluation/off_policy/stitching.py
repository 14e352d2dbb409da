"""The return of an endless line of units, from real lives (Fonteneau et al., 2013).

A policy follows a logged life for as long as it does what was done. What a renewal does is known, so a log
of lives that ran to failure is simply replayed. Where the log cannot follow, the life goes on from a logged
step of that action and a like belief.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from torchwfa.data.histories import Histories
from torchwfa.data.series import discounted_sums, firsts

ANY = -1
"""In place of an action: whatever the log did in a like moment."""

_LEAK = 1e-9


class Line(NamedTuple):
    """Each field is [draws]. All but the first are for the mean life."""

    value: NDArray
    """The discounted return of the whole line."""
    discount: NDArray
    """What is left of the discount when the next unit starts."""
    reward: NDArray
    steps: NDArray
    endings: NDArray
    unknown: NDArray
    """The chance of coming to a step that is unlike any in the log."""
    overruled: NDArray
    """How often it goes on where the log renewed."""


class LoggedLives(NamedTuple):
    histories: Histories
    """An action at a life's last moment renewed it."""
    terminated: NDArray
    """[lives]"""
    cell: NDArray
    """[moments]: the cluster of each one's belief."""
    renewal: Mapping[int, float]
    """The reward of each action that renews."""
    gamma: float


def stitched(lives: LoggedLives, choice: NDArray, weights: NDArray) -> Line:
    """choice: [moments], the policy's actions. weights: [draws, lives], as in a Bayesian bootstrap."""
    (histories, terminated, cell, renewal, gamma), count = lives, len(choice)
    logged, kinds = histories.action, max(*renewal, histories.action.max()) + 2
    last, over = (np.isin(np.arange(count), own) for own in (histories.lasts, histories.lasts[terminated]))
    paid = np.zeros(kinds)
    paid[list(renewal)] = list(renewal.values())
    renews, life = (
        np.isin(choice, list(renewal)) & ~over,
        np.arange(len(terminated)).repeat(histories.lengths),
    )

    # From each moment, a life runs to where it ends, is renewed, or needs another's step.
    stop = np.minimum.accumulate(np.where(last | (choice != logged), np.arange(count), count)[::-1])[::-1]
    groups, group = np.unique(cell * kinds + choice % kinds, return_inverse=True)
    # Each logged step can lend itself to its own group, and to that of ANY.
    lends = np.flatnonzero(~over & (logged >= 0))
    lends, lent_to = np.tile(lends, 2), np.append(logged[lends], np.full(len(lends), kinds - 1))
    lent_to += cell[lends] * kinds
    lends, lent_to = (
        lends[np.isin(lent_to, groups)],
        np.searchsorted(groups, lent_to[np.isin(lent_to, groups)]),
    )
    begins = firsts(histories.lengths)[~histories.midway | histories.midway.all()]

    def totals(discount: float) -> NDArray:
        """[6, draws]: the discounted sums over a life, of the fields of `Line` after the first."""
        rewards = np.where(last, 0, histories.reward)
        sums = discounted_sums(rewards, discount)
        reach, at = discount ** (steps := stop - np.arange(count)), stop
        jumps = reach * ~(over | renews)[at]
        own = np.column_stack([
            reach * (over + discount * renews)[at], sums - reach * (sums - paid[choice] * renews)[at],
            steps + renews[at], over[at], np.zeros(count), jumps * (last & (logged >= 0))[at],
        ])  # fmt: skip
        # A row for each step that is lent, and then for each start.
        goes_on, after = discount * ~last[lends], (lends + 1) % count
        first = np.zeros((len(lends), own.shape[1]))
        first[:, 0], first[:, 2] = discount * last[lends], 1
        first[:, 1] = np.where(last[lends], paid[logged[lends]], rewards[lends])
        gains = np.vstack([first + goes_on[:, None] * own[after], own[begins]])
        source, size = np.append(lent_to, np.full(len(begins), len(groups))), len(groups) + 1
        link, onward = (
            source * size + group[at[np.append(after, begins)]],
            np.append(goes_on * jumps[after], jumps[begins]),
        )
        found = []
        for weight in (own_weights[life[np.append(lends, begins)]] for own_weights in weights):
            mass = np.bincount(source, weight, size)
            known = np.column_stack([np.bincount(source, weight * column, size) for column in gains.T])
            known[mass == 0, 4], mass[mass == 0] = 1, 1
            moves = np.bincount(link, weight * onward, size * size).reshape(size, size)
            found.append(np.linalg.solve(np.diag(mass) - moves, known)[-1])
        return np.transpose(found)

    left, earned, *_ = totals(gamma)
    return Line(earned / (1 - left), left, *totals(1 - _LEAK)[1:])
