"""An agent that keeps to what its log supports."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchwfa.data.names import Names
from torchwfa.data.support import Deadline, blind_spots, readings_before, shunned
from torchwfa.data.trajectories import Trajectories
from torchwfa.policies.agent import Agent

# An action is barred where this much more of a reading is unknown for it than for the best known one.
_LEEWAY = 0.05
_FEWEST_USES = 5


class Shield(NamedTuple):
    """Overrules a plan where the log cannot vouch for it (Alshiekh et al., 2018)."""

    barred: Sequence[NDArray]
    """For each sensor shown, [readings + 1, actions] of flags. The last row is a missing reading's."""
    deadline: Deadline | None = None

    @classmethod
    def of(cls, data: Trajectories) -> Shield:
        """As in SPIBB (Laroche et al., 2019), an action needs a few uses. But few are better than none."""
        barred = []
        for reading, blind in zip(readings_before(data).T, blind_spots(data), strict=True):
            thin = shunned(reading, len(blind) - 1, data.action, len(data.actions), _FEWEST_USES)
            doubt = np.maximum(blind, 2 * _LEEWAY * thin)
            barred.append(doubt > doubt.min(axis=1, keepdims=True) + _LEEWAY)
        return cls(barred)

    @property
    def idle(self) -> bool:
        return self.deadline is None and not any(table.any() for table in self.barred)

    def allowed(self, readings: NDArray, waited: NDArray | int = 0) -> NDArray:
        """[n, actions]: those that fewest of the readings [n, sensors] bar; or the one that is due."""
        bars = np.sum([table[column] for table, column in zip(self.barred, readings.T, strict=False)], axis=0)
        allowed = bars == bars.min(axis=1, keepdims=True)
        if self.deadline is not None:
            due = np.broadcast_to(waited, len(allowed)) >= self.deadline.steps
            allowed[due] = np.arange(allowed.shape[1]) == self.deadline.action
        return np.asarray(allowed)

    def to_stored(self) -> dict[str, Any]:
        barred = [torch.from_numpy(table) for table in self.barred]
        return {"barred": barred, "deadline": self.deadline and list(self.deadline)}

    @classmethod
    def from_stored(cls, stored: dict[str, Any], names: Names) -> Shield:
        barred, num_actions = [table.bool().numpy() for table in stored["barred"]], len(names.actions)
        deadline = stored["deadline"] and Deadline(*map(int, stored["deadline"]))
        fits = [table.shape for table in barred] == [(size + 1, num_actions) for size in names.shown.sizes]
        if not fits or (deadline and deadline.action not in range(num_actions)):
            raise ValueError("the shield does not fit the sensors and actions")
        return cls(barred, deadline)


class ShieldedAgent(Agent):
    """Follows the best plan whose action its shield allows.

    Its state is the belief, a flag for each action that is allowed, and the wait for the deadline's action.
    """

    _shield: Shield

    def __init__(self, agent: Agent, shield: Shield) -> None:
        vars(self).update(vars(agent), _shield=shield)
        if len(self._vector_actions.unique()) < len(self.actions):
            raise ValueError("a shield needs a plan for every action")

    def reset(self, batch_size: int = 1, observation: Tensor | None = None) -> Tensor:
        belief, unseen = (
            super().reset(batch_size, observation),
            np.full((batch_size, len(self._shield.barred)), -1),
        )
        readings = unseen if observation is None else self._readings(observation, batch_size)
        return self._state(belief, readings, np.zeros(batch_size))

    def update(
        self, state: Tensor, action: Tensor, observation: Tensor, reward: Tensor | None = None
    ) -> Tensor:
        self._check_state(state, len(self.actions) + 1)
        observation = self._with_reward(observation, reward, len(state))
        belief = super().update(state[:, : self.num_states], action, observation)
        awaited = -1 if self._shield.deadline is None else self._shield.deadline.action
        waited = (state[:, -1] + 1) * (torch.as_tensor(action).cpu() != awaited)
        return self._state(belief, self._readings(observation, len(state)), waited.numpy())

    def _state(self, belief: Tensor, readings: NDArray, waited: NDArray) -> Tensor:
        return torch.from_numpy(np.column_stack([belief, self._shield.allowed(readings, waited), waited]))

    def _best(self, state: Tensor) -> tuple[Tensor, Tensor]:
        self._check_state(state, len(self.actions) + 1)
        return self._best_allowed(state[:, : self.num_states], state[:, self.num_states : -1].numpy() > 0)

    def _to_stored(self) -> dict[str, Any]:
        return super()._to_stored() | {"shield": self._shield.to_stored()}
