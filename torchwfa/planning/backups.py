"""The lower bound's inner loops, compiled by numba: point-based backups of alpha vectors."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from torchwfa.kernels.jit import helper, kernel
from torchwfa.kernels.simd import above, load, store

FAST = {"contract", "reassoc"}

BLOCK = 64
SPELL = 3e7
"""After this much work, compiled code heads back to its caller, which has a time to keep to."""
# Entries this small, next to a state's mass, are skipped while *choosing*; values are computed in full.
_SMALL = 1e-5


class Problem(NamedTuple):
    rows: NDArray  # [actions · k + 1]: where the outcomes of each action in each state begin
    observations: NDArray  # [outcomes]
    columns: NDArray  # [outcomes]: the next state
    weights: NDArray  # [outcomes]
    rewards: NDArray  # [actions, k], less the penalties
    penalties: NDArray  # [actions, k]
    unit: NDArray  # [k]
    gamma: float
    negligible: float
    ceiling: float  # no true value is higher


class Vectors(NamedTuple):
    """A value function, max over i < size of b · values[i]."""

    values: NDArray  # [capacity, k]
    penalised: NDArray  # [capacity, k]: what the penalties take from them; no rows, if there are none
    blocks: NDArray  # [capacity / BLOCK, k, BLOCK], float32: values − origin, laid out for choosing
    origin: NDArray  # [k]: what they share, which would only cost float32 its precision
    actions: NDArray  # [capacity]: each vector's action
    used: NDArray  # [capacity]: whether it has been best anywhere since this was last cleared
    size: NDArray  # [1]


class Scratch(NamedTuple):
    """A row for each symbol's successor of one state; and a last one for that state itself."""

    states: NDArray  # [rows, k], unnormalised
    reached: NDArray  # [rows]: whether it is anything but zeros
    mass: NDArray  # [rows]
    live: NDArray  # [rows, k]: the entries that matter in choosing,
    weights: NDArray  # [rows, k]: their values,
    sizes: NDArray  # [rows]: and their number
    choice: NDArray  # [rows]: the best vector
    score: NDArray  # [rows]
    lanes: NDArray  # [BLOCK]
    path: NDArray  # [depth, k]
    work: NDArray  # [1]: roughly, nanoseconds so far; a clock that is the same on every run


@kernel(fastmath=FAST)
def walk(problem: Problem, vectors: Vectors, scratch: Scratch, start: NDArray, draws: NDArray) -> int:
    """Fill the path with the states met from `start` [k], and return their number.

    draws: [depth, 2]. A first number below 1 forces that fraction of the actions; the second, in [0, 1),
    draws the observation. Other actions are the vectors' own.
    """
    num_actions, own = len(problem.rewards), len(scratch.mass) - 1
    path, depth, width = scratch.path, 1, own // num_actions
    scale(path[0], start, 1.0)
    while depth < len(draws):
        action = int(draws[depth, 0] * num_actions)
        if action >= num_actions:
            _hold(scratch, path[depth - 1])
            choose(problem, vectors, scratch, own, own + 1)
            action = vectors.actions[scratch.choice[own]]
        expand(problem, scratch, path[depth - 1], action, action + 1)
        symbol = _draw(
            scratch.mass, action * width, (action + 1) * width, draws[depth, 1], problem.negligible
        )
        if symbol < 0:
            break
        scale(path[depth], scratch.states[symbol], 1 / scratch.mass[symbol])
        depth += 1
    return depth


@kernel(fastmath=FAST)
def retrace(
    problem: Problem, vectors: Vectors, scratch: Scratch, depth: int, gain: float, tolerance: float
) -> tuple[int, float]:
    """Back up the path's first `depth` states, last first, for one spell of work.

    Returns how many are left, and the discounted gain so far. There must be room for as many more vectors.
    """
    limit = scratch.work[0] + SPELL
    while depth and scratch.work[0] < limit:
        depth -= 1
        gain = backup(problem, vectors, scratch, scratch.path[depth], tolerance) + problem.gamma * gain
    return depth, gain


