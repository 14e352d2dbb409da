"""A start for a distribution over strings: cluster prefixes by the futures they predict."""

import numpy as np
from numpy.typing import NDArray

from torchwfa.data.pieces import Pieces
from torchwfa.kernels.clusters import directions, k_means
from torchwfa.spectral.hankel import factored
from torchwfa.spectral.tape import GAP, WINDOW, Tape
from torchwfa.spectral.windows import LARGEST_GUESS

# Enough for a start; fitting then reads the rest.
_COUNTED_POSITIONS, _CLUSTERED_POSITIONS = 500_000, 10_000


class Substrings:
    """The whitened Hankel matrix of short substrings, with marks for the start and the end, factored.

    Attributes:
        rank: how many singular values stand above the sampling noise.
        pieces: the first of those given, which are all that it reads.
    """

    def __init__(self, pieces: Pieces, rng: np.random.Generator) -> None:
        self.pieces, self._rng = pieces.head(_COUNTED_POSITIONS), rng
        tokens, lengths, midway, num_symbols = self.pieces
        piece = np.arange(len(lengths)).repeat(lengths)
        before = np.arange(len(tokens)) + 2 * piece  # the position that has each token ahead of it
        symbols = np.full(len(tokens) + 2 * len(lengths), GAP, np.int32)
        sides, ones = np.zeros(len(symbols), np.int8), np.ones(len(symbols), np.float32)
        symbols[before[self.pieces.begins]] = num_symbols + 1 + midway
        symbols[before + 1], sides[before] = tokens, 1 - 2 * (piece % 2)
        tape = Tape(symbols, ones, 0 * ones, sides, np.arange(2)[:, None], WINDOW)
        svd, self.rank, _, pasts, _ = factored(tape, LARGEST_GUESS, rng)
        U, D, _ = svd.truncated(self.rank + 2)
        self._points = directions(pasts.times(U * D, before))

    def states(self, k: int) -> NDArray:
        """[steps]: the cluster of the prefix before each token. One of the k may be empty."""
        centres = k_means(self._rng.choice(self._points, _CLUSTERED_POSITIONS), k, self._rng)
        return (self._points @ centres.T).argmax(axis=1)
