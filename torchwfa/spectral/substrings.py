"""A start for a distribution over strings: prefixes, as the futures that they predict."""

import numpy as np
from numpy.typing import NDArray

from torchwfa.kernels.clusters import directions
from torchwfa.spectral.hankel import factored
from torchwfa.spectral.tape import GAP, WINDOW, Tape
from torchwfa.spectral.windows import LARGEST_GUESS


def embedded_prefixes(
    tokens: NDArray, opens: NDArray, midway: NDArray, rng: np.random.Generator
) -> tuple[NDArray, int]:
    """The prefix before each token as a unit vector [tokens, n], from the Hankel matrix of short substrings;
    and how many of its singular values stand above the noise.

    opens: [tokens], whether each is the first of a string. midway: [strings], 1 if cut from a longer one.
    """
    string = opens.cumsum() - 1
    before = np.arange(len(tokens)) + 2 * string  # the position that has each token ahead of it
    symbols = np.full(len(tokens) + 2 * len(midway), GAP, np.int32)
    sides, ones = np.zeros(len(symbols), np.int8), np.ones(len(symbols), np.float32)
    symbols[before[opens]] = tokens.max() + 1 + midway
    symbols[before + 1], sides[before] = tokens, 1 - 2 * (string % 2)
    tape = Tape(symbols, ones, 0 * ones, sides, np.arange(2)[:, None], WINDOW)
    svd, rank, _, pasts, _ = factored(tape, LARGEST_GUESS, rng)
    U, D, _ = svd.truncated(rank + 2)
    return directions(pasts.times(U * D, before)), rank
