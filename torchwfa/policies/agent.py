"""A policy with a memory."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from torchwfa import storage
from torchwfa.automata.wfa import WFA
from torchwfa.checks import check_cells, check_count
from torchwfa.data.names import counted
from torchwfa.data.readings import Observation
from torchwfa.data.trajectories import Trajectories, check_flag
from torchwfa.models import stored
from torchwfa.models.filter import Filter
from torchwfa.models.model import Model
from torchwfa.models.operators import Operators
from torchwfa.policies.choice import Choice
from torchwfa.policies.curve import Round
from torchwfa.policies.episode import Episode
from torchwfa.policies.estimate import Estimate
from torchwfa.policies.lookahead import action_values
from torchwfa.policies.masks import FORBIDDEN, checked_mask, least_objected
from torchwfa.policies.monitor import Monitor
from torchwfa.policies.objective import Objective
from torchwfa.policies.prognosis import Prognosis
from torchwfa.policies.senses import Senses
from torchwfa.policies.tensors import checked_indices

_SCORES_AT_ONCE, _FEWEST_AT_ONCE = 2**16, 128  # with fewer beliefs, a product waits on memory


class Bounds(NamedTuple):
    """The best return that any policy has, from the start, lies between these."""

    lower: float
    upper: float


class Evidence(NamedTuple):
    """Each is [k, actions]."""

    visits: NDArray
    """The logged steps behind each."""
    penalties: NDArray
    """What pessimism takes from its reward."""


class Agent(Senses):
    """Tracks the hidden state of a batch of episodes, and picks their actions.

    `fit`, `learn`, `solve` and `load` make one. A `state` is opaque, and is never changed in place.

    Attributes:
        gamma, horizon, renewal, rules: what it planned for.
        bounds: from `solve`, `.lower` and `.upper` on the optimal return; otherwise None.
        choice: from `fit` and `learn`, which candidate policy this is (`.winner`), and why; otherwise None.
        curve: from `learn`, what the uniform policy and then each round's agent earned; otherwise empty.
        estimate: from `fit`, what the log says that the policy is worth; otherwise None.
    """

    bounds: Bounds | None = None
    choice: Choice | None = None
    curve: tuple[Round, ...] = ()
    estimate: Estimate | None = None
    _log: list[int] | None = None
    """The fingerprint of what it learned from, if that is known."""
    _monitor: Monitor | None = None
    _prognosis: Prognosis | None = None

    def __init__(
        self, dynamics: Filter, objective: Objective | float, vectors: NDArray, vector_actions: NDArray,
        penalties: NDArray | None = None, steps: NDArray | None = None, evidence: Evidence | None = None,
    ) -> None:  # fmt: skip
        """vectors [n, k] are alpha vectors, and vector_actions [n] their actions.

        penalties [n, k]: what pessimism took from them. It counts in choosing a vector, not in `value`.
        steps [n]: with a horizon, the step that each is for, in order.
        """
        (k, num_actions), count = dynamics.rewards.shape, len(vector_actions)
        if vectors.shape != (count, k) or not count or not np.isfinite(vectors).all():
            raise ValueError("the policy's values are not finite, or do not fit the automaton")
        if penalties is not None and (penalties.shape != vectors.shape or not np.isfinite(penalties).all()):
            raise ValueError("the policy's penalties are not finite, or do not fit its values")
        self._objective = objective if isinstance(objective, Objective) else Objective.checked(objective)
        self._steps, horizon = np.zeros(count) if steps is None else steps, self._objective.horizon or 1
        self._firsts = np.searchsorted(self._steps, np.arange(horizon + 2))
        if self._steps.shape != (count,) or not np.diff(self._firsts)[:-1].all() or self._firsts[-2] < count:
            raise ValueError("the policy does not have plans for each step of its horizon")
        if evidence is not None and any(table.shape != (k, num_actions) for table in evidence):
            raise ValueError("the visits do not fit the automaton")
        self._names, self.gamma, self._evidence = dynamics.names, self._objective.gamma, evidence
        self._penalties = None if penalties is None else torch.from_numpy(penalties)
        self._dynamics, self._vectors = dynamics, torch.from_numpy(vectors)
        self._vector_actions = torch.from_numpy(
            checked_indices("action", torch.from_numpy(vector_actions), (count,), 0, num_actions)
        )

    @property
    def num_states(self) -> int:
        return self._dynamics.num_states

    @property
    def horizon(self) -> int | None:
        return self._objective.horizon

    @property
    def renewal(self) -> dict[str, float]:
        return dict(self._objective.renewal)

    @property
    def rules(self) -> tuple[str, ...]:
        return self._objective.rules

    @cached_property
    def wfa(self) -> WFA:
        """A float64 copy of the automaton that it plans with: g under the uniform policy.

        Its symbols are action · len(observations) + observation, with several sensors' readings as the
        digits of that. It is a `TensorTrainWFA` if the agent was learned as one.
        """
        return self._dynamics.to_wfa()

    def reset(
        self, batch_size: int = 1, observation: Tensor | None = None, *, midway: bool = False
    ) -> Tensor:
        """The state of new episodes. observation: what each showed first, if anything, as in `update`.

        midway: whether they are met at an unknown age, as a unit in service is.
        """
        check_cells("the agent's state", check_count("batch_size", batch_size), self.num_states)
        if not check_flag("midway", midway):
            return self._opened(batch_size, observation)
        state, k = self._opened(batch_size, None), self.num_states
        state[:, :k] = self._typical
        if observation is None:
            return state
        unknown = torch.full((batch_size,), np.nan) if self.sees_rewards else None
        met = self.update(state, torch.full((batch_size,), self._routine), observation, unknown)
        met[:, self._clocks] = 0
        return met

    def act(self, state: Tensor, mask: Tensor | None = None) -> Tensor:
        """The best action for each episode: [batch] integers. mask: [batch, actions], true where allowed."""
        action = self._chosen(state)
        if mask is None:
            return action
        masked = FORBIDDEN * ~checked_mask(mask, len(state), len(self.actions))
        allowed = least_objected(self._objections(state) + masked)
        if len(again := np.flatnonzero(~allowed[np.arange(len(state)), action.numpy()])):
            values = np.where(allowed[again], self._action_values(state[again]), -np.inf)
            action[again] = torch.from_numpy(values.argmax(axis=1))
        return action

    def action_values(self, state: Tensor) -> Tensor:
        """[batch, actions]: the return of each action and then the policy, less pessimism's penalties."""
        self._chosen(state)  # for its checks
        return torch.from_numpy(self._action_values(state))

    def belief(self, state: Tensor) -> Tensor:
        """[batch, states]: the probability of each hidden state."""
        self._check_state(state)
        return state[:, : self._model.num_states].clone()

    def update(
        self, state: Tensor, action: Tensor, observation: Tensor, reward: Tensor | None = None
    ) -> Tensor:
        """The state after actions [batch] and the observations that followed, [batch] or [batch, sensors].

        Integers are indices, with −1 for a missing or unknown reading. An agent with `bins` also takes
        floats, which are the raw readings, with NaN for a missing one. reward [batch] is read only by an
        agent that `sees_rewards`.
        """
        self._check_state(state)
        taken, k = self._taken(action, len(state)), self.num_states
        seen = self._readings(self._with_reward(observation, reward, len(state)), len(state))
        belief = self._dynamics.update(state[:, :k].numpy(), taken, seen)
        if self.horizon is None:
            return torch.from_numpy(belief)
        return torch.from_numpy(np.column_stack([belief, self._time(state) + 1]))

    def value(self, state: Tensor) -> Tensor:
        """The discounted return that the agent's own model expects: [batch], in reward units."""
        self._check_state(state)
        if self.horizon is not None and (over := state[:, self.num_states] >= self.horizon).any():
            return state.new_zeros(len(state)).masked_scatter(~over, self.value(state[~over]))
        value, best = self._best(state)
        if self._penalties is None:
            return value
        return value + (self._penalties[best] * state[:, : self.num_states]).sum(dim=1)

    def episode(self, observation: Observation = None, *, midway: bool = False) -> Episode:
        """Begin one episode, to be run by name. The arguments are as in `reset`."""
        return Episode(self, observation, midway=midway)

    def save(self, path: storage.PathLike) -> None:
        """Write the agent to one file, atomically. `torchwfa.load` reads it."""
        storage.save(path, "agent", self._to_stored())

    def __repr__(self) -> str:
        return f"Agent({self.num_states} states, {self._names.describe()}, gamma={self.gamma}{self._goal})"

    @property
    def _goal(self) -> str:
        return "".join(f", {key}={own}" for key in ("horizon", "renewal") if (own := getattr(self, key)))

    @cached_property
    def _model(self) -> Model:
        """What it plans with, as probabilities. Raises ValueError if its weights are signed."""
        return Model.of(self._dynamics)

    @property
    def _planned(self) -> Agent:
        """The plan on its model. That is itself, unless another candidate won."""
        return self

    @property
    def _on_symbols(self) -> Agent:
        """The same policy, on the readings that it planned with. Its own, unless it has a codebook."""
        return self

    @property
    def _on_bins(self) -> Agent:
        """The same policy, for indices alone."""
        return self

    def _coded(self, data: Trajectories) -> Trajectories:
        """A log with its names, as `_on_symbols` reads it."""
        return data

    def _as_learned(self, data: Trajectories) -> Trajectories | None:
        """A log as its learner saw it; None, if that had other names."""
        data = self._objective.as_learned(data._seeing_rewards() if self.sees_rewards else data)
        return self._coded(data) if self._objective.names(data._names).fits(self._names) else None

    @property
    def _rewards(self) -> NDArray:
        """[k, actions]: what it expects of each action. Signed weights have this too, and the next two."""
        return self._dynamics.rewards

    @property
    def _typical(self) -> Tensor:
        """[k]: its belief in the middle of an episode, before any reading."""
        return torch.from_numpy(self._dynamics.typical)

    @property
    def _routine(self) -> int:
        """The action that the log took most."""
        return 0 if self._evidence is None else int(self._evidence.visits.sum(axis=0).argmax())

    @property
    def _width(self) -> int:
        """That of a state. It begins with the belief, and then, with a horizon, the steps so far."""
        return self.num_states + (self.horizon is not None)

    @property
    def _clocks(self) -> list[int]:
        """The columns of a state that count steps."""
        return [self.num_states] * (self.horizon is not None)

    @cached_property
    def _operators(self) -> Operators:
        """What it looks ahead in."""
        operators = self._objective.operators(self._dynamics, np.random.default_rng(0))
        if self._evidence is None:
            return operators
        return replace(operators, rewards=operators.rewards - self._evidence.penalties)

    def _tracking(self, dynamics: Filter) -> Agent:
        """The same plans, without a shield, for the same states and other readings."""
        penalties = None if self._penalties is None else self._penalties.numpy()
        plans = self._vectors.numpy(), self._vector_actions.numpy(), penalties, self._steps
        return Agent(dynamics, self._objective, *plans, self._evidence)

    def _repriced(self, prices: NDArray) -> Filter:
        """Its process, with each action's `Price` [actions, 3]."""
        scale, add, ending = prices.T
        unit, rewards = self._dynamics.unit[:, None], self._dynamics.rewards
        endings = 1 - self._model.transitions.sum(axis=2).T if ending.any() else 0
        rewards = scale * rewards + add * unit + ending * endings
        if isinstance(self._dynamics, Model):
            return replace(self._dynamics, rewards=rewards)
        assert isinstance(self._dynamics, Operators)
        extremes = np.quantile(np.outer(self._dynamics.reward_range, scale) + add, [0, 1])
        return replace(self._dynamics, rewards=rewards, reward_range=extremes)

    def _likelihoods(
        self, before: NDArray, action: NDArray, observation: NDArray, reward: NDArray
    ) -> NDArray:
        """[n, k], each row to scale: that of what followed actions [n]. The rest are as in `Histories`."""
        shown = torch.from_numpy(observation.reshape(-1, *self._names.shown.observation_shape))
        readings = self._readings(self._with_reward(shown, torch.from_numpy(reward), len(shown)), len(shown))
        return self._model.likelihoods(action, readings)

    def _opened(self, batch_size: int, observation: Tensor | None) -> Tensor:
        if observation is None:
            observation = torch.full((batch_size, *self._names.observation_shape), -1)
        readings = self._readings(observation, batch_size)
        if self.sees_rewards and self._dynamics.num_factors > 1:
            readings = np.column_stack([readings[:, :-1], np.full(batch_size, -1)])  # there is no reward yet
        return pad(torch.from_numpy(self._dynamics.reset(readings)), (0, self.horizon is not None))

    def _within_rules(self, state: Tensor, mask: NDArray) -> NDArray:
        """A log's mask [batch, actions]; or all, where it leaves nothing that the rules allow."""
        return np.asarray(mask | ~(mask & (self._objections(state) < FORBIDDEN)).any(axis=1, keepdims=True))

    def _chosen(self, state: Tensor) -> Tensor:
        return self._vector_actions[self._best(state)[1]]

    def _objections(self, state: Tensor) -> NDArray:
        """[batch, actions], as in `policies.masks`."""
        return np.zeros((len(state), len(self.actions)))

    def _time(self, state: Tensor) -> NDArray:
        """[batch]: the step whose vectors each goes by."""
        if self.horizon is None:
            return np.zeros(len(state), dtype=int)
        if (time := state[:, self.num_states].numpy().astype(int)).max(initial=0) >= self.horizon:
            raise ValueError(
                f"this episode has reached the agent's horizon of {counted(self.horizon, 'step')}. Begin "
                "another, or replan with a longer horizon"
            )
        return time

    def _action_values(self, state: Tensor) -> NDArray:
        values, belief = np.empty((len(state), len(self.actions))), state[:, : self.num_states].numpy()
        for t in np.unique(time := self._time(state)):
            later = slice(*self._firsts[t + 1 : t + 3]) if self.horizon else slice(None)
            plans = self._vectors[later].numpy(), self._vector_actions[later].numpy()
            values[time == t] = action_values(self._operators, self.gamma, belief[time == t], *plans)
        return values

    def _predicted_readings(self, beliefs: NDArray, action: int, sensor: int) -> NDArray:
        """[n, k] → the probability [n, readings] of each of a sensor's next readings."""
        return beliefs @ self._dynamics.predicted_readings(action, sensor)

    def _to_stored(self) -> dict[str, Any]:
        return {
            "names": self._names.to_stored(),
            **stored.to_stored(self._dynamics),
            "gamma": self.gamma,
            "vectors": self._vectors,
            "vector_actions": self._vector_actions,
            "forfeits": self._penalties,
            "objective": self._objective.to_stored(),
            "steps": self.horizon and torch.from_numpy(self._steps),
            "evidence": self._evidence and list(map(torch.tensor, self._evidence)),
        } | self._findings()

    def _findings(self) -> dict[str, Any]:
        """What is stored beside the policy."""
        return {
            "bounds": self.bounds and list(self.bounds),
            "choice": self.choice and self.choice._to_stored(),
            "curve": [point._to_stored() for point in self.curve],
            "estimate": self.estimate and self.estimate.to_stored(),
            "log": self._log,
            "prognosis": self._prognosis and self._prognosis.to_stored(),
            "monitor": self._monitor and self._monitor.to_stored(),
        }

    def _best(self, state: Tensor) -> tuple[Tensor, Tensor]:
        """The value [batch] and index [batch] of the best alpha vector."""
        self._check_state(state)
        belief, allowed = state[:, : self.num_states], self._allowed(state)
        if self.horizon is None:
            return self._best_allowed(belief, allowed)
        value, best = belief.new_empty(len(state)), torch.empty(len(state), dtype=torch.long)
        for t in np.unique(time := self._time(state)):
            rows = np.flatnonzero(time == t)
            value[rows], best[rows] = self._best_allowed(
                belief[rows], None if allowed is None else allowed[rows], t
            )
        return value, best

    def _allowed(self, state: Tensor) -> NDArray | None:
        """[batch, actions] flags; None, for all."""
        return None

    def _best_allowed(self, belief: Tensor, allowed: NDArray | None, time: int = 0) -> tuple[Tensor, Tensor]:
        """The same for beliefs [batch, k], among the vectors whose actions are allowed [batch, actions]."""
        own = slice(*self._firsts[time : time + 2])
        vectors, actions, beliefs = (
            self._vectors.numpy()[own],
            self._vector_actions.numpy()[own],
            belief.numpy(),
        )
        best, size = (
            np.empty(len(beliefs), dtype=np.int64),
            max(_FEWEST_AT_ONCE, _SCORES_AT_ONCE // len(vectors)),
        )
        for rows in (slice(first, first + size) for first in range(0, len(beliefs), size)):
            scores = beliefs[rows] @ vectors.T
            best[rows] = scores.argmax(axis=1)
            if allowed is not None:
                again = np.flatnonzero(~allowed[rows][np.arange(len(scores)), actions[best[rows]]])
                best[rows][again] = np.where(allowed[rows][again][:, actions], scores[again], -np.inf).argmax(
                    axis=1
                )
        value = np.einsum("bs,bs->b", beliefs, vectors[best])
        return torch.from_numpy(value), torch.from_numpy(best + own.start)

    def _check_state(self, state: Tensor) -> None:
        if not isinstance(state, Tensor) or state.shape[1:] != (self._width,) or state.dtype != torch.float64:
            raise ValueError("state must be what this agent's reset() or update() returned")


def check_agent(agent: Agent) -> Agent:
    if not isinstance(agent, Agent):
        raise ValueError(
            f"agent must be an Agent, such as fit, learn, solve or load returns; got {type(agent).__name__}"
        )
    return agent
