"""Action values that were learned from returns, with no model of the readings."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchwfa.data.features import Features
from torchwfa.data.names import Names

_MULTIPLIER, _MODULUS = 48_271, 2**31 - 1


class Opinion(NamedTuple):
    values: NDArray
    """[n, actions]"""
    unsupported: NDArray
    """[n, actions]: whether the log says too little of each."""
    memory: NDArray
    """[n, the critic's `memory_size`]"""


@dataclass(frozen=True, eq=False)
class AutomatonCritic:
    """A `ValueAutomaton`, one step at a time. examples/runners.py has the same arithmetic."""

    features: Features
    weights: dict[str, Tensor]
    """The module's `state_dict`."""
    support: float
    """An action needs this share of the probability of the behaviour policy's likeliest (Fujimoto et al.,
    2019). At 1, the critic clones that policy."""

    @cached_property
    def arrays(self) -> dict[str, NDArray]:
        return {name.removeprefix("cell."): own.double().numpy() for name, own in self.weights.items()}

    @property
    def memory_size(self) -> int:
        return len(self.arrays["beta"]) + len(self.features.numbers)

    def after(self, memory: NDArray | None, action: NDArray, indices: NDArray, numbers: NDArray) -> Opinion:
        """After actions [n], and the readings [n, sensors] that followed. At the start, −1 and no memory."""
        w, features, now = self.arrays, self.features, numbers[:, self.features.numbers]
        k, rank = w["U"].shape
        h, before = (w["beta"][None], now * np.nan) if memory is None else np.split(memory, [k], axis=1)
        parts = features.flags(action, indices), features.scores(now, before)
        x = features.dense(*map(torch.from_numpy, parts)).numpy()
        gates = x @ w["W"] + w["bias"]
        if "G" in w:
            inner = ((h @ w["U"])[:, None] @ np.tensordot(x, w["G"], 1))[:, 0]
        else:
            gates /= 1 + np.abs(gates)
            inner = h @ w["U"] * gates[:, :rank]
        moved = h @ w["A"] + inner @ w["V"] + h[:, :1] * gates[:, -k:]
        moved[:, 0] = h[:, 0]
        size = np.abs(moved).mean(axis=1, keepdims=True)
        h = moved / np.where(size == 0, 1, size)
        hidden = np.maximum(np.hstack([h, x]) @ w["hidden.weight"].T + w["hidden.bias"], 0)
        heads, habits = (hidden @ w[f"{name}.weight"].T + w[f"{name}.bias"] for name in ("head", "clone"))
        values = heads[:, :1] + heads[:, 1:] - heads[:, 1:].mean(axis=1, keepdims=True)
        return Opinion(w["centre"] + w["scale"] * values, unlikely(habits, self.support), np.hstack([h, now]))

    def to_stored(self) -> dict[str, Any]:
        return {"features": self.features.to_stored(), "weights": self.weights, "support": self.support}

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> AutomatonCritic:
        return cls(Features.from_stored(stored["features"]), stored["weights"], stored["support"])


def unlikely(logits: NDArray, support: float) -> NDArray:
    """Which actions lack that support, from the behaviour policy's logits [..., actions]."""
    return np.asarray(np.exp(logits - logits.max(axis=-1, keepdims=True)) < support)


@dataclass(frozen=True, eq=False)
class TableCritic:
    """A row for each observation that was logged, and a last one for any other. It has no memory."""

    observations: NDArray
    """[rows − 1, sensors]"""
    values: NDArray
    unsupported: NDArray
    """[rows, actions], each."""

    memory_size = 0

    @cached_property
    def _rows(self) -> dict[tuple[int, ...], int]:
        return {tuple(own): row for row, own in enumerate(self.observations.tolist())}

    def rows(self, indices: NDArray) -> NDArray:
        """[n, sensors] → [n]."""
        last, shown = len(self.observations), indices[:, : self.observations.shape[1]].tolist()
        return np.array([self._rows.get(tuple(own), last) for own in shown], dtype=int)

    def after(self, memory: NDArray | None, action: NDArray, indices: NDArray, numbers: NDArray) -> Opinion:
        rows = self.rows(indices)
        return Opinion(self.values[rows], self.unsupported[rows], np.empty((len(rows), 0)))

    def to_stored(self) -> dict[str, Any]:
        return {"table": [torch.tensor(own) for own in (self.observations, self.values, self.unsupported)]}


@dataclass(frozen=True, eq=False)
class ChanceCritic:
    """The uniform policy. An action must go by the state, so that holds a generator (Park and Miller's)."""

    num_actions: int
    worth: float

    memory_size = 1

    def after(self, memory: NDArray | None, action: NDArray, indices: NDArray, numbers: NDArray) -> Opinion:
        luck = (1 if memory is None else memory[:, 0].astype(np.int64)) + (indices + 1).sum(axis=1)
        draws = np.empty((len(action), self.num_actions))
        for column in draws.T:
            column[:] = luck = luck * _MULTIPLIER % _MODULUS
        values = self.worth + 1e-6 * (abs(self.worth) or 1) * draws / _MODULUS
        return Opinion(values, np.zeros(draws.shape, bool), draws[:, -1:])

    def to_stored(self) -> dict[str, Any]:
        return {"chance": self.worth}


Critic = AutomatonCritic | TableCritic | ChanceCritic


def critic_from_stored(stored: dict[str, Any], names: Names) -> Critic:
    critic: Critic
    if "chance" in stored:
        critic = ChanceCritic(len(names.actions), float(stored["chance"]))
        sound = np.isfinite(critic.worth)
    elif "table" in stored:
        critic = TableCritic(*(own.numpy() for own in stored["table"]))
        sound = len(critic.observations) + 1 == len(critic.values) and np.isfinite(critic.values).all()
    else:
        critic = AutomatonCritic.from_stored(stored)
        sound = all(own.isfinite().all() for own in critic.weights.values())
    unread = np.full((1, len(names.sizes)), -1)
    values, unsupported, _ = critic.after(None, unread[:, 0], unread, unread * np.nan)
    if not sound or not values.shape == unsupported.shape == (1, len(names.actions)):
        raise ValueError("the action values are not finite, or do not fit the sensors and actions")
    return critic
