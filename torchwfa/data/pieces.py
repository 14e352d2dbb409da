"""Strings as the learner reads them: each closed by an end mark, and the long ones cut into pieces."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from torchwfa.data.words import Words

LONGEST = 500


class Pieces(NamedTuple):
    tokens: NDArray
    """[steps]: symbols, and `num_symbols` for the end."""
    lengths: NDArray
    """[pieces], none of them 0."""
    midway: NDArray
    """[pieces]: 1 if it was cut from after the start of a string, else 0."""
    num_symbols: int

    @staticmethod
    def of(words: Words, num_symbols: int) -> Pieces:
        tokens = np.insert(words.symbols, words.lengths.cumsum(), num_symbols)
        parts = words.lengths // LONGEST + 1
        whole, number, count = (words.lengths + 1).repeat(parts), _counting_up(parts), parts.repeat(parts)
        lengths = whole * (number + 1) // count - whole * number // count
        return Pieces(tokens, lengths, np.minimum(number, 1), num_symbols)

    @property
    def begins(self) -> NDArray:
        """[pieces]: where each one's tokens begin."""
        return self.lengths.cumsum() - self.lengths

    def take(self, rows: NDArray | slice) -> Pieces:
        lengths = self.lengths[rows]
        tokens = self.tokens[self.begins[rows].repeat(lengths) + _counting_up(lengths)]
        return Pieces(tokens, lengths, self.midway[rows], self.num_symbols)

    def head(self, steps: int) -> Pieces:
        """The first pieces: about this many tokens, or all that there are."""
        return self.take(slice(np.searchsorted(self.begins, steps)))


def _counting_up(sizes: NDArray) -> NDArray:
    """0, 1, … size − 1 for each size, end to end."""
    return np.arange(sizes.sum()) - (sizes.cumsum() - sizes).repeat(sizes)
