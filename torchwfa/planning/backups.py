"""The point-based planner's inner loops, compiled by numba."""

from typing import NamedTuple

import numpy as np
from numba import njit
from numpy.typing import NDArray

_compiled = njit(cache=True, nogil=True, error_model="numpy", fastmath={"contract", "reassoc"})

# Entries this small, next to a state's mass, are skipped while *choosing*; values are computed in full.
_SMALL = 1e-5


class Problem(NamedTuple):
    rows: NDArray  # with columns and weights, the stacked operators in CSR form
    columns: NDArray
    weights: NDArray
    rewards: NDArray  # [actions, k]
    unit: NDArray  # [k]
    gamma: float
    negligible: float
    ceiling: float  # no true value is higher


class Vectors(NamedTuple):
    """A value function, max over i < size of b · values[i]. Each vector is the value of a plan."""

    values: NDArray  # [capacity, k]
    by_state: NDArray  # [k, capacity]: the same, laid out for scoring them all at once
    actions: NDArray  # [capacity]: each plan's first action
    used: NDArray  # [capacity]: whether it has been best anywhere since this was last cleared
    size: NDArray  # [1]


class Scratch(NamedTuple):
    successors: NDArray  # [symbols, k]
    mass: NDArray  # [symbols]
    choice: NDArray  # [symbols]
    scores: NDArray  # [capacity]
    path: NDArray  # [depth, k]
    work: NDArray  # [1]: multiplications so far, a clock that is the same on every run


@_compiled
def trial(
    problem: Problem, vectors: Vectors, scratch: Scratch, start: NDArray, draws: NDArray, tolerance: float
) -> float:
    """Walk from `start` [k], then back up each state met, last first. Returns their discounted gain.

    draws: [depth, 2]. A first number below 1 forces that fraction of the actions; the second, in [0, 1),
    draws the observation. There must be room for `depth` more vectors.
    """
    num_actions, k = problem.rewards.shape
    num_observations = len(scratch.mass) // num_actions
    path, depth = scratch.path, 1
    for i in range(k):
        path[0, i] = start[i]
    while depth < len(draws):
        action = int(draws[depth, 0] * num_actions)
        if action >= num_actions:
            action = vectors.actions[_best(vectors, scratch, path[depth - 1], 1.0)]
        first, stop = action * num_observations, (action + 1) * num_observations
        _expand(problem, scratch, path[depth - 1], first, stop)
        symbol = _draw(scratch.mass, first, stop, draws[depth, 1], problem.negligible)
        if symbol < 0:
            break
        for i in range(k):
            path[depth, i] = scratch.successors[symbol, i] / scratch.mass[symbol]
        depth += 1
    gain = 0.0
    for t in range(depth - 1, -1, -1):
        gain = _backup(problem, vectors, scratch, path[t], tolerance) + problem.gamma * gain
    return gain


@_compiled
def _backup(problem: Problem, vectors: Vectors, scratch: Scratch, state: NDArray, tolerance: float) -> float:
    """Add the best one-step extension of the plans, if it gains at this state. Returns the gain."""
    num_actions, k = problem.rewards.shape
    num_observations = len(scratch.mass) // num_actions
    current = _best(vectors, scratch, state, 1.0)
    _expand(problem, scratch, state, 0, len(scratch.mass))
    best_action, best_value = 0, -np.inf
    for action in range(num_actions):
        value = _dot(state, problem.rewards[action])
        for symbol in range(action * num_observations, (action + 1) * num_observations):
            scratch.choice[symbol] = current
            if scratch.mass[symbol] > problem.negligible:
                scratch.choice[symbol] = _best(
                    vectors, scratch, scratch.successors[symbol], scratch.mass[symbol]
                )
            if scratch.mass[symbol] != 0:
                value += problem.gamma * _dot(
                    scratch.successors[symbol], vectors.values[scratch.choice[symbol]]
                )
        if value > best_value:
            best_action, best_value = action, value

    gain = best_value - _dot(state, vectors.values[current])
    if not (gain > tolerance and best_value <= problem.ceiling):
        vectors.used[current] = True
        return 0.0
    new = vectors.size[0]
    vector = vectors.values[new]
    for i in range(k):
        vector[i] = problem.rewards[best_action, i]
    for symbol in range(best_action * num_observations, (best_action + 1) * num_observations):
        vectors.used[scratch.choice[symbol]] = True
        following = vectors.values[scratch.choice[symbol]]
        for i in range(k):
            future, row = 0.0, symbol * k + i
            for entry in range(np.uint32(problem.rows[row]), np.uint32(problem.rows[row + 1])):
                future += problem.weights[entry] * following[np.uint32(problem.columns[entry])]
            vector[i] += problem.gamma * future
    for i in range(k):
        vectors.by_state[i, new] = vector[i]
    vectors.actions[new], vectors.used[new] = best_action, True
    vectors.size[0] += 1
    return gain


@_compiled
def _expand(problem: Problem, scratch: Scratch, state: NDArray, first: int, stop: int) -> None:
    """state · B_σ and its probability, for the symbols from `first` to `stop`."""
    k = len(state)
    for symbol in range(first, stop):
        successor = scratch.successors[symbol]
        for j in range(k):
            successor[j] = 0.0
    for i in range(k):
        if state[i] != 0:
            for symbol in range(first, stop):
                begin = np.uint32(problem.rows[symbol * k + i])
                end = np.uint32(problem.rows[symbol * k + i + 1])
                for entry in range(begin, end):
                    scratch.successors[symbol, np.uint32(problem.columns[entry])] += (
                        state[i] * problem.weights[entry]
                    )
                scratch.work[0] += 4 * (1 + np.int64(end - begin))
    for symbol in range(first, stop):
        scratch.mass[symbol] = _dot(scratch.successors[symbol], problem.unit)
    scratch.work[0] += (stop - first) * (2 * k + 100)


@_compiled
def _best(vectors: Vectors, scratch: Scratch, state: NDArray, mass: float) -> int:
    """The vector that is highest at a state of this mass; the newest, among equals."""
    count, scores = vectors.size[0], scratch.scores
    for n in range(count):
        scores[n] = 0.0
    for i in range(len(state)):
        weight, row = state[i], vectors.by_state[i]
        if abs(weight) > _SMALL * mass:
            for n in range(count):
                scores[n] += weight * row[n]
            scratch.work[0] += count
    best, highest = 0, scores[0]
    for n in range(1, count):
        if scores[n] >= highest:
            best, highest = n, scores[n]
    scratch.work[0] += 4 * count
    return best


@_compiled
def _draw(mass: NDArray, first: int, stop: int, uniform: float, negligible: float) -> int:
    """A possible symbol, in proportion to its probability; −1 if there is none."""
    whole, drawn = 0.0, -1
    for symbol in range(first, stop):
        if mass[symbol] > negligible:
            whole += mass[symbol]
    left = uniform * whole
    for symbol in range(first, stop):
        if mass[symbol] > negligible and left >= 0:
            left, drawn = left - mass[symbol], symbol
    return drawn


@_compiled
def _dot(left: NDArray, right: NDArray) -> float:
    result = 0.0
    for i in range(len(left)):
        result += left[i] * right[i]
    return result
