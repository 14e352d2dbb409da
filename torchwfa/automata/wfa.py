"""The weighted finite automaton as a layer."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from torchwfa import functional, kernels
from torchwfa.checks import check_cells, check_count


class WFA(nn.Module):
    """f(σ₁…σₙ) = βᵀ B_σ₁ ⋯ B_σₙ τ, with free, signed weights.

    Attributes:
        beta: [k]
        B: [symbols, k, k]
        tau: [k], or [k, outputs] if `num_outputs` is given
    """

    beta: Tensor
    B: Tensor
    tau: Tensor

    def __init__(
        self,
        num_symbols: int,
        num_states: int,
        num_outputs: int | None = None,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        k = check_count("num_states", num_states)
        check_cells("B", check_count("num_symbols", num_symbols), k, k)
        outputs = () if num_outputs is None else (check_count("num_outputs", num_outputs),)
        check_cells("tau", k, *outputs)
        self.beta = nn.Parameter(torch.empty(k, device=device, dtype=dtype))
        self.B = nn.Parameter(torch.empty(num_symbols, k, k, device=device, dtype=dtype))
        self.tau = nn.Parameter(torch.empty(k, *outputs, device=device, dtype=dtype))
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Start near the identity, so that a prefix is remembered, and with ρ(M) ≈ 1, so that ω exists."""
        num_symbols, k, _ = self.B.shape
        self.beta.normal_(std=k**-0.5)
        self.tau.normal_(std=k**-0.5)
        self.B.normal_(std=0.3 * k**-0.5)
        self.B -= self.B.mean(dim=0)
        self.B.diagonal(dim1=1, dim2=2).add_(1)
        self.B /= num_symbols

    @staticmethod
    def from_tensors(beta: Tensor, B: Tensor, tau: Tensor) -> WFA:
        """Copy β [k], B [symbols, k, k] and τ [k] or [k, outputs] into a new layer of the same dtype."""
        weights = {"beta": torch.as_tensor(beta), "B": torch.as_tensor(B), "tau": torch.as_tensor(tau)}
        beta, B, tau = weights.values()
        kernels.check_matrices(B)
        num_symbols, k, _ = B.shape
        if beta.shape != (k,) or tau.shape[:1] != (k,) or tau.ndim > 2:
            raise ValueError(
                f"B has {k} states, so beta must have shape [{k}] and tau [{k}] or [{k}, outputs]; "
                f"got {list(beta.shape)} and {list(tau.shape)}"
            )
        # Built on the meta device, so that copying draws no random numbers.
        wfa = WFA(num_symbols, k, tau.shape[1] if tau.ndim == 2 else None, device="meta")
        for name, weight in weights.items():
            kernels.check_matches(name, weight, B)
            if not weight.isfinite().all():
                raise ValueError(f"{name} holds NaN or infinity")
            setattr(wfa, name, nn.Parameter(weight.detach().clone(memory_format=torch.contiguous_format)))
        return wfa

    @property
    def num_symbols(self) -> int:
        return len(self.B)

    @property
    def num_states(self) -> int:
        return len(self.beta)

    def forward(self, x: Tensor, lengths: Tensor | None = None) -> Tensor:
        """x [batch, time] integers, lengths [batch] → f(x), [batch] or [batch, outputs]."""
        return functional.forward(self.beta, self.B, self.tau, x, lengths)

    def slog(self, x: Tensor, lengths: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The sign and log |f(x)|, shaped like `forward`, for strings of any length."""
        return functional.slog(self.beta, self.B, self.tau, x, lengths)

    def scan(self, x: Tensor, lengths: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Each prefix's state [batch, time + 1, k], at L1 norm 1, and its log scale [batch, time + 1]."""
        return functional.scan(self.beta, self.B, x, lengths)

    def extra_repr(self) -> str:
        outputs = f", num_outputs={self.tau.shape[1]}" if self.tau.ndim == 2 else ""
        return f"num_symbols={self.num_symbols}, num_states={self.num_states}{outputs}"
