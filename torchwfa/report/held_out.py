"""What an agent's model predicts along logged episodes, beside what happened."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from torchwfa.checks import check_cells
from torchwfa.data.strings import Alphabet, Strings
from torchwfa.policies.agent import Agent

_MOST_TIME, _MOST_CELLS = 100, 2**21
_LEAST_PROBABILITY = 1e-4


class Replay(NamedTuple):
    """Each field has a row for each step."""

    belief: NDArray
    """[steps, k], before the action."""
    action: NDArray
    readings: NDArray
    """[steps, sensors], after it; −1 for a missing one."""
    reward: NDArray


def replay(agent: Agent, alphabet: Alphabet, strings: Strings, steps: int) -> Replay:
    """Track the state along the beginnings of the strings, for at most about this many steps."""
    steps = min(steps, _MOST_CELLS // max(agent.num_states, len(alphabet.factor_sizes)))
    strings = strings._replace(lengths=strings.lengths.clamp(max=_MOST_TIME)).head(steps)
    time, first = int(strings.lengths.max()), strings.first
    events, shape = alphabet.events.take(strings.symbols[:, :time].flatten()), (len(strings.lengths), time)
    action, level = events.action.view(shape), events.level.view(shape)
    readings = events.readings.masked_fill(events.missing, -1).view(*shape, -1)
    observations = readings.view(*shape, *agent._names.observation_shape)
    opening = first.readings.masked_fill(first.missing, -1).view_as(observations[:, 0])
    states = [agent.reset(len(opening), opening)]
    states[0][first.midway, : agent.num_states] = agent._typical
    for t in range(time - 1):
        states.append(agent.update(states[-1], action[:, t], observations[:, t]))
    beliefs, mask = torch.stack(states, dim=1)[..., : agent.num_states], strings.mask()[:, :time]
    reward = alphabet.reward_levels[action, level] + strings.residuals[:, :time]
    return Replay(*(field[mask].numpy() for field in (beliefs, action, readings, reward)))


def reading_scores(
    agent: Agent, held_out: Replay, alphabet: Alphabet, train: Strings
) -> dict[int, tuple[float, float]]:
    """For each sensor that was read, the geometric mean of the probability given to its next reading.

    The first is the model's; the second, that of the frequencies after each action in the training strings.
    """
    train = train.head(100_000)
    counts = np.bincount(train.symbols[train.mask()].numpy(), minlength=alphabet.num_events)
    taken, shown = alphabet.events.action.numpy(), alphabet.events.columns(alphabet.num_readings).numpy()
    scores = {}
    for sensor, size in enumerate(agent._names.sizes):
        usual = np.full((alphabet.num_actions, alphabet.num_readings + 2), 0.5)
        np.add.at(usual, (taken, shown[:, sensor]), counts)
        usual = usual[:, :size] / usual[:, :size].sum(axis=1, keepdims=True)
        logs = []
        for action in np.unique(held_out.action):
            rows = (held_out.action == action) & (held_out.readings[:, sensor] >= 0)
            seen = held_out.readings[rows, sensor]
            check_cells("the predicted readings", len(seen), size, limit=2**25)
            weights = agent._predicted_readings(held_out.belief[rows], action, sensor).clip(min=1e-300)
            given = weights[np.arange(len(seen)), seen] / weights.sum(axis=1)
            logs.append(
                np.log(np.column_stack([given, usual[action, seen]]).clip(min=_LEAST_PROBABILITY / size))
            )
        if len(every := np.vstack(logs)):
            scores[sensor] = tuple(np.exp(every.mean(axis=0)).tolist())
    return scores
