"""`decode`: the hidden states behind a log, with hindsight."""

import warnings

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from torchwfa.checks import check_cells
from torchwfa.data.encoding import check_trajectories
from torchwfa.data.gauges import RangeWarning
from torchwfa.data.histories import Histories
from torchwfa.data.series import ages, firsts
from torchwfa.data.trajectories import Trajectories
from torchwfa.kernels.jit import kernel
from torchwfa.models.model import OPENING
from torchwfa.policies.agent import Agent, check_agent

_MOMENTS_AT_ONCE, _LEAST = 2**16, 1e-100


def decode(agent: Agent, data: Trajectories) -> pd.DataFrame:
    """A row for each step of a log, on the hidden state in which its action was taken.

    "state" is that of the most likely path (Viterbi), and "p0", "p1", … are each state's probability given
    the whole episode (forward-backward). Both go by the actions, the readings and the ending.
    """
    model, names = check_agent(agent)._model, agent._names
    check_trajectories(data)
    check_cells("the decoded log", data.num_steps + data.num_episodes, model.num_states)
    histories = Histories.of(data, names)
    begins, led_there = firsts(histories.lengths), np.roll(histories.action, 1)
    paid, before = np.roll(histories.reward, 1), np.roll(histories.observation, 1, axis=0)
    led_there[begins], evidence = OPENING, np.empty((len(paid), model.num_states))
    with warnings.catch_warnings(action="ignore", category=RangeWarning):
        for rows in (slice(at, at + _MOMENTS_AT_ONCE) for at in range(0, len(paid), _MOMENTS_AT_ONCE)):
            evidence[rows] = agent._likelihoods(
                before[rows], led_there[rows], histories.observation[rows], paid[rows]
            )
    ends = histories.lasts[data.terminated]
    evidence[ends] = 1
    evidence[ends - 1] *= 1 - model.transitions.sum(axis=2)[led_there[ends]].clip(max=1)
    evidence[begins] *= np.where(histories.midway[:, None], model.typical, model.beta)
    # Nothing follows an ending.
    lengths, moves = histories.lengths - data.terminated, np.maximum(model.transitions, _LEAST)
    path = _decoded(evidence := np.maximum(evidence, _LEAST), moves, histories.action, begins, lengths)
    steps = np.delete(np.arange(len(path)), histories.lasts)
    columns = {
        "episode": np.arange(data.num_episodes).repeat(data.lengths),
        "step": ages(data.lengths),
        "action": pd.Categorical.from_codes(data.action, data.actions),
        "state": path[steps],
    }
    states = pd.DataFrame(evidence[steps], columns=[f"p{state}" for state in range(model.num_states)])
    frame = pd.concat([pd.DataFrame(columns), states], axis=1)
    if data._rows is not None:
        frame.index = pd.Index(data._rows)
    return frame


@kernel(allocates=True)
def _decoded(
    weights: NDArray,  # [moments, k]: in, each state's likelihood; out, its posterior
    moves: NDArray,  # [actions, k, k]
    action: NDArray,  # [moments]
    begins: NDArray,  # [episodes]
    lengths: NDArray,  # [episodes]
) -> NDArray:
    k, path = weights.shape[1], np.zeros(len(weights), np.int64)
    forward, source = np.empty((lengths.max(), k)), np.empty((lengths.max(), k), np.int32)
    best, later, backward = np.empty(k), np.empty(k), np.empty(k)
    for episode in range(len(begins)):
        first, length = begins[episode], lengths[episode]
        for j in range(k):
            forward[0, j] = best[j] = weights[first, j]
        for t in range(1, length):
            move, total, peak = moves[action[first + t - 1]], forward[t - 1].sum(), best.max()
            for j in range(k):
                arriving = later[j] = 0.0
                for i in range(k):
                    arriving += forward[t - 1, i] / total * move[i, j]
                    if best[i] / peak * move[i, j] > later[j]:
                        later[j], source[t, j] = best[i] / peak * move[i, j], i
                forward[t, j] = arriving * weights[first + t, j]
            for j in range(k):
                best[j] = later[j] * weights[first + t, j]
        state, backward[:] = best.argmax(), 1.0
        for t in range(length - 1, -1, -1):
            path[first + t], total = state, 0.0
            for j in range(k):
                later[j], weights[first + t, j] = (
                    backward[j] * weights[first + t, j],
                    forward[t, j] * backward[j],
                )
            weights[first + t] /= weights[first + t].sum()
            if t:
                move, state, total = moves[action[first + t - 1]], source[t, state], later.sum()
                for i in range(k):
                    backward[i] = 0.0
                    for j in range(k):
                        backward[i] += move[i, j] * later[j] / total
    return path
