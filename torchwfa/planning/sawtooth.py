"""The upper bound's inner loops: heuristic search value iteration (Smith and Simmons, 2005).

The optimal value is convex, so it lies below any interpolation of states whose values are bounded.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from torchwfa.kernels.jit import helper, kernel
from torchwfa.planning.backups import (
    FAST,
    SPELL,
    Problem,
    Scratch,
    Vectors,
    backup,
    choose,
    dot,
    expand,
    scale,
)


class Teeth(NamedTuple):
    informed: NDArray  # [actions, k]: the greatest of these vectors is one bound
    corners: NDArray  # [k]: a bound for each state, were it known
    begins: NDArray  # [capacity + 1]: where each point's entries begin
    columns: NDArray  # [entries]; a point's largest comes first
    weights: NDArray  # [entries]
    drops: NDArray  # [capacity]: how far each point's bound lies below the corners' plane; at most 0
    size: NDArray  # [1]
    bounds: NDArray  # scratch, [symbols]: that of each successor


@kernel(fastmath=FAST)
def bound(teeth: Teeth, state: NDArray, work: NDArray) -> float:
    """No policy earns more from this state [k], which need not be normalised."""
    return _bound(teeth, state, work)


@helper(fastmath=FAST)
def _bound(teeth: Teeth, state: NDArray, work: NDArray) -> float:
    informed = -np.inf
    for vector in teeth.informed:
        informed = max(informed, dot(state, vector))
    plane = dot(state, teeth.corners)
    return plane + _drop(teeth, state, min(informed - plane, 0.0), work)[0]


@kernel(fastmath=FAST)
def trial(
    problem: Problem,
    vectors: Vectors,
    teeth: Teeth,
    scratch: Scratch,
    start: NDArray,
    gap: float,
    tolerance: float,
) -> None:
    """Follow the upper bound to where the bounds differ most, until they are within `gap`; then tighten both.

    There must be room for as many more vectors as the path has rows.
    """
    path, depth, width = scratch.path, 1, len(teeth.bounds) // len(problem.rewards)
    scale(path[0], start, 1.0)
    limit = scratch.work[0] + SPELL
    while depth < len(path) and scratch.work[0] < limit:
        action, gap = _tighten(problem, teeth, scratch, path[depth - 1]), gap / problem.gamma
        choose(problem, vectors, scratch, action * width, (action + 1) * width)
        widest, most = -1, 0.0
        for symbol in range(action * width, (action + 1) * width):
            if scratch.choice[symbol] >= 0:
                lower = dot(scratch.states[symbol], vectors.values[scratch.choice[symbol]])
                excess = teeth.bounds[symbol] - lower - scratch.mass[symbol] * gap
                if excess > most:
                    widest, most = symbol, excess
        if widest < 0:
            break
        scale(path[depth], scratch.states[widest], 1 / scratch.mass[widest])
        depth += 1
    for t in range(depth - 1, -1, -1):
        _tighten(problem, teeth, scratch, path[t])
        backup(problem, vectors, scratch, path[t], tolerance)


@kernel(fastmath=FAST)
def tighten_corner(problem: Problem, teeth: Teeth, scratch: Scratch, corner: int) -> None:
    state = scratch.path[0]
    for i in range(len(state)):
        state[i] = i == corner
    fall = max(teeth.corners[corner] - _look_ahead(problem, teeth, scratch, state)[1], 0.0)
    teeth.corners[corner] -= fall
    for point in range(teeth.size[0] if fall else 0):
        for entry in range(teeth.begins[point], teeth.begins[point + 1]):
            if teeth.columns[entry] == corner:
                teeth.drops[point] = min(teeth.drops[point] + fall * teeth.weights[entry], 0.0)
    scratch.work[0] += teeth.begins[teeth.size[0]] if fall else 0


@helper(fastmath=FAST)
def _tighten(problem: Problem, teeth: Teeth, scratch: Scratch, state: NDArray) -> int:
    """Back the bound up at this state, if there is room. Returns the action that looks best."""
    action, value = _look_ahead(problem, teeth, scratch, state)
    drop, new = value - dot(state, teeth.corners), teeth.size[0]
    known, point, share = _drop(teeth, state, 0.0, scratch.work)
    end = teeth.begins[new]
    if drop < known and share > 1 - 1e-12:  # the point is this state, but for rounding
        teeth.drops[point] = drop
    elif drop < known and new < len(teeth.drops) and end + len(state) <= len(teeth.columns):
        for i in range(len(state)):
            if state[i] > 0:
                at = end
                if end > teeth.begins[new] and state[i] > teeth.weights[teeth.begins[new]]:
                    at = teeth.begins[new]
                    teeth.columns[end], teeth.weights[end] = teeth.columns[at], teeth.weights[at]
                teeth.columns[at], teeth.weights[at] = i, state[i]
                end += 1
        teeth.begins[new + 1], teeth.drops[new] = end, drop
        teeth.size[0] += 1
    return action


@helper(fastmath=FAST)
def _look_ahead(problem: Problem, teeth: Teeth, scratch: Scratch, state: NDArray) -> tuple[int, float]:
    """The action whose bound is highest one step ahead, and that bound."""
    num_actions = len(problem.rewards)
    width, best_action, best_value = len(teeth.bounds) // num_actions, 0, -np.inf
    expand(problem, scratch, state, 0, num_actions)
    for action in range(num_actions):
        value = dot(state, problem.rewards[action])
        for symbol in range(action * width, (action + 1) * width):
            if scratch.reached[symbol]:
                teeth.bounds[symbol] = _bound(teeth, scratch.states[symbol], scratch.work)
                value += problem.gamma * teeth.bounds[symbol]
        if value > best_value:
            best_action, best_value = action, value
    return best_action, best_value


@helper(fastmath=FAST)
def _drop(teeth: Teeth, state: NDArray, deepest: float, work: NDArray) -> tuple[float, int, float]:
    """The most that one point pulls the plane down at this state; that point; and its share of the state."""
    found, found_share, reads = -1, 0.0, 0
    for point in range(teeth.size[0] - 1, -1, -1):
        drop, share = teeth.drops[point], 2.0
        for entry in range(teeth.begins[point], teeth.begins[point + 1]):
            reads += 1
            if state[teeth.columns[entry]] < share * teeth.weights[entry]:
                share = state[teeth.columns[entry]] / teeth.weights[entry]
                if share * drop >= deepest:
                    break
        if share * drop < deepest:
            deepest, found, found_share = share * drop, point, share
    work[0] += 2 * reads + 3 * teeth.size[0] + len(state) + 50
    return deepest, found, found_share
