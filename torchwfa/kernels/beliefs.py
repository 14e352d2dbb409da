"""Loops over the pair of beliefs [steps, 2, k] that an estimate keeps for every step of a log.

Tables are float32, and where a shape says `width`, their rows are zero-padded to a multiple of `LANES`.
"""

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros
from numpy.typing import NDArray

from torchwfa.kernels.jit import kernel
from torchwfa.kernels.posterior import FLOOR, LANES, normalise
from torchwfa.kernels.simd import above, at_least, largest, load, store

CENTRES = 64
"""The most that `nearest` chooses among."""

_ONE = np.float32(1)


@kernel()
def follow(
    opening: NDArray,  # [episodes · 2 · k]
    lengths: NDArray,  # [episodes]
    moves: NDArray,  # [moves, k, width]
    move: NDArray,  # [steps, 2]: each belief's
    shown: NDArray,  # [rows, width]: the likelihood of one factor's reading
    rows: NDArray,  # [steps, factors]
    gain: NDArray,  # scratch: [width], with the next
    moved: NDArray,
    beliefs: NDArray,  # out: [steps · 2 · k + width]
) -> None:
    """The beliefs after each step."""
    (_, k, width), factors, first = moves.shape, rows.shape[1], 0
    for episode in range(len(lengths)):
        for t in range(first, first + lengths[episode]):
            for factor in range(factors):
                for j in range(0, width, LANES):
                    own = load(shown, rows.flat[t * factors + factor] * width + j, LANES)
                    store(gain, j, own * load(gain, j, LANES) if factor else own)
                if factor:
                    normalise(gain, FLOOR, _ONE)
            for row in range(2 * t, 2 * t + 2):
                before, at = (beliefs, row - 2) if t > first else (opening, 2 * episode + row % 2)
                for j in range(0, width, LANES):
                    column = move.flat[row] * k * width + j
                    mixed = load(moves, column, LANES) * before.flat[at * k]
                    for i in range(1, k):
                        mixed = mixed + load(moves, column + i * width, LANES) * before.flat[at * k + i]
                    store(moved, j, at_least(mixed, FLOOR * FLOOR) * load(gain, j, LANES))
                normalise(moved, FLOOR, _ONE)
                for j in range(0, width, LANES):  # the padding lands on rows that are yet to be written
                    store(beliefs, row * k + j, load(moved, j, LANES))
        first += lengths[episode]


@kernel(fastmath=True)
def expect(beliefs: NDArray, which: int, table: NDArray, action: NDArray, out: NDArray) -> None:
    """out[t] = beliefs[t, which] · table[action[t]], in float64."""
    k = table.shape[1]
    for t in range(len(out)):
        mean, own, row = 0.0, (2 * t + which) * k, action.flat[t] * k
        for i in range(k):
            mean += beliefs.flat[own + i] * table.flat[row + i]
        out[t] = mean


@kernel()
def nearest(points: NDArray, centres: NDArray, out: NDArray) -> None:
    """The first centre [d, CENTRES] with the largest product with each of the points [n, d]."""
    d = len(centres)
    for n in range(len(out)):
        scores = load(centres, 0, CENTRES) * points.flat[n * d]
        for i in range(1, d):
            scores = scores + load(centres, i * CENTRES, CENTRES) * points.flat[n * d + i]
        out[n] = trailing_zeros(~above(scores * np.float32(-1), -largest(scores))) % CENTRES
