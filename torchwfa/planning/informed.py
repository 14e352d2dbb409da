"""Values that an agent could earn if it were told more than it sees. They bound its own from above."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.sparse.linalg import spsolve

from torchwfa.models.operators import Operators

_MOST_IMPROVEMENTS = 50


def qmdp(operators: Operators, gamma: float) -> NDArray:
    """QMDP: Q [actions, k] if the state were seen, by policy iteration; from above, if that is cut short."""
    k, rewards = operators.num_states, operators.rewards.T
    states, policy = np.arange(k), rewards.argmax(axis=0)
    for _ in range(_MOST_IMPROVEMENTS):
        step = sparse.eye_array(k) - gamma * operators.transitions[policy * k + states]
        value = spsolve(step.tocsc(), rewards[policy, states])
        q = rewards + gamma * (operators.transitions @ value).reshape(rewards.shape)
        policy, residual = q.argmax(axis=0), max((q - value).max(), 0)
        if residual <= 1e-10 * np.abs(value).max():
            break
    return q + gamma * residual / (1 - gamma)


def informed_values(operators: Operators, gamma: float) -> Iterator[NDArray]:
    """Ever tighter Q [actions, k] if the state were seen one step late: Hauskrecht's fast informed bound."""
    q, k = qmdp(operators, gamma), operators.num_states
    rows = np.flatnonzero(np.diff(operators.B.indptr))
    steps, pair = operators.B[rows], rows // (operators.num_observations * k) * k + rows % k
    while True:
        yield q
        future = np.bincount(pair, (steps @ q.T).max(axis=1), minlength=q.size).reshape(q.shape)
        before, q = q, operators.rewards.T + gamma * future
        if np.abs(before - q).max() <= 1e-4 * (1 - gamma) * np.ptp(q) + 1e-12 * np.abs(q).max():
            return
