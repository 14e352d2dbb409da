"""Logged or simulated steps, with a model's beliefs along them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from torchwfa.data.series import firsts, lagged
from torchwfa.kernels.jit import kernel
from torchwfa.models.counts import LEAST_PROBABILITY
from torchwfa.models.model import Model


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

    @cached_property
    def before(self) -> NDArray:
        """[steps, sensors]"""
        return lagged(self.after, self.lengths, self.first)

    @cached_property
    def opening(self) -> NDArray:
        """[episodes, 2, k]"""
        belief = np.where(self.midway[:, None], self.model.typical, self.model.reset(self.first))
        return np.stack([belief, belief], axis=1).astype(np.float32)

    @cached_property
    def next_belief(self) -> NDArray:
        """[steps, 2, k], if the process goes on."""
        readings = by_factor(self.model, self.after)
        return filtered(self.model, self.opening, self.lengths, self.action, self.level, readings)

    @cached_property
    def belief(self) -> NDArray:
        """[steps, 2, k], before each action."""
        return lagged(self.next_belief, self.lengths, self.opening)

    @property
    def informed(self) -> NDArray:
        """[steps, k]"""
        return self.belief[:, 1]

    @cached_property
    def visits(self) -> NDArray:
        """[k, actions]"""
        actions = range(len(self.model.transitions))
        return np.column_stack([self.informed[self.action == a].sum(axis=0, dtype=float) for a in actions])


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
    logs = model.log_likelihoods(action, readings)
    logs -= logs.max(axis=1, keepdims=True)
    likelihood = np.exp(logs.clip(min=np.log(LEAST_PROBABILITY), dtype=np.float32))
    parts = (
        opening,
        firsts(lengths),
        lengths,
        np.ascontiguousarray(moves),
        action.astype(int),
        level.astype(int),
    )
    beliefs = np.empty((len(action), 2, model.num_states), np.float32)
    _filtered(*parts, likelihood, np.empty(model.num_states), beliefs)
    return beliefs


@kernel(fastmath=True)
def _filtered(
    opening: NDArray,  # [episodes, 2, k]
    begins: NDArray,  # [episodes]
    lengths: NDArray,  # [episodes]
    moves: NDArray,  # [actions, levels + 1, k, k]; the last is the sum of the others
    action: NDArray,  # [steps]
    level: NDArray,  # [steps]
    likelihood: NDArray,  # [steps, k]
    moved: NDArray,  # scratch: [k]
    beliefs: NDArray,  # out: [steps, 2, k]
) -> None:
    k = likelihood.shape[1]
    for episode in range(len(lengths)):
        for t in range(begins[episode], begins[episode] + lengths[episode]):
            for informed in range(2):
                move = moves[action[t], level[t] if informed else -1]
                before = opening[episode, informed] if t == begins[episode] else beliefs[t - 1, informed]
                for j in range(k):
                    moved[j] = 1e-100
                for i in range(k):
                    if before[i] > LEAST_PROBABILITY:
                        for j in range(k):
                            moved[j] += before[i] * move[i, j]
                total = 0.0
                for j in range(k):
                    moved[j] *= likelihood[t, j]
                    total += moved[j]
                for j in range(k):
                    beliefs[t, informed, j] = max(moved[j] / total, LEAST_PROBABILITY / 2)
