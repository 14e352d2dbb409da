"""A log's gauges, as the codebook's learner reads them."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchwfa.data.encoding import cut
from torchwfa.data.series import discounted_sums, firsts, lagged
from torchwfa.data.trajectories import Trajectories

_HORIZONS, _MOST_ACTIONS = (1, 4, 16, 64), 16
_FEWEST_BLOCKS, _LONGEST_BLOCK = 60, 200


class Series(NamedTuple):
    """A row for each step, with what was read before its action."""

    pairs: Tensor
    """[n, 2d], as `Codebook` reads them."""
    follows: NDArray
    """[n]: whether the row before is the step before."""
    action: NDArray
    """[n]: its rank among the actions, with the rarest as one."""
    outcomes: NDArray
    """[n, columns], as `outcomes` gives."""
    block: NDArray
    """[n]: stretches that are taken to be independent."""

    @classmethod
    def of(cls, data: Trajectories, first: NDArray, after: NDArray) -> Series:
        """first [episodes, d], after [steps, d]: the scaled readings."""
        now = lagged(after, data.lengths, np.where(data._midway[:, None], np.nan, first))
        kept, follows = ~np.isnan(now).all(axis=1), lagged(np.ones(len(now), bool), data.lengths, 0)
        pairs = torch.from_numpy(np.hstack([lagged(now, data.lengths, np.nan), now])[kept])
        action = ranked(data.action)
        return cls(
            pairs, *(own[kept] for own in (follows & np.roll(kept, 1), action, outcomes(data), blocks(data)))
        )

    def take(self, kept: NDArray) -> Series:
        """kept: [n] flags."""
        rest = self.follows & np.roll(kept, 1), *self[2:]
        return Series(self.pairs[torch.from_numpy(kept)], *(field[kept] for field in rest))


def ranked(action: NDArray) -> NDArray:
    """[steps]: from 0 for the commonest."""
    return np.minimum((-np.bincount(action)).argsort(stable=True).argsort(), _MOST_ACTIONS - 1)[action]


def blocks(data: Trajectories) -> NDArray:
    """[steps]: whole episodes, or pieces of long ones."""
    sizes = cut(data.lengths, int(np.clip(data.num_steps // _FEWEST_BLOCKS, 1, _LONGEST_BLOCK)))[0]
    return np.arange(len(sizes)).repeat(sizes)


def outcomes(data: Trajectories) -> NDArray:
    """[steps, columns], standardised: discounted sums, from each step on, of the rewards and the end."""
    ends, stops = np.zeros(data.num_steps), firsts(data.lengths) + data.lengths
    ends[stops[data.terminated] - 1] = 1
    usual = np.bincount(data.action, data.reward) / np.bincount(data.action).clip(min=1)
    signals, stop = np.column_stack([data.reward - usual[data.action], ends]), stops.repeat(data.lengths)
    table = np.hstack([discounted_sums(signals, 1 - 1 / horizon, stop) for horizon in _HORIZONS])
    # Rewards that go by the action alone leave only rounding.
    scale = np.tile([np.abs(data.reward).max(), 1], len(_HORIZONS))
    table = table[:, table.std(axis=0) > 1e-9 * scale]
    return (table - table.mean(axis=0)) / table.std(axis=0)
