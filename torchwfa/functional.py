"""The automaton's maths as pure functions, for weights that another network computes.

Shapes: beta [k], or [batch, k] for a start per string; B [symbols, k, k]; tau [k] or [k, outputs];
x [batch, time] integers; lengths [batch] integers, past which x may hold anything.
"""

import math

import torch
from torch import Tensor

from torchwfa import kernels
from torchwfa.checks import check_discount

__all__ = ["forward", "penalty", "scan", "slog", "value"]

_SQUARINGS = 10


class DivergenceError(ValueError):
    """ρ(γM) ≥ 1, so the automaton has no discounted value."""


def scan(beta: Tensor, B: Tensor, x: Tensor, lengths: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """States [batch, time + 1, k] and log scales [batch, time + 1] of every prefix.

    βᵀB_x₁…B_xₜ = states[:, t] · exp(log_scale[:, t]). A state has L1 norm 1, or is 0.
    Padding repeats the last state.
    """
    states, log_scale = kernels.scan(beta, B, x, lengths, every_step=True)
    return states, log_scale.to(B.dtype)


def forward(beta: Tensor, B: Tensor, tau: Tensor, x: Tensor, lengths: Tensor | None = None) -> Tensor:
    """f(x) = βᵀB_x₁…B_xₙτ, [batch] or [batch, outputs]. Use `slog` where that is too small or large."""
    scaled, log_scale = _scaled_output(beta, B, tau, x, lengths)
    # Two finite halves: 0 · exp(huge) must be 0, not NaN.
    half = (log_scale / 2).clamp(max=math.log(torch.finfo(log_scale.dtype).max) - 1).exp()
    return (scaled * half * half).to(B.dtype)


def slog(
    beta: Tensor, B: Tensor, tau: Tensor, x: Tensor, lengths: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The sign and log |f(x)|, each [batch] or [batch, outputs]. Zero gives (0, −inf), with no gradient."""
    scaled, log_scale = _scaled_output(beta, B, tau, x, lengths)
    zero = scaled == 0
    log_abs = torch.where(zero, 1, scaled).abs().log() + log_scale
    return scaled.detach().sign(), log_abs.masked_fill(zero, -math.inf).to(B.dtype)


def value(B: Tensor, tau: Tensor, gamma: float) -> Tensor:
    """The theorem: ω = (I − γM)⁻¹τ with M = Σ_σ B_σ, so that βᵀB_hω = Σ_z γ^|z| f(hz). Shaped like tau."""
    step = _discounted_step(B, gamma)
    _check_tau(tau, B)
    _check_convergence(step.detach())
    return torch.linalg.solve(torch.eye(len(step), dtype=B.dtype, device=B.device) - step, tau)


def penalty(B: Tensor, gamma: float) -> Tensor:
    """A scalar that is 0 while ρ(γM) stays below halfway from γ to 1, and grows as a square past that.

    A process's own automaton has ρ(M) ≤ 1, so it is not penalised.
    """
    excess = _radius_bound(_discounted_step(B, gamma)) - (1 + gamma) / 2
    return (excess.relu() / (1 - gamma)).square()


def _scaled_output(
    beta: Tensor, B: Tensor, tau: Tensor, x: Tensor, lengths: Tensor | None
) -> tuple[Tensor, Tensor]:
    """f(x) as a factor [batch] or [batch, outputs], and a log scale that broadcasts against it."""
    state, log_scale = kernels.scan(beta, B, x, lengths, every_step=False)
    _check_tau(tau, B)
    return state @ tau, log_scale if tau.ndim == 1 else log_scale[:, None]


def _discounted_step(B: Tensor, gamma: float) -> Tensor:
    """γM, [k, k]."""
    kernels.check_matrices(B)
    step = check_discount(gamma) * B.sum(dim=0)
    if not step.isfinite().all():  # eigvals would crash the process
        raise ValueError("B holds NaN or infinity")
    return step


def _radius_bound(matrix: Tensor) -> Tensor:
    """‖Aⁿ‖^(1/n) ≥ ρ(A) for n = 1024, which is smooth where eigenvalues are not. [k, k] → scalar.

    The norm is the largest absolute row sum, so the bound is exact for a stochastic matrix.
    """
    log_bound = matrix.new_zeros(())
    for squarings in range(_SQUARINGS + 1):
        norm = matrix.abs().sum(dim=1).amax()
        if norm < torch.finfo(norm.dtype).tiny ** 0.5:  # nilpotent, and 1/norm² would overflow
            return norm * 0
        log_bound = log_bound + norm.log() / 2**squarings
        matrix = matrix / norm
        matrix = matrix @ matrix
    return log_bound.exp()


def _check_convergence(step: Tensor) -> None:
    # Within rounding of 1, the solve returns noise.
    limit = 1 - 4 * torch.finfo(step.dtype).eps
    if step.abs().sum(dim=1).amax() < limit:  # a norm can accept a matrix, but never refuse one
        return
    radius = float(torch.linalg.eigvals(step.cpu().double()).abs().max())
    if radius >= limit:
        raise DivergenceError(
            f"the discounted series diverges: the spectral radius of γM is {radius:.6g}, and must be "
            "below 1. Lower gamma, or train with ValueHead.penalty. For control, B must include "
            "the policy's probability of each action"
        )


def _check_tau(tau: Tensor, B: Tensor) -> None:
    if tau.ndim not in (1, 2) or len(tau) != B.shape[1]:
        raise ValueError(f"tau must have shape [k] or [k, outputs], k = {B.shape[1]}; got {list(tau.shape)}")
    kernels.check_matches("tau", tau, B)
    if not tau.isfinite().all():
        raise ValueError("tau holds NaN or infinity")
