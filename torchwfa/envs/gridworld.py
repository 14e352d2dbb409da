"""Mazes in which only the number of adjoining walls is seen."""

import textwrap

import numpy as np
from numpy.typing import NDArray

from torchwfa.checks import check_count
from torchwfa.envs.grid import DIRECTIONS, Grid
from torchwfa.envs.pomdp import POMDP

MAX_FREE_CELLS = 2500
_MAX_CHARACTERS = 100_000
_SLIP = 0.2

MAZES = {
    "ring": """
        S...
        .##.
        ....
        ##G#
    """,
    "comb": """
        .......
        .#.#.#.
        S#.#G#.
    """,
    "rooms": """
        S.#..
        .....
        ..#.#
        ###.G
    """,
}


def gridworld(maze: str = "rooms") -> POMDP:
    """The exact model of a maze: "rooms", "comb", "ring", or the text of a map.

    In a map, # is a wall, . is floor, G is a goal and S a start; with no S, any floor is one. A move slips,
    one time in five, in one of the other directions. Entering a goal pays 1, and the next step starts afresh.
    """
    if not isinstance(maze, str):
        raise ValueError(f"maze must be a name or the text of a map; got {type(maze).__name__}")
    if maze.isalpha() and maze not in MAZES and set(maze.upper()) - set("SG"):
        raise ValueError(f"there is no maze named {maze[:40]!r}; name one of {', '.join(MAZES)}")
    rows, first_line = _rows(MAZES.get(maze, maze))
    grid = Grid(rows)
    k = check_count("the number of free cells", len(grid.places), least=0, most=MAX_FREE_CELLS)
    lines = f"lines {first_line} to {first_line + len(rows) - 1}"
    goals, starts = grid.cells("G"), grid.cells("S" if len(grid.cells("S")) else ".")
    if not len(goals):
        raise ValueError(f"the map has no goal on {lines}; mark one with G")
    if not np.isin(goals, _reachable(grid, starts)).any():
        raise ValueError(f"no start can reach the goal on line {first_line + grid.places[goals[0], 0]}")

    start = np.bincount(starts, minlength=k) / len(starts)
    heading = np.where(np.eye(4, dtype=bool), 1 - _SLIP, _SLIP / 3)
    T = heading @ np.eye(k)[grid.moves]
    T[goals] = start
    O = np.eye(5)[grid.walls.sum(axis=1)][:, None].repeat(4, axis=1)
    return POMDP(
        start, T, O, lambda state, action, next_state, seen: np.isin(next_state, goals), discount=0.95,
        states=[f"{row},{column}" for row, column in grid.places], actions=DIRECTIONS,
    )  # fmt: skip


def _rows(text: str) -> tuple[list[str], int]:
    """A map's rows, and the line of the first."""
    check_count("the length of the map", len(text), least=0, most=_MAX_CHARACTERS)
    lines = textwrap.dedent("\n".join(line.rstrip() for line in text.upper().splitlines())).split("\n")
    filled = [number for number, line in enumerate(lines) if line]
    if not filled:
        raise ValueError("the map is empty")
    rows = lines[filled[0] : filled[-1] + 1]
    for line, row in enumerate(rows, start=filled[0] + 1):
        if unknown := [letter for letter in row if letter not in "#.SG"]:
            raise ValueError(
                f"the map has {unknown[0]!r} on line {line}; write # for a wall, . for floor, S for a start "
                "and G for a goal"
            )
        if len(row) != len(rows[0]):
            raise ValueError(
                f"the map is ragged: line {line} has {len(row)} cells, but the first has {len(rows[0])}"
            )
    return rows, filled[0] + 1


def _reachable(grid: Grid, cells: NDArray) -> NDArray:
    while len(further := np.union1d(cells, grid.moves[cells])) > len(cells):
        cells = further
    return cells
