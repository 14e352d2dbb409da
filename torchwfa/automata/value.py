"""The theorem as a module."""

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from torchwfa import functional
from torchwfa.automata.wfa import WFA
from torchwfa.checks import check_discount


class ValueHead(nn.Module):
    """Sums an automaton's discounted future: with ω in place of τ, it computes Σ_z γ^|z| f(hz)."""

    def __init__(self, gamma: float) -> None:
        super().__init__()
        self.gamma = check_discount(gamma)

    def forward(self, wfa: WFA) -> Tensor:
        """ω = (I − γM)⁻¹τ, shaped like τ. Raises ValueError if ρ(γM) ≥ 1."""
        return functional.value(wfa.M[None], wfa.tau, self.gamma)

    def penalty(self, wfa: WFA) -> Tensor:
        """A scalar loss that keeps ρ(γM) below 1: zero well inside, with a finite gradient everywhere."""
        return functional.penalty(wfa.M[None], self.gamma)

    def extra_repr(self) -> str:
        return f"gamma={self.gamma}"


def discounted_value(M: NDArray, tau: NDArray, gamma: float) -> NDArray:
    """The ValueHead's ω, for arrays: M [k, k], and τ [k] or [k, outputs]."""
    return functional.value(torch.tensor(M)[None], torch.tensor(tau), gamma).numpy()