@helper(fastmath=FAST)
def backup(problem: Problem, vectors: Vectors, scratch: Scratch, state: NDArray, tolerance: float) -> float:
    """Add the best one-step extension of the vectors, if it gains at this state. Returns the gain."""
    (num_actions, k), own = problem.rewards.shape, len(scratch.mass) - 1
    width, choice = own // num_actions, scratch.choice
    _hold(scratch, state)
    expand(problem, scratch, state, 0, num_actions)
    choose(problem, vectors, scratch, 0, own + 1)
    best_action, best_value = 0, -np.inf
    for action in range(num_actions):
        value = dot(state, problem.rewards[action])
        for symbol in range(action * width, (action + 1) * width):
            if choice[symbol] < 0:
                choice[symbol] = choice[own]
            if scratch.reached[symbol]:
                value += problem.gamma * dot(scratch.states[symbol], vectors.values[choice[symbol]])
        if value > best_value:
            best_action, best_value = action, value

    gain = best_value - dot(state, vectors.values[choice[own]])
    if not (gain > tolerance and best_value <= problem.ceiling):
        vectors.used[choice[own]] = True
        return 0.0
    new, following = vectors.size[0], choice[best_action * width : (best_action + 1) * width]
    for i in range(k):
        future, row = 0.0, best_action * k + i
        for entry in range(problem.rows[row], problem.rows[row + 1]):
            successor = np.uint32(following[problem.observations[entry]])
            future += problem.weights[entry] * vectors.values[successor, problem.columns[entry]]
        vectors.values[new, i] = problem.rewards[best_action, i] + problem.gamma * future
        vectors.blocks[new // BLOCK, i, new % BLOCK] = vectors.values[new, i] - vectors.origin[i]
    for i in range(k if len(vectors.penalised) else 0):
        future, row = 0.0, best_action * k + i
        for entry in range(problem.rows[row], problem.rows[row + 1]):
            successor = np.uint32(following[problem.observations[entry]])
            future += problem.weights[entry] * vectors.penalised[successor, problem.columns[entry]]
        vectors.penalised[new, i] = problem.penalties[best_action, i] + problem.gamma * future
    for successor in following:
        vectors.used[successor] = True
    vectors.actions[new], vectors.used[new] = best_action, True
    vectors.size[0] += 1
    scratch.work[0] += 8 * k + 2 * len(problem.weights) / num_actions
    return gain


@helper(fastmath=FAST)
def expand(problem: Problem, scratch: Scratch, state: NDArray, first: int, stop: int) -> None:
    """state · B_ao and its probability, for the actions from `first` to `stop`."""
    num_actions, k = problem.rewards.shape
    width, work = (len(scratch.mass) - 1) // num_actions, 0.0
    for action in range(first, stop):
        own = slice(action * width, (action + 1) * width)
        states, reached, mass = scratch.states[own], scratch.reached[own], scratch.mass[own]
        for seen in range(width):
            if reached[seen]:
                scale(states[seen], state, 0.0)
            reached[seen] = False
        for i in range(k):
            if state[i] != 0:
                begin, end = problem.rows[action * k + i], problem.rows[action * k + i + 1]
                for entry in range(begin, end):
                    states[problem.observations[entry], problem.columns[entry]] += (
                        state[i] * problem.weights[entry]
                    )
                    reached[problem.observations[entry]] = True
                work += 5 + 1.5 * np.int64(end - begin)
        for seen in range(width):
            mass[seen] = dot(states[seen], problem.unit) if reached[seen] else 0.0
            work += 3 + reached[seen] * (20 + k / 2)
    scratch.work[0] += work + (stop - first) * k


@helper(fastmath=FAST)
def choose(problem: Problem, vectors: Vectors, scratch: Scratch, first: int, stop: int) -> None:
    """The best vector for each of these rows, the newest among equals; −1 for a row that cannot occur."""
    k, size, blocks = len(problem.unit), vectors.size[0], vectors.blocks
    for row in range(first, stop):
        scratch.choice[row], scratch.score[row], count = -1, -np.inf, 0
        if scratch.mass[row] > problem.negligible:
            inverse = 1 / scratch.mass[row]
            for i in range(k):
                weight = scratch.states[row, i] * inverse
                scratch.live[row, count], scratch.weights[row, count] = i, weight
                count += abs(weight) > _SMALL
            scratch.work[0] += 2 * k + (size / BLOCK + 1) * (10 + 1.5 * count) + 100
        scratch.sizes[row] = count
    # One block stays in the cache while every row is scored against it.
    for block in range((size - 1) // BLOCK, -1, -1):
        at = block * k * BLOCK
        for row in range(first, stop):
            if scratch.sizes[row] == 0:
                continue
            scores = load(blocks, at + scratch.live[row, 0] * BLOCK, BLOCK) * scratch.weights[row, 0]
            for n in range(1, scratch.sizes[row]):
                scores = (
                    scores + load(blocks, at + scratch.live[row, n] * BLOCK, BLOCK) * scratch.weights[row, n]
                )
            if above(scores, scratch.score[row]):
                store(scratch.lanes, 0, scores)
                best, highest = scratch.choice[row], scratch.score[row]
                for lane in range(min(BLOCK, size - block * BLOCK) - 1, -1, -1):
                    if scratch.lanes[lane] > highest:
                        best, highest = block * BLOCK + lane, scratch.lanes[lane]
                scratch.choice[row], scratch.score[row] = best, highest


@helper(fastmath=FAST)
def _hold(scratch: Scratch, state: NDArray) -> None:
    scale(scratch.states[-1], state, 1.0)
    scratch.mass[-1] = 1.0


@helper(fastmath=FAST)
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


@helper(fastmath=FAST)
def scale(target: NDArray, source: NDArray, factor: float) -> None:
    for i in range(len(source)):
        target[i] = source[i] * factor


@helper(fastmath=FAST)
def dot(left: NDArray, right: NDArray) -> float:
    result = 0.0
    for i in range(len(left)):
        result += left[i] * right[i]
    return result
