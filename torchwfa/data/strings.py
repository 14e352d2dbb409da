"""Trajectories as padded strings of events: the form that every stage of the learner reads."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchwfa.automata.process import Events
from torchwfa.data.rewards import reward_levels
from torchwfa.data.trajectories import MISSING, Trajectories

_LONGEST_STRING = 256
_FEWEST_STRINGS = 20
_HELD_OUT_SHARE, _MOST_HELD_OUT_STEPS = 0.1, 100_000


class Alphabet(NamedTuple):
    events: Events
    """The events that occur."""
    num_observations: int
    reward_levels: Tensor
    """[actions, levels], float64."""

    @property
    def num_actions(self) -> int:
        return len(self.reward_levels)

    @property
    def num_events(self) -> int:
        return len(self.events.action)


class Strings(NamedTuple):
    """Episodes, the long ones cut into pieces."""

    symbols: Tensor
    """[strings, time]: indices of events. Padding is 0 here and below."""
    lengths: Tensor
    """[strings]"""
    starts: Tensor
    """[strings]: how each begins, as a row of `ProcessWFA.starts`."""
    residuals: Tensor
    """[strings, time]: each reward, less that of its level."""
    ratios: Tensor
    """[strings, time]: each action's probability under the uniform policy, over that under the logger."""

    @property
    def num_steps(self) -> int:
        return int(self.lengths.sum())

    def mask(self) -> Tensor:
        """[strings, time]: true for a step, false for padding."""
        return torch.arange(self.symbols.shape[1], device=self.lengths.device) < self.lengths[:, None]

    def take(self, rows: Tensor | slice) -> Strings:
        return Strings(*(field[rows] for field in self))

    def head(self, steps: int) -> Strings:
        """The first strings: about this many steps, or all that there are."""
        return self.take(slice(self.rows_for(steps)))

    def batches(self, steps: int) -> list[Strings]:
        """Near-equal parts, each of about this many steps or fewer."""
        parts = -(-len(self.lengths) // self.rows_for(steps))
        return [
            Strings(*fields) for fields in zip(*(field.tensor_split(parts) for field in self), strict=True)
        ]

    def shuffled(self, generator: torch.Generator) -> Strings:
        return self.take(torch.randperm(len(self.lengths), generator=generator))

    def hold_out(self) -> tuple[Strings, Strings]:
        """Those to train on, and those to judge by. A lone string has to serve as both."""
        held = self.rows_for(min(int(_HELD_OUT_SHARE * self.num_steps), _MOST_HELD_OUT_STEPS))
        return self.take(slice(held, None)) if len(self.lengths) > 1 else self, self.take(slice(held))

    def rows_for(self, steps: int) -> int:
        """How many strings hold about this many steps."""
        return min(len(self.lengths), max(1, steps * len(self.lengths) // self.num_steps))


class Split(NamedTuple):
    alphabet: Alphabet
    train: Strings
    held_out: Strings


def encode(data: Trajectories) -> tuple[Alphabet, Strings]:
    if not isinstance(data, Trajectories):
        raise ValueError(f"data must be Trajectories, such as read_log returns; got {type(data).__name__}")
    num_actions, num_observations = len(data.actions), len(data.observations)
    uses = np.bincount(data.action, minlength=num_actions)
    if not uses.all():
        raise ValueError(
            f"action {data.actions[uses.argmin()]!r} is never taken in these {data.num_steps:,} steps, so "
            "nothing can be learned of it. Collect more steps, or number the actions from 0 without it"
        )
    level, levels = reward_levels(data.action, data.reward, num_actions)
    observation = np.where(data.observation == MISSING, num_observations + 1, data.observation)
    observation[data.lengths.cumsum()[data.terminated] - 1] = num_observations
    shape = (num_actions, num_observations + 2, levels.shape[1])
    found, symbols = np.unique(
        np.ravel_multi_index((data.action, observation, level), shape), return_inverse=True
    )
    events = Events(*(torch.tensor(field) for field in np.unravel_index(found, shape)))

    # Without probabilities, the best guess is that the logger did not look at the history.
    probability = (uses / data.num_steps)[data.action] if data.probability is None else data.probability
    lengths, episode, is_first = _cut(data.lengths)
    first = np.where(data.first_observation == MISSING, num_observations, data.first_observation)
    mask = np.arange(lengths.max()) < lengths[:, None]

    def padded(values: NDArray, dtype: type) -> Tensor:
        table: NDArray = np.zeros(mask.shape, dtype=dtype)
        table[mask] = values
        return torch.from_numpy(table)

    return Alphabet(events, num_observations, torch.tensor(levels)), Strings(
        padded(symbols, np.int64),
        torch.from_numpy(lengths),
        torch.from_numpy(np.where(is_first, first[episode], num_observations + 1)).long(),
        padded(data.reward - levels[data.action, level], np.float32),
        padded(1 / (num_actions * probability.clip(min=1e-6)), np.float32),
    )


def _cut(lengths: NDArray) -> tuple[NDArray, NDArray, NDArray]:
    """Cut episodes so that padding stays small and even one long stream has strings to hold out.

    Returns each piece's length, its episode, and whether it opens that episode.
    """
    longest = int(min(_LONGEST_STRING, max(16, min(4 * lengths.mean(), lengths.sum() / _FEWEST_STRINGS))))
    pieces = -(-lengths // longest)
    episode = np.repeat(np.arange(len(lengths)), pieces)
    index = np.arange(len(episode)) - (pieces.cumsum() - pieces)[episode]
    size, extra = np.divmod(lengths[episode], pieces[episode])
    return size + (index < extra), episode, index == 0
