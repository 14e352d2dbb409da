"""Draws from many categorical distributions at once."""

import numpy as np
from numpy.typing import NDArray

from torchwfa.kernels.jit import kernel


class Lottery:
    """Draws from the rows of a table [..., n] of weights, by one binary search for each."""

    def __init__(self, table: NDArray) -> None:
        self._shape, self._width = table.shape[:-1], table.shape[-1]
        rows = table.reshape(-1, self._width).cumsum(axis=1, dtype=np.float64)
        self._steps = (rows / rows[:, -1:].clip(min=1e-300)).ravel()

    def draw(self, rng: np.random.Generator, *index: NDArray) -> NDArray:
        """One index array for each leading axis of the table. The result has their broadcast shape."""
        row = np.asarray(np.ravel_multi_index(index, self._shape), order="C")
        _search(self._steps, self._width, rng.random(row.size), row.reshape(-1))
        return row


@kernel()
def _search(steps: NDArray, width: int, luck: NDArray, rows: NDArray) -> None:
    """Replace each row by how many of its steps, but for the last, the luck has reached."""
    for n in range(len(rows)):
        first = rows[n] * width
        at, left = first, width
        while left > 1:
            half = left >> 1
            at, left = at + half * (steps.flat[at + half - 1] <= luck[n]), left - half
        rows[n] = at - first
