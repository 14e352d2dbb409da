"""Point-based value iteration, along trials from the start."""

import itertools
import math
import time

import numpy as np
from numpy.typing import NDArray

from torchwfa.kernels.sparse import parts
from torchwfa.planning import backups
from torchwfa.planning.dynamics import Dynamics
from torchwfa.planning.greedy import plan_greedy

# Trials take turns at these chances of a random action: to refine the policy, and to find a better one.
_EXPLORATION = (0.0, 0.1, 0.03, 0.3, 0.0, 1.0, 0.1, 0.5)
_FIRST_ROUND, _LONGEST_ROUND = 16, 256
_MAX_DEPTH = 500
_MAX_VECTOR_CELLS = 2**23


def plan_point_based(
    dynamics: Dynamics, gamma: float, *, seed: int, seconds: float = math.inf, work: float = math.inf
) -> tuple[NDArray, NDArray]:
    """The values [vectors, k] and first actions [vectors] of plans that are good from the start.

    Stops when a whole round of trials gains next to nothing, after `seconds`, or after `work`
    multiplications. Only the limit on seconds can make two runs differ.
    """
    rng = np.random.default_rng(seed)
    depth = min(_MAX_DEPTH, 2 + int(math.log(0.02) / math.log(max(gamma, 0.5))))
    problem = _problem(dynamics, gamma)
    greedy = plan_greedy(dynamics, gamma)
    vectors = _vectors(*greedy, spare=2 * depth)
    symbols, k = dynamics.num_actions * dynamics.num_observations, dynamics.num_states
    scratch = backups.Scratch(
        np.zeros((symbols, k)), np.zeros(symbols), np.zeros(symbols, dtype=np.int64),
        np.zeros(len(vectors.values)), np.zeros((depth, k)), np.zeros(1),
    )  # fmt: skip
    starts, chances = _starts(dynamics)
    # One backup, so that compiling is done before the clock runs.
    backups.trial(problem, vectors, scratch, starts[0], np.zeros((1, 2)), 0.0)
    deadline = time.monotonic() + seconds

    for round_number in itertools.count():
        trials = min(_FIRST_ROUND << round_number, _LONGEST_ROUND)
        tolerance, gain = _tolerance(vectors, starts, dynamics), 0.0
        vectors.used[:] = False
        for exploration in itertools.islice(itertools.cycle(_EXPLORATION), trials):
            if time.monotonic() > deadline or scratch.work[0] > work:
                return _plans(vectors, *greedy)
            _make_room(vectors, depth)
            draws = rng.random((depth, 2))
            draws[:, 0] = np.minimum(draws[:, 0] / exploration, 1) if exploration else 1
            start = starts[rng.choice(len(starts), p=chances)]
            gain += backups.trial(problem, vectors, scratch, start, draws, (1 - gamma) * tolerance)
        _keep(vectors, vectors.used)
        if trials == _LONGEST_ROUND and gain / trials <= tolerance:
            break
    return _plans(vectors, *greedy)


def _problem(dynamics: Dynamics, gamma: float) -> backups.Problem:
    ceiling = max(float(dynamics.reward_range[1]), 0) / (1 - gamma) if dynamics.signed else math.inf
    rewards = np.ascontiguousarray(dynamics.rewards.T)
    return backups.Problem(
        *parts(dynamics.operators), rewards, dynamics.unit, gamma, dynamics.negligible, ceiling
    )


def _vectors(values: NDArray, actions: NDArray, spare: int) -> backups.Vectors:
    count, k = values.shape
    capacity = count + spare + min(20_000, _MAX_VECTOR_CELLS // k)
    vectors = backups.Vectors(
        np.zeros((capacity, k)), np.zeros((k, capacity)), np.zeros(capacity, dtype=np.int64),
        np.zeros(capacity, dtype=bool), np.array([count]),
    )  # fmt: skip
    vectors.values[:count], vectors.by_state[:, :count], vectors.actions[:count] = values, values.T, actions
    return vectors


def _starts(dynamics: Dynamics) -> tuple[NDArray, NDArray]:
    """The states [n, k] that an episode can begin in, and how often to begin a trial in each [n]."""
    mass = dynamics.starts @ dynamics.unit
    possible = mass > dynamics.negligible
    return dynamics.starts[possible] / mass[possible, None], mass[possible] / mass[possible].sum()


def _tolerance(vectors: backups.Vectors, starts: NDArray, dynamics: Dynamics) -> float:
    """The gain in value that is worth having. Precision is cheap while the vectors are few."""
    count = vectors.size[0]
    value = (vectors.values[:count] @ starts[-1]).max()
    spread = np.ptp(dynamics.reward_range) or abs(value) or 1.0
    return float(min(1e-4, 1e-9 * count**2) * (min(abs(value), spread) + 0.01 * spread))


def _make_room(vectors: backups.Vectors, needed: int) -> None:
    """If the store is nearly full, drop its older half, the unused vectors first."""
    count = vectors.size[0]
    if count + needed > len(vectors.values):
        kept = np.zeros(count, dtype=bool)
        kept[np.argsort(vectors.used[:count], kind="stable")[count // 2 :]] = True
        _keep(vectors, kept)


def _keep(vectors: backups.Vectors, wanted: NDArray) -> None:
    kept = np.flatnonzero(wanted[: vectors.size[0]])
    for field in (vectors.values, vectors.by_state.T, vectors.actions, vectors.used):
        field[: len(kept)] = field[kept]
    vectors.size[0] = len(kept)


def _plans(vectors: backups.Vectors, greedy: NDArray, greedy_actions: NDArray) -> tuple[NDArray, NDArray]:
    """Newest first, so that the best-informed plan wins a tie; the greedy ones serve where no trial went."""
    newest_first = slice(vectors.size[0] - 1, None, -1)
    values, actions = vectors.values[newest_first], vectors.actions[newest_first]
    return np.concatenate([values, greedy]), np.concatenate([actions, greedy_actions])
