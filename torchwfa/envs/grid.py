"""The free cells of a map, and the moves between them."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

WALL = "#"
DIRECTIONS = ("north", "east", "south", "west")
STRIDES = np.array([[-1, 0], [0, 1], [1, 0], [0, -1]])


class Grid:
    """Rows of equal length. Beyond the edge is wall.

    Attributes:
        places: [cells, 2], the row and column of each free cell.
        moves: [cells, 4], where each direction leads; into a wall, nowhere.
        walls: [cells, 4]
    """

    def __init__(self, rows: Sequence[str]) -> None:
        letters = np.array([list(row) for row in rows])
        self.places, self._letters = np.argwhere(letters != WALL), letters[letters != WALL]
        cell = np.full(np.add(letters.shape, 2), -1)
        cell[1:-1, 1:-1][letters != WALL] = np.arange(len(self.places))
        ahead = cell[tuple((self.places[:, None] + 1 + STRIDES).transpose(2, 0, 1))]
        self.walls = ahead < 0
        self.moves = np.where(self.walls, np.arange(len(ahead))[:, None], ahead)

    def cells(self, letters: str) -> NDArray:
        """Those marked with any of these letters."""
        return np.flatnonzero(np.isin(self._letters, list(letters)))
