"""The paper's policy: act greedily on the unnormalised Q function."""

import numpy as np
from numpy.typing import NDArray

from torchwfa.automata.value import discounted_value
from torchwfa.models.operators import Operators


def uniform_q(operators: Operators, gamma: float) -> NDArray:
    """Q̃(h, a) = βᵀB_h (R[:, a] + γ Σ_o B_ao ω / Π(a)) for the uniform Π, as alpha vectors [actions, k]."""
    uniform = np.full(operators.rewards.shape, 1 / operators.num_actions)
    omega = discounted_value(operators.under(uniform), operators.rewards.mean(axis=1), gamma)
    return operators.rewards.T + gamma * (operators.transitions @ omega).reshape(operators.num_actions, -1)
