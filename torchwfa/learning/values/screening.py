"""Quick tests of whether a policy's state leaves out something that predicts reward."""

import logging
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from torchwfa.data.features import Features, Moments
from torchwfa.data.histories import Histories
from torchwfa.data.restrictions import forbidden_by
from torchwfa.data.selection import selected
from torchwfa.data.series import ages
from torchwfa.data.support import CLEAR_Z
from torchwfa.data.trajectories import Trajectories
from torchwfa.evaluation.off_policy.least_squares import whitened
from torchwfa.learning.settings import Settings
from torchwfa.learning.values.automaton import ValueAutomaton
from torchwfa.learning.values.table import table_of
from torchwfa.policies.agent import Agent
from torchwfa.policies.replay import watched

log = logging.getLogger(__name__)

MOST_FEATURES = 4096
_FEWEST_STEPS, _SCREENED_STEPS, _FEWEST_PIECES, _LONGEST_PIECE = 2000, 40_000, 100, 1100
_MANY_READINGS, _MOST_COMPONENTS = 100, 160
# So large a model can hide its faults from the test, and has cost more than a value automaton will.
_MANY_STATES = 64
NOTABLE_SHARE = 0.02  # of the residuals' variance


class Replay(NamedTuple):
    """What an agent made of each moment of a log."""

    belief: NDArray
    action: NDArray
    value: NDArray


def replayed(agent: Agent, data: Trajectories, moments: Moments, *, acting: bool = True) -> Replay:
    """Unless `acting`, every action is −1."""
    count = len(moments.first)
    replay = Replay(np.empty((count, agent.num_states), np.float32), np.full(count, -1), np.empty(count))
    for _, rows, state in watched(agent, agent._names, Histories.of(data, agent._names)):
        replay.belief[rows], replay.value[rows] = (
            state.numpy()[:, : agent.num_states],
            agent.value(state).numpy(),
        )
        if acting:
            mask = None if data.allowed is None else agent._within_rules(state, moments.allowed[rows])
            replay.action[rows] = agent.act(state, None if mask is None else torch.from_numpy(mask)).numpy()
    return replay


