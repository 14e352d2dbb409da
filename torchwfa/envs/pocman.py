"""Partially observable Pac-Man, after Silver and Veness (2010), on a maze of our own."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from torchwfa.data.names import Names
from torchwfa.envs.environment import Environment, Episodes, Step
from torchwfa.envs.grid import DIRECTIONS, Grid

# P is the player's start, H a ghost's home and o a power pill.
_MAZE = """
.................
.###.#.###.#.###.
o..#.#.....#.#..o
##.#.###.###.#.##
.................
.#.###.###.###.#.
.#...#.....#...#.
.###.###.###.###.
.....#HH.HH#.....
.###.#######.###.
...#.........#...
##.#.###.###.#.##
........P........
.###.#.###.#.###.
.#...#.....#...#.
.#.#####.#####.#.
o..#.........#..o
.###.###.###.###.
.................
"""
_CHASE_CHANCE, _CHASE_RANGE, _HEARING_RANGE = 0.75, 5, 2
_PILL_STEPS = 15
_FOOD_CHANCE, _SPARSE_FOODS = 0.5, 7


class _Rewards(NamedTuple):
    step: float = -1
    wall: float = -25
    death: float = -100
    food: float = 10
    ghost: float = 25
    cleared: float = 1000


def pocman(sparse: bool = False) -> Environment:
    """Eat the food in a 17 × 19 maze and avoid four ghosts, on ten bits of sight, smell and hearing.

    Args:
        sparse: no smell, seven foods worth 100 each, and milder penalties.
    """
    if not isinstance(sparse, bool):
        raise ValueError(f"sparse must be true or false; got {sparse!r}")
    return _PocMan(sparse)


class _PocMan(Environment):
    discount = 0.95

    def __init__(self, sparse: bool) -> None:
        self.sparse, self.grid = sparse, Grid(_MAZE.split())
        self.rewards = _Rewards(wall=-10, death=-50, food=100) if sparse else _Rewards()
        sensors = [f"{thing}_{way}" for thing in ("wall", "ghost") for way in DIRECTIONS]
        sensors += ["heard"] if sparse else ["smelled", "heard"]
        self._names = Names.checked(DIRECTIONS, [("0", "1")] * len(sensors), sensors)

        apart, cells = np.abs(self.grid.places[:, None] - self.grid.places), np.arange(len(self.grid.places))
        self.distance = apart.sum(axis=2)
        """[cells, cells], as if there were no walls."""
        self.around = apart.max(axis=2) <= 1
        """[cells, cells]: within smell."""
        self.sight = np.zeros((len(cells), len(cells), 4), dtype=bool)
        """[from, to, direction]"""
        for way in range(4):
            seen = cells
            for _ in range(self.distance.max()):
                seen = self.grid.moves[seen, way]
                self.sight[cells, seen, way] = seen != cells

    def _begin(self, batch_size: int, rng: np.random.Generator, averaged: bool) -> Episodes:
        return _Games(self, batch_size, rng)


class _Games(Episodes):
    def __init__(self, world: _PocMan, size: int, rng: np.random.Generator) -> None:
        self.world, self.rng, self.game, grid = world, rng, np.arange(size), world.grid
        self.player, self.power = np.repeat(grid.cells("P"), size), np.zeros(size, dtype=np.int64)
        self.homes = grid.cells("H")
        self.ghosts, self.headings = np.tile(self.homes, (size, 1)), np.zeros((size, 4), dtype=np.int64)
        self.food, self.pills = np.zeros((2, size, len(grid.places)), dtype=bool)
        draws = rng.random((size, len(grid.cells("."))), dtype=np.float32)
        ranks = draws.argsort(axis=1) if world.sparse else None
        self.food[:, grid.cells(".")] = draws < _FOOD_CHANCE if ranks is None else ranks < _SPARSE_FOODS
        self.pills[:, grid.cells("o")] = True
        self.first = self._observe()

    def step(self, action: NDArray) -> Step:
        grid, pays = self.world.grid, self.world.rewards
        reward = pays.step + pays.wall * grid.walls[self.player, action].astype(float)
        self.player, self.power = grid.moves[self.player, action], np.maximum(self.power - 1, 0)
        here = self.game, self.player
        reward += pays.food * self.food[here]
        self.power[self.pills[here]] = _PILL_STEPS
        self.food[here] = self.pills[here] = False

        met = self.ghosts == self.player[:, None]
        self._move_ghosts()
        met |= self.ghosts == self.player[:, None]
        eaten, dead = met & (self.power > 0)[:, None], met.any(axis=1) & (self.power == 0)
        self.ghosts = np.where(eaten, self.homes, self.ghosts)
        cleared = ~self.food.any(axis=1) & ~dead
        reward += pays.ghost * eaten.sum(axis=1) + pays.death * dead + pays.cleared * cleared
        return Step(self._observe(), reward, dead | cleared)

    def _move_ghosts(self) -> None:
        """A near ghost mostly chases, or flees a powered player. Any other wanders, and seldom turns back."""
        grid, distance, player = self.world.grid, self.world.distance, self.player[:, None]
        near = distance[self.ghosts, player] <= _CHASE_RANGE
        intent = near & (self.rng.random(near.shape) < _CHASE_CHANCE)
        gap = (
            distance[grid.moves[self.ghosts], player[..., None]] * np.where(self.power, -1, 1)[:, None, None]
        )
        backwards = np.arange(4) == (self.headings[..., None] + 2) % 4
        cost = np.where(intent[..., None], gap, backwards) + self.rng.random(gap.shape)
        self.headings = np.where(grid.walls[self.ghosts], np.inf, cost).argmin(axis=2)
        self.ghosts = grid.moves[self.ghosts, self.headings]

    def _observe(self) -> NDArray:
        """[games, sensors]"""
        world, player = self.world, self.player[:, None]
        bits = [world.grid.walls[self.player], world.sight[player, self.ghosts].any(axis=1)]
        if not world.sparse:
            bits.append((self.food & world.around[self.player]).any(axis=1))
        bits.append((world.distance[player, self.ghosts] <= _HEARING_RANGE).any(axis=1))
        return np.column_stack(bits).astype(np.int8)
