"""Logged or simulated steps, with a model's beliefs along them."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csc_array

from torchwfa.data.series import lagged
from torchwfa.kernels import beliefs
from torchwfa.kernels.posterior import padded
from torchwfa.models.counts import LEAST_PROBABILITY
from torchwfa.models.model import Model
from torchwfa.threads import lazy


@dataclass(frozen=True, eq=False)
class Steps:
    """Episodes end to end. There are two beliefs: one from the readings alone, as a policy has it; and one
    that is informed of the rewards too, as the behaviour policy may have been.
    """

    model: Model
    lengths: NDArray
    """[episodes]"""
    first: NDArray
    """[episodes, sensors]"""
    midway: NDArray
    """[episodes]: whether each is only the later part of one."""
    action: NDArray
    level: NDArray
    """[steps]: the reward's."""
    after: NDArray
    """[steps, sensors]: the readings, with −1 for a missing one."""

    @lazy
    def before(self) -> NDArray:
        """[steps, sensors]"""
        return lagged(self.after, self.lengths, self.first)

    @lazy
    def opening(self) -> NDArray:
        """[episodes, 2, k]"""
        belief = np.where(self.midway[:, None], self.model.typical, self.model.reset(self.first))
        return np.stack([belief, belief], axis=1).astype(np.float32)

    @lazy
    def next_belief(self) -> NDArray:
        """[steps, 2, k], if the process goes on."""
        readings = by_factor(self.model, self.after)
        return filtered(self.model, self.opening, self.lengths, self.action, self.level, readings)

    @lazy
    def belief(self) -> NDArray:
        """[steps, 2, k], before each action."""
        return lagged(self.next_belief, self.lengths, self.opening)

    @property
    def informed(self) -> NDArray:
        """[steps, k]"""
        return self.belief[:, 1]

    @lazy
    def visits(self) -> NDArray:
        """[k, actions]"""
        return np.asarray(self.by_action(np.ones(len(self.action))) @ self.informed).T

    def by_action(self, mass: NDArray) -> csc_array:
        """[steps] → [actions, steps], with 0 for the actions not taken."""
        return csc_array(
            (mass, self.action, np.arange(len(mass) + 1)), (len(self.model.transitions), len(mass))
        )

    def expected(self, table: NDArray, *, informed: bool) -> NDArray:
        """[actions, k] → [steps], by one of the beliefs."""
        own, out = np.ascontiguousarray(table, float), np.empty(len(self.action))
        beliefs.expect(self.belief, int(informed), own, np.ascontiguousarray(self.action, int), out)
        return out


def by_factor(model: Model, readings: NDArray) -> NDArray:
    """[n, sensors] → [n, factors]. A lone factor has the sensors' readings as digits."""
    if model.num_factors == readings.shape[1]:
        return readings
    joint = np.ravel_multi_index(tuple(readings.T), model.names.sizes, mode="clip")
    return np.where(readings.min(axis=1) < 0, -1, joint)[:, None]


def filtered(
    model: Model, opening: NDArray, lengths: NDArray, action: NDArray, level: NDArray, readings: NDArray
) -> NDArray:
    """From beliefs [episodes, 2, k], those [steps, 2, k] after each step's readings [steps, factors]."""
    by_level = (model.by_level() * model.termination[model.context[:-1], None, None, :, 0]).numpy()
    moves = np.concatenate([by_level.transpose(0, 2, 1, 3), model.transitions[:, None]], axis=1)
    (_, kinds, k, _), emission = moves.shape, model.emission.probabilities.mT.numpy()
    factors, contexts, size, _ = emission.shape
    shown = padded(np.pad(emission, ((0, 0), (0, 0), (1, 0), (0, 0)), constant_values=1), LEAST_PROBABILITY)
    rows = (np.arange(factors) * contexts + model.context.numpy()[action, None]) * (size + 1) + 1 + readings
    move = kinds * action.astype(int)[:, None] + np.column_stack([np.full(len(level), kinds - 1), level])
    tables = padded(moves, LEAST_PROBABILITY**2, k), move, shown, np.ascontiguousarray(rows, int)
    out = np.empty(len(action) * 2 * k + shown.shape[1], np.float32)
    beliefs.follow(opening.ravel(), lengths, *tables, *np.empty((2, shown.shape[1]), np.float32), out)
    return out[: len(action) * 2 * k].reshape(-1, 2, k)