def in_pieces(data: Trajectories) -> Trajectories:
    """With enough episodes to share out, none very long. Each cut loses a step."""
    few = data.num_episodes < _FEWEST_PIECES
    longest = min(_LONGEST_PIECE, max(20, data.num_steps // _FEWEST_PIECES)) if few else _LONGEST_PIECE
    return (
        data
        if data.lengths.max() <= longest
        else selected(data, (ages(data.lengths) + 1) % (longest + 1) > 0)
    )


def drawn(data: Trajectories, steps: float, rng: np.random.Generator) -> NDArray:
    """[episodes]: flags for random ones, of about so many steps in all."""
    return np.asarray(rng.permutation(data.num_episodes) < data.num_episodes * steps / data.num_steps)


def episodes_of(data: Trajectories, kept: NDArray) -> Trajectories:
    return data if kept.all() else selected(data, kept.repeat(data.lengths))


def moments_of(data: Trajectories, features: Features, settings: Settings) -> Moments:
    """What the rules forbid is not allowed."""
    moments = Moments.of(data, features)
    if not settings.objective.rules:
        return moments
    tables = forbidden_by(settings.objective.rules, data._names)
    free = ~np.any([table[column] for table, column in zip(tables, moments.indices.T, strict=True)], axis=0)
    both = moments.allowed & free
    return moments._replace(allowed=np.where(both.any(axis=1, keepdims=True), both, free))


def model_falls_short(
    planned: Agent, data: Trajectories, settings: Settings, least: float, *, tried: bool = False
) -> bool:
    """Under a sound model, any value that is linear in the belief has residuals that nothing predicts.

    least: the share of their variance that counts. tried: whether a value automaton has had its chance.
    """
    if (screened := _screened(data, settings)) is None:
        return False
    if planned.num_states >= _MANY_STATES and not tried:
        return True
    sample, moments, features = screened
    belief, _, value = replayed(planned, sample, moments, acting=False)
    basis = whitened(belief, _MOST_COMPONENTS).astype(float)
    outcomes = _outcomes(moments, basis @ (basis.T @ value) / len(basis), settings)
    residuals = outcomes.copy()
    for action in range(len(data.actions)):
        own = basis[rows := moments.action == action]
        gram = own.T @ own + 1e-6 * np.eye(basis.shape[1])
        residuals[rows] -= own @ np.linalg.solve(gram, own.T @ outcomes[rows])
    return _predictable(residuals, outcomes, moments, features, settings) > least


def shows_the_state(data: Trajectories, settings: Settings) -> bool:
    """Whether there are many observations, and the last is all that matters. A search is slow to find so."""
    names = data._names.shown
    if len(names.sizes) > 1 or names.edges or len(np.unique(data.observation)) <= _MANY_READINGS:
        return False
    if (screened := _screened(data, settings)) is None:
        return False
    _, moments, features = screened
    table = table_of(moments, settings.objective.patience)
    rows = table.rows(moments.indices)
    outcomes = _outcomes(
        moments, np.where(table.unsupported, -np.inf, table.values).max(axis=1)[rows], settings
    )
    pair = rows * (len(data.actions) + 1) + moments.action + 1
    uses = np.bincount(pair)[pair]
    residuals = outcomes - np.bincount(pair, outcomes)[pair] / uses
    # Where observations seldom repeat, the table fits anything.
    return bool(np.mean(uses > 1) > 0.5) and NOTABLE_SHARE > _predictable(
        residuals, outcomes, moments, features, settings
    )


def _screened(data: Trajectories, settings: Settings) -> tuple[Trajectories, Moments, Features] | None:
    if data.num_steps < _FEWEST_STEPS or len(data.actions) < 2:
        return None
    data = in_pieces(data)
    data = episodes_of(data, drawn(data, _SCREENED_STEPS, np.random.default_rng([settings.seed, 10])))
    features = Features.fit(data)
    return (data, moments_of(data, features, settings), features) if features.width <= MOST_FEATURES else None


def _outcomes(moments: Moments, value: NDArray, settings: Settings) -> NDArray:
    """[moments]: r + γv′."""
    return np.asarray(moments.reward + settings.objective.patience * moments.goes_on * np.roll(value, -1))


def _predictable(
    residuals: NDArray, outcomes: NDArray, moments: Moments, features: Features, settings: Settings
) -> float:
    """The share of their variance, by an untrained automaton's features; 0 if a score test finds none."""
    steps = moments.action >= 0
    if (size := residuals[steps].std()) <= 1e-4 * np.abs(outcomes).max():
        return 0.0
    # Its spectral states are those that predict the residuals.
    start = ValueAutomaton.starting(
        moments._replace(reward=residuals), features, 0.0, settings.seed, spectral=True
    )
    reading, episode = start.along(moments), moments.episode
    basis = whitened(np.hstack([reading.states, reading.hidden]), _MOST_COMPONENTS)
    residuals, predicted = residuals * steps / size, np.zeros(len(steps))
    for action in range(features.sizes[0]):
        halves = [np.flatnonzero((moments.action == action) & (episode % 2 == half)) for half in (0, 1)]
        for fitted, tried in (halves, halves[::-1]):
            own, ridge = basis[fitted], basis.shape[1] * np.eye(basis.shape[1])
            slopes = np.linalg.solve(own.T @ own + ridge, own.T @ residuals[fitted].astype(own.dtype))
            predicted[tried] = basis[tried] @ slopes.astype(own.dtype)
    scores = np.bincount(episode, predicted * residuals)
    z = scores.sum() / (np.linalg.norm(scores) or 1)
    share = scores.sum() ** 2 / (predicted @ predicted * (residuals @ residuals) or 1)
    log.debug("The history predicts %.1f%% of the residuals' variance, with z = %.1f", 100 * share, z)
    return float(share * (z > CLEAR_Z))
