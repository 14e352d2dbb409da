"""A policy with a memory."""

from __future__ import annotations

import warnings
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchwfa import storage
from torchwfa.automata.wfa import WFA
from torchwfa.checks import check_cells, check_count, check_discount
from torchwfa.kernels import as_indices
from torchwfa.planning.dynamics import Dynamics

_SCORES_AT_ONCE = 2**22


class Agent:
    """Tracks the hidden state of a batch of episodes, and picks their actions.

    `fit`, `solve` and `load` make one. A `state` is opaque, and is never changed in place.

    Attributes:
        actions, observations: names (str) by index.
        gamma: the discount that it planned with.
    """

    def __init__(self, dynamics: Dynamics, gamma: float, vectors: NDArray, vector_actions: NDArray) -> None:
        """vectors [n, k] hold the value of n plans, and vector_actions [n] their first actions."""
        k, num_actions = dynamics.rewards.shape
        if vectors.shape != (len(vector_actions), k) or not len(vectors) or not np.isfinite(vectors).all():
            raise ValueError("the policy's values are not finite, or do not fit the automaton")
        self.actions, self.observations = dynamics.actions, dynamics.observations
        self.gamma = check_discount(gamma)
        self._dynamics, self._vectors = dynamics, torch.from_numpy(vectors)
        self._vector_actions = torch.from_numpy(
            _indices("action", torch.from_numpy(vector_actions), len(vectors), 0, num_actions)
        )

    @property
    def num_states(self) -> int:
        return self._dynamics.num_states

    @cached_property
    def wfa(self) -> WFA:
        """A float64 copy of the automaton that it plans with: g under the uniform policy.

        Its symbols are action · len(observations) + observation.
        """
        return self._dynamics.to_wfa()

    def reset(self, batch_size: int = 1, observation: Tensor | None = None) -> Tensor:
        """The state of new episodes. observation [batch]: what each showed first, if anything."""
        check_cells("the agent's state", check_count("batch_size", batch_size), self.num_states)
        first = np.full(batch_size, -1) if observation is None else self._observed(observation, batch_size)
        return torch.from_numpy(self._dynamics.start(first))

    def act(self, state: Tensor) -> Tensor:
        """The best action for each episode: [batch] integers."""
        return self._vector_actions[self._best(state)[1]]

    def update(
        self, state: Tensor, action: Tensor, observation: Tensor, reward: Tensor | None = None
    ) -> Tensor:
        """The state after an action and the observation that followed: [batch] integers each.

        Observation −1 is missing or unknown. `reward` is not read: the agent plans to act without it.
        """
        self._check_state(state)
        taken = _indices("action", action, len(state), 0, len(self.actions))
        seen = self._observed(observation, len(state))
        return torch.from_numpy(self._dynamics.update(state.numpy(), taken, seen))

    def value(self, state: Tensor) -> Tensor:
        """The discounted return that the agent's own model expects: [batch], in reward units."""
        return self._best(state)[0]

    def episode(self, observation: str | None = None) -> Episode:
        """Begin one episode, to be run by name. observation: what was shown first, if anything."""
        return Episode(self, observation)

    def save(self, path: storage.PathLike) -> None:
        """Write the agent to one file, atomically. `torchwfa.load` reads it."""
        content = {"gamma": self.gamma, "vectors": self._vectors, "vector_actions": self._vector_actions}
        storage.save(path, "agent", content | {"dynamics": self._dynamics.to_stored()})

    def __repr__(self) -> str:
        return (
            f"Agent({self.num_states} states, {len(self.actions)} actions, "
            f"{len(self.observations)} observations, gamma={self.gamma})"
        )

    def _best(self, state: Tensor) -> tuple[Tensor, Tensor]:
        """The value [batch] and index [batch] of the best plan."""
        self._check_state(state)
        chunks = state.split(max(1, _SCORES_AT_ONCE // len(self._vectors)))
        values, indices = zip(*((chunk @ self._vectors.T).max(dim=1) for chunk in chunks), strict=True)
        return torch.cat(values), torch.cat(indices)

    def _observed(self, observation: Tensor, batch_size: int) -> NDArray:
        return _indices("observation", observation, batch_size, -1, len(self.observations))

    def _check_state(self, state: Tensor) -> None:
        if (
            not isinstance(state, Tensor)
            or state.shape[1:] != (self.num_states,)
            or state.dtype != torch.float64
        ):
            raise ValueError("state must be what this agent's reset() or update() returned")


class Episode:
    """One episode of an agent, by name and without tensors."""

    def __init__(self, agent: Agent, observation: str | None = None) -> None:
        self._agent = agent
        self._state = agent.reset(1, self._index(observation))

    def act(self) -> str:
        """The name of the best action now."""
        return self._agent.actions[int(self._agent.act(self._state))]

    def update(self, action: str, observation: str | None) -> None:
        """Record the action that was taken, and what was seen after it (None: nothing)."""
        actions = self._agent.actions
        if str(action) not in actions:
            raise ValueError(f"unknown action {action!r}; the actions are {', '.join(actions)}")
        taken = torch.tensor([actions.index(str(action))])
        self._state = self._agent.update(self._state, taken, self._index(observation))

    def value(self) -> float:
        """The discounted return that the agent's own model expects from here."""
        return float(self._agent.value(self._state))

    def _index(self, observation: str | None) -> Tensor:
        known = self._agent.observations
        if observation is not None and str(observation) in known:
            return torch.tensor([known.index(str(observation))])
        if observation not in (None, ""):
            examples = ", ".join(known[:8])
            warnings.warn(
                f"unknown observation {observation!r}, taken as missing (known: {examples})", stacklevel=3
            )
        return torch.tensor([-1])


def load(path: storage.PathLike) -> Agent:
    """Read an agent that `Agent.save` wrote. No code in the file is run."""
    content = storage.load(path, "agent")
    try:
        dynamics = Dynamics.from_stored(content["dynamics"])
        return Agent(
            dynamics, content["gamma"], content["vectors"].numpy(), content["vector_actions"].numpy()
        )
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged: {error!r}") from error


def _indices(name: str, values: Tensor, size: int, least: int, stop: int) -> NDArray:
    indices = as_indices(name, values, torch.device("cpu")).numpy()
    if indices.shape != (size,):
        raise ValueError(f"{name} must have shape [{size}], one for each episode; got {list(indices.shape)}")
    if (wrong := indices[(indices < least) | (indices >= stop)]).size:
        raise ValueError(f"{name} {wrong[0]} is out of range: it must lie between {least} and {stop - 1}")
    return indices
