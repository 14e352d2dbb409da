"""What an agent earns in a learned model, its own or another."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from torchwfa.envs.rollout import rollout
from torchwfa.models.model import Model
from torchwfa.policies.agent import Agent

# Episodes run until this share of the discounted weight is left. The rest is paid at the rate of late steps.
_TAIL, _ENDED, _MOST_TIME = 0.01, 1e-4, 1000
_FEWEST_EPISODES, _MOST_EPISODES, _WORK = 16, 2000, 8e7  # roughly, nanoseconds


class Occupancy(NamedTuple):
    value: float
    """The mean discounted return."""
    length: float
    """The discounted number of steps in an episode."""
    use: NDArray
    """[k, actions]: the discounted share of steps, by the agent's own states."""
    hidden_use: NDArray
    """[the model's k, actions]: the same, by the hidden state."""
    responses: NDArray
    """[factors, N + 1, actions]: the same, by the reading just seen. The last is a missing one."""


def occupancy_in(model: Model, agent: Agent, episodes: int, rng: np.random.Generator) -> Occupancy:
    """From a rollout. The model has the agent's names."""
    gamma, factors, actions = agent.gamma, np.arange(model.num_factors), np.arange(len(agent.actions))
    use, hidden_use = np.zeros((agent.num_states, len(actions))), np.zeros(model.rewards.shape)
    responses, paid, alive = np.zeros((len(factors), max(model.factor_sizes) + 1, len(actions))), [], []
    for t, moment in enumerate(rollout(model, agent, episodes=episodes, horizon=_horizon(gamma), rng=rng)):
        share, size, seen = gamma**t * moment.weight / episodes, np.abs(moment.state.numpy()), moment.seen
        paid.append(share @ moment.reward)
        alive.append(share.sum())
        use += (size.T * share / size.sum(axis=1)) @ (moment.action[:, None] == actions)
        np.add.at(hidden_use, (moment.hidden, moment.action), share)  # type: ignore[arg-type]
        if len(factors) < seen.shape[1]:
            joint = np.ravel_multi_index(tuple(seen.T), model.names.sizes, mode="clip")
            seen = np.where(seen[:, :1] < 0, -1, joint[:, None])
        np.add.at(responses, (factors, seen, moment.action[:, None]), share[:, None])
        if (left := gamma ** (t + 1) * moment.next_weight).max() < _ENDED:
            break
    value, length = (_with_tail(np.array(own), np.array(alive), left.mean(), gamma) for own in (paid, alive))
    return Occupancy(value, length, *(table / sum(alive) for table in (use, hidden_use, responses)))


def affordable_episodes(agent: Agent, logged_steps: int) -> int:
    """For one model: enough that chance adds little to the log's own error, if the agent is quick enough."""
    k, readings = agent.num_states, len(agent._names.sizes)
    step_work = 500 + len(agent._vectors) * (2 + 0.1 * k) + 0.2 * k**2 + readings * (100 + 5 * k)
    work = _WORK * max(1, k / 25) * math.sqrt(max(1, logged_steps / 1e5))
    affordable = work / (step_work * _horizon(agent.gamma))
    return int(np.clip(min(1.5 * math.sqrt(logged_steps), affordable), _FEWEST_EPISODES, _MOST_EPISODES))


def _horizon(gamma: float) -> int:
    return min(_MOST_TIME, math.ceil(math.log(_TAIL) / math.log(max(gamma, 0.1))))


def _with_tail(paid: NDArray, alive: NDArray, left: float, gamma: float) -> float:
    """paid, alive: [time], discounted. left: the weight that is still to be paid."""
    late, half = slice(len(paid) // 2, None), len(paid) - len(paid) // 2
    decay = min((alive[late][1:].sum() + left) / (alive[late].sum() + 1e-300), gamma)
    # Rewards often come in cycles, whose phase a sharp edge would catch. So the rate takes over by degrees.
    window, kept = np.hanning(half + 2)[1:-1], np.linspace(4, 0, len(paid) + 1)[:-1].clip(max=1)
    rate = window @ paid[late] / (window @ alive[late] + 1e-300)
    return float(kept @ paid + rate * ((1 - kept) @ alive + left / (1 - decay)))
