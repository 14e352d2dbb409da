"""The paper's policy: act greedily on the unnormalised Q function."""

import numpy as np
import torch
from numpy.typing import NDArray

from torchwfa.automata.value import ValueHead
from torchwfa.planning.dynamics import Dynamics


def plan_greedy(dynamics: Dynamics, gamma: float) -> tuple[NDArray, NDArray]:
    """Q̃(h, a) = βᵀB_h (R[:, a] + γ Σ_o B_ao ω / Π(a)), as vectors [actions, k] and their actions."""
    with torch.no_grad():
        omega = ValueHead(gamma)(dynamics.summed_wfa()).numpy()
    future = (dynamics.transitions @ omega).reshape(dynamics.num_actions, -1)
    return dynamics.rewards.T + gamma * future, np.arange(dynamics.num_actions)
