"""Tracking a process's hidden state."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from torchwfa.automata.wfa import WFA
from torchwfa.checks import check_cells
from torchwfa.data.names import Names

if TYPE_CHECKING:
    from torchwfa.models.operators import Operators

NEGLIGIBLE = 1e-200


class Filter(ABC):
    """An automaton with the policy divided out, in float64. A state b is scaled so that b · unit = 1.

    Readings are [batch, factors] integers, with −1 for a missing one.
    """

    names: Names
    rewards: NDArray
    """[k, actions]"""
    unit: NDArray
    """[k]"""
    typical: NDArray
    """[k]: a state that rules nothing out."""

    @property
    def num_states(self) -> int:
        return len(self.rewards)

    @property
    def num_factors(self) -> int:
        """One for each sensor; or 1, where their readings are the digits of one observation."""
        return 1

    @property
    def negligible(self) -> float:
        """Below this probability, an observation is taken to be impossible."""
        return NEGLIGIBLE

    @abstractmethod
    def opened(self, readings: NDArray) -> NDArray:
        """The start, times the probability of these first readings: [batch, k]."""

    @abstractmethod
    def advanced(self, state: NDArray, action: NDArray, readings: NDArray) -> NDArray:
        """state · B_ao: [batch, k]."""

    @abstractmethod
    def predicted(self, action: int, factor: int) -> NDArray:
        """[k, readings]: the probability of each of one factor's next readings."""

    @abstractmethod
    def operators(self, rng: np.random.Generator, forbidden: Sequence[NDArray] | None = None) -> Operators:
        """The process as the planner takes it, with few enough observations to list.

        forbidden: for each sensor shown, [readings + 1, actions] flags.
        """

    @abstractmethod
    def to_wfa(self) -> WFA:
        """The automaton of g under the uniform policy."""

    def predicted_readings(self, action: int, sensor: int) -> NDArray:
        """[k, readings]: the probability of each of one sensor's next readings."""
        if self.num_factors > 1:
            return self.predicted(action, sensor)
        joint = self.predicted(action, 0).reshape(-1, *self.names.sizes)
        return np.moveaxis(joint, 1 + sensor, 1).reshape(len(joint), self.names.sizes[sensor], -1).sum(axis=2)

    def by_sensor(self, readings: NDArray) -> NDArray:
        """[n, factors] → [n, sensors]. A lone factor has the sensors' readings as digits."""
        if readings.shape[1] == len(self.names.sizes):
            return readings
        digits = np.column_stack(np.unravel_index(readings[:, 0].clip(0), self.names.sizes))
        return np.where(readings < 0, -1, digits)

    def forbidden_after(self, forbidden: Sequence[NDArray], readings: NDArray) -> NDArray:
        """[n, actions] flags, from each sensor's table and the readings [n, factors]."""
        pairs = zip(forbidden, self.by_sensor(readings).T, strict=False)
        return np.asarray(np.any([table[column] for table, column in pairs], axis=0))

    def reset(self, readings: NDArray) -> NDArray:
        """The states [batch, k] after each sensor's first reading."""
        state = self._read(readings, lambda _, own: self.opened(own))
        state[~(state @ self.unit > self.negligible)] = self.opened(np.full((1, self.num_factors), -1))
        return state / (state @ self.unit)[:, None]

    def update(self, state: NDArray, action: NDArray, readings: NDArray) -> NDArray:
        """The states [batch, k] after actions [batch] and each sensor's reading."""
        result, impossible = self._conditioned(state, action, readings)
        if len(pending := np.flatnonzero(impossible)):
            # Trust the readings over the past; or if they are impossible anywhere, ignore them.
            typical = np.broadcast_to(self.typical, state.shape)
            for before, seen in (typical, readings), (state, np.full_like(readings, -1)):
                result[pending], impossible = self._conditioned(
                    before[pending], action[pending], seen[pending]
                )
                if not len(pending := pending[impossible]):
                    break
            result[pending] = self.typical
        return result

    def _conditioned(self, state: NDArray, action: NDArray, readings: NDArray) -> tuple[NDArray, NDArray]:
        """The next states [batch, k]; and whether each step is impossible [batch], which leaves nonsense."""
        moved = self._read(readings, lambda rows, own: self.advanced(state[rows], action[rows], own))
        mass = moved @ self.unit
        possible = (mass > self.negligible) & (mass < np.inf)
        return moved / np.where(possible, mass, 1)[:, None], ~possible

    def _read(self, readings: NDArray, step: Callable[[NDArray | slice, NDArray], NDArray]) -> NDArray:
        """step(rows, the model's readings), summed over the observations that each row's sensors allow."""
        if self.num_factors == readings.shape[1]:
            return step(slice(None), readings)
        rows = np.arange(len(readings))
        blind, whole = readings.max(axis=1) < 0, np.zeros(len(rows), dtype=np.int64)
        for column, size in zip(readings.T, self.names.sizes, strict=True):
            copies = np.where((column < 0) & ~blind, size, 1)[rows]
            check_cells("the states that these missing readings allow", copies.sum(), self.num_states)
            guess = np.arange(copies.sum()) - np.repeat(copies.cumsum() - copies, copies)
            rows = np.repeat(rows, copies)
            whole = np.repeat(whole, copies) * size + np.maximum(column[rows], guess)
        moved = step(rows, np.where(blind[rows], -1, whole)[:, None])
        return np.add.reduceat(moved, np.searchsorted(rows, np.arange(len(readings))))
