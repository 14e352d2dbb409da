"""The two bounds on the optimal value, and the stores behind them."""

import dataclasses
import itertools
import math
from collections.abc import Generator

import numpy as np
from numpy.typing import NDArray

from torchwfa.models.operators import Operators
from torchwfa.planning import backups, sawtooth
from torchwfa.planning.backups import BLOCK
from torchwfa.planning.greedy import uniform_q
from torchwfa.planning.informed import informed_values

MAX_DEPTH = 500
_MOST_VECTORS, _MOST_VECTOR_CELLS = 20_000, 2**23
_MOST_POINTS, _MOST_POINT_ENTRIES = 50_000, 2**22


class LowerBound:
    """Alpha vectors. The first are the values of taking one action and then acting at random.

    penalties: [k, actions], which have been taken from the rewards.
    """

    def __init__(self, operators: Operators, gamma: float, penalties: NDArray | None = None) -> None:
        self.problem, self.scratch = _problem(operators, gamma, penalties), _scratch(operators)
        values, actions = uniform_q(operators, gamma), np.arange(operators.num_actions)
        penalised = values[:0]
        if penalties is not None:
            penalised = uniform_q(dataclasses.replace(operators, rewards=penalties), gamma)
        self._greedy = values, actions, penalised
        count, k = values.shape
        blocks = -(-(count + 2 * MAX_DEPTH + min(_MOST_VECTORS, _MOST_VECTOR_CELLS // k)) // BLOCK)
        self.vectors = backups.Vectors(
            np.zeros((blocks * BLOCK, k)), np.zeros((blocks * BLOCK if len(penalised) else 0, k)),
            np.zeros((blocks, k, BLOCK), np.float32), values.mean(axis=0),
            np.zeros(blocks * BLOCK, np.int64), np.zeros(blocks * BLOCK, bool), np.array([count]),
        )  # fmt: skip
        self.vectors.values[:count], self.vectors.actions[:count] = values, actions
        self.vectors.penalised[:count] = penalised
        self.keep(np.ones(count, dtype=bool))

    def __len__(self) -> int:
        return int(self.vectors.size[0])

    @property
    def work(self) -> float:
        return float(self.scratch.work[0])

    def at(self, state: NDArray) -> float:
        return float((self.vectors.values[: len(self)] @ state).max())

    def trial(self, start: NDArray, draws: NDArray, tolerance: float) -> Generator[None, None, float]:
        """Walk, and back up the states met, pausing now and then. Returns their discounted gain."""
        self.make_room()
        parts = self.problem, self.vectors, self.scratch
        depth, gain = backups.walk(*parts, start, draws), 0.0
        while depth:
            depth, gain = backups.retrace(*parts, depth, gain, tolerance)
            yield
        return gain

    def make_room(self) -> None:
        """If the store is nearly full, drop its older half, the unused vectors first."""
        if len(self) + MAX_DEPTH > len(self.vectors.values):
            order = np.argsort(self.vectors.used[: len(self)], kind="stable")
            self.keep(np.argsort(order) >= len(self) // 2)

    def keep(self, wanted: NDArray) -> None:
        vectors, kept = self.vectors, np.flatnonzero(wanted[: len(self)])
        for field in filter(len, (vectors.values, vectors.penalised, vectors.actions, vectors.used)):
            field[: len(kept)] = field[kept]
        vectors.size[0], blocks = len(kept), -(-len(kept) // BLOCK)
        vectors.origin[:] = vectors.values[: len(kept)].mean(axis=0)
        relative = vectors.values[: blocks * BLOCK] - vectors.origin
        vectors.blocks[:blocks] = relative.reshape(blocks, BLOCK, -1).swapaxes(1, 2).clip(-1e30, 1e30)

    def alpha_vectors(self) -> tuple[NDArray, NDArray, NDArray | None]:
        """Values, actions and penalties.

        Newest first, so that the best-informed vector wins a tie; the first serve where no trial went.
        """
        found = self.vectors.values, self.vectors.actions, self.vectors.penalised
        values, actions, penalised = (
            np.concatenate([own[: len(self)][::-1], first])
            for own, first in zip(found, self._greedy, strict=True)
        )
        return values, actions, penalised if len(penalised) else None


class UpperBound:
    """What no policy can beat. It needs weights that are probabilities."""

    def __init__(self, operators: Operators, lower: LowerBound) -> None:
        self._lower, self._informed = lower, informed_values(operators, lower.problem.gamma)
        self._sweep_work = operators.B.nnz * (2 + operators.num_actions) + 5e4
        self._corners, q = itertools.cycle(range(operators.num_states)), next(self._informed)
        self._teeth = sawtooth.Teeth(
            np.ascontiguousarray(q), q.max(axis=0), np.zeros(_MOST_POINTS + 1, np.uint32),
            np.zeros(_MOST_POINT_ENTRIES, np.uint32), np.zeros(_MOST_POINT_ENTRIES), np.zeros(_MOST_POINTS),
            np.array([0]), np.zeros(len(lower.scratch.mass) - 1),
        )  # fmt: skip

    def at(self, state: NDArray) -> float:
        return sawtooth.bound(self._teeth, state, self._lower.scratch.work)

    def tighten(self, start: NDArray, tolerance: float) -> None:
        """One step of the informed bound, until that has settled; and from then on, one trial."""
        lower, teeth = self._lower, self._teeth
        if (q := next(self._informed, None)) is not None:
            teeth.informed[:], teeth.corners[:] = q, q.max(axis=0)
            lower.scratch.work[0] += self._sweep_work
            return
        lower.make_room()
        gap = (self.at(start) - lower.at(start)) / 2
        sawtooth.trial(lower.problem, lower.vectors, teeth, lower.scratch, start, gap, tolerance)
        sawtooth.tighten_corner(lower.problem, teeth, lower.scratch, next(self._corners))


def _problem(operators: Operators, gamma: float, penalties: NDArray | None) -> backups.Problem:
    k, entries = operators.num_states, operators.B.tocoo()
    symbol, state = np.divmod(entries.row, k)
    action, observation = np.divmod(symbol, operators.num_observations)
    order = np.argsort(pair := action * k + state, kind="stable")
    rows = np.searchsorted(pair[order], np.arange(operators.rewards.size + 1))
    ceiling = max(float(operators.reward_range[1]), 0) / (1 - gamma) if operators.signed else math.inf
    return backups.Problem(
        rows.astype(np.uint32), observation[order].astype(np.uint32), entries.col[order].astype(np.uint32),
        entries.data[order].astype(np.float64), np.ascontiguousarray(operators.rewards.T),
        np.ascontiguousarray((0 * operators.rewards if penalties is None else penalties).T), operators.unit,
        gamma, operators.negligible, ceiling,
    )  # fmt: skip


def _scratch(operators: Operators) -> backups.Scratch:
    rows, k = operators.num_actions * operators.num_observations + 1, operators.num_states
    return backups.Scratch(
        states=np.zeros((rows, k)), reached=np.zeros(rows, bool), mass=np.zeros(rows),
        live=np.zeros((rows, k), np.uint32), weights=np.zeros((rows, k), np.float32),
        sizes=np.zeros(rows, np.int64), choice=np.zeros(rows, np.int64), score=np.zeros(rows, np.float32),
        lanes=np.zeros(BLOCK, np.float32), path=np.zeros((MAX_DEPTH, k)), work=np.zeros(1),
    )  # fmt: skip
