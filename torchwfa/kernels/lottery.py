"""Draws from many categorical distributions at once."""

import numpy as np
from numpy.typing import NDArray


class Lottery:
    """Draws from the rows of a table [..., n] of weights, by one binary search for each."""

    def __init__(self, table: NDArray) -> None:
        self._shape, self._width = table.shape[:-1], table.shape[-1]
        rows = table.reshape(-1, self._width).cumsum(axis=1, dtype=np.float64)
        self._steps = (rows / rows[:, -1:].clip(min=1e-300) + np.arange(len(rows))[:, None]).ravel()

    def draw(self, rng: np.random.Generator, *index: NDArray) -> NDArray:
        """One index array for each leading axis of the table. The result has their broadcast shape."""
        row = np.ravel_multi_index(index, self._shape)
        found = self._steps.searchsorted(row + rng.random(np.shape(row)), side="right")
        return np.minimum(found - row * self._width, self._width - 1)
