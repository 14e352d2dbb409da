"""What one process reads of the training data, where that is on disk or shared among ranks."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch

from torchwfa.data.encoding import Encoding, joined, split_of
from torchwfa.data.events import Events
from torchwfa.data.stream import Data, TrajectoryStream
from torchwfa.data.strings import Alphabet, Part, Split, Strings
from torchwfa.data.trajectories import Trajectories
from torchwfa.ranks import ALONE, Ranks

PART_STEPS = 50_000


class Shard(NamedTuple):
    """It goes with some strings that every rank holds: the whole log, or the sample of a stream."""

    ranks: Ranks = ALONE
    stored: Sequence[tuple[int, Callable[[], Part]]] = ()
    """This rank's share of the rest of a stream: each part's steps, and the way to read it."""
    stored_steps: int = 0
    """Those of all the ranks."""

    def parts(self, alphabet: Alphabet, strings: Strings) -> Iterator[Part]:
        """Between them, the ranks get every step once. Sensors are joined, if they are in `alphabet`."""
        for own in self.ranks.own(strings.batches(PART_STEPS)):
            yield alphabet, own
        for _, read in self.stored:
            yield joined(*read()) if len(alphabet.factor_sizes) == 1 else read()


WHOLE = Shard()


def divided(data: Data, generator: torch.Generator) -> tuple[Split, Shard]:
    """The strings to hold, some of them held out; and those to read again on each pass."""
    if not isinstance(data, TrajectoryStream):
        return split_of(data, generator), WHOLE
    encoding = Encoding.fit(data.sample, data._extremes)
    alphabet, strings = encoding.apply(data.sample)
    stored = [(steps, partial(_encoded, encoding, read)) for steps, read in data._rest]
    split = Split(_with_every_action(alphabet), *strings.shuffled(generator).hold_out())
    return split, Shard(data._ranks, stored, data.num_steps - data.sample.num_steps)


def _encoded(encoding: Encoding, read: Callable[[], Trajectories]) -> Part:
    return encoding.apply(read())


def _with_every_action(alphabet: Alphabet) -> Alphabet:
    """A sample may lack a rare action, and a model needs some event for each."""
    events, every = alphabet.events, torch.arange(alphabet.num_actions)
    absent = every[~torch.isin(every, events.action)]
    more = absent, *(field.new_zeros(len(absent), *field.shape[1:]) for field in events[1:])
    return alphabet._replace(events=Events(*map(torch.cat, zip(events, more, strict=True))))
