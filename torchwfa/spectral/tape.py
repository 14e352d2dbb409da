"""Strings laid end to end, so that every position has a past and a future to read."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from torchwfa.data.encoding import distinct_rows
from torchwfa.data.strings import Alphabet, Strings
from torchwfa.kernels.jit import kernel

WINDOW = 3
"""Pasts and futures are up to this many symbols long."""

GAP = -1


class Tape(NamedTuple):
    """Each string as a mark, its events and a gap. Position p has slot p behind it, and slot p + 1 ahead."""

    symbols: NDArray
    """[slots]: an event; a mark, numbered after the events, for how a string begins; or GAP."""
    weights: NDArray
    """[slots]: the ratio that makes each event's action uniform."""
    residuals: NDArray
    """[slots]: each event's reward, less that of its level."""
    sides: NDArray
    """[slots]: 1 or −1, by turns for each string; 0 where a future and its shift might be cut short."""
    marks: NDArray
    """[marks, factors]: the `Openings.columns` of each mark."""
    future: int
    """The longest future."""

    @classmethod
    def of(cls, alphabet: Alphabet, strings: Strings, future: int) -> Tape:
        first, lengths = strings.first.columns(alphabet.num_readings).numpy(), strings.lengths.numpy()
        mark, examples = distinct_rows(first.T)
        slots = int(lengths.sum()) + 2 * len(lengths)
        symbols, weights = np.full(slots, GAP, np.int32), np.ones(slots, np.float32)
        sides, usable = np.zeros(slots, np.int8), np.minimum(_known(alphabet, strings) - future, lengths)
        own = (field.contiguous().numpy() for field in (strings.symbols, strings.ratios, strings.residuals))
        slotted = symbols, weights, np.zeros(slots, np.float32), sides
        _lay_out(*own, lengths, mark + alphabet.num_events, usable, *slotted)
        return cls(*slotted, first[examples], future)


def longest_future(alphabet: Alphabet, strings: Strings) -> int:
    """As long as the strings leave room for."""
    return int(np.clip(np.median(_known(alphabet, strings)) // 2, 0, WINDOW))


def _known(alphabet: Alphabet, strings: Strings) -> NDArray:
    """[strings]: how many steps of each are known. After an end, so is everything: nothing more happens."""
    lengths, last = strings.lengths.numpy(), alphabet.events.take(strings.last())
    # Many logs lack the last reading; that is a shorter string, not a reading missed at random.
    unread = last.missing.all(dim=1).numpy() & (lengths > 1)
    return np.where(last.ends, lengths + WINDOW + 1, lengths - unread)


@kernel()
def _lay_out(
    strings: NDArray,  # [strings, time]
    ratios: NDArray,  # [strings, time]
    rounded_off: NDArray,  # [strings, time]
    lengths: NDArray,  # [strings]
    marks: NDArray,  # [strings]
    usable: NDArray,  # [strings]: how many positions of each
    symbols: NDArray,  # out: [slots]
    weights: NDArray,  # out: [slots]
    residuals: NDArray,  # out: [slots]
    sides: NDArray,  # out: [slots]
) -> None:
    at = 0
    for b in range(len(lengths)):
        symbols[at] = marks[b]
        for t in range(lengths[b]):
            symbols[at + t + 1], weights[at + t + 1] = strings[b, t], ratios[b, t]
            residuals[at + t + 1] = rounded_off[b, t]
        for t in range(usable[b]):
            sides[at + t] = 1 - 2 * (b % 2)
        at += lengths[b] + 2
