"""The automaton's maths as pure functions, for weights that another network computes.

Shapes: beta [k], or [batch, k] for a start per string; B [symbols, k, k]; tau [k] or [k, outputs].
x is [batch, time] integers; or [batch, time, symbols] floats, for B(x) = Σᵢ xᵢ Bᵢ; or either, packed.
lengths [batch] are integers, past which x may hold anything. A `state` from `advance` takes beta's place.
"""

import math

import torch
from torch import Tensor

from torchwfa import kernels
from torchwfa.checks import check_discount
from torchwfa.kernels import direct, guards, shapes
from torchwfa.kernels.precision import raised, result_dtype, without_autocast
from torchwfa.kernels.shapes import State, Strings

__all__ = ["advance", "forward", "penalty", "scan", "slog", "value"]

_SQUARINGS = 10


class DivergenceError(ValueError):
    """ρ(γM) ≥ 1, so the automaton has no discounted value."""

    def __init__(self, message: str) -> None:
        super().__init__(message)


def scan(
    beta: Tensor, B: Tensor, x: Strings, lengths: Tensor | None = None,
    *, state: State | None = None, backend: str = "auto",
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """States [batch, time + 1, k] and log scales [batch, time + 1] of every prefix.

    βᵀB_x₁…B_xₜ = states[:, t] · exp(log_scale[:, t]). A state has L1 norm 1, or is 0.
    Padding repeats the last state.
    """
    with without_autocast(B):
        states, log_scale = _run(beta, B, x, lengths, state, backend, every_step=True)
    return states.to(result_dtype(B)), log_scale.to(result_dtype(B))


def advance(
    beta: Tensor, B: Tensor, x: Strings, lengths: Tensor | None = None,
    *, state: State | None = None, backend: str = "auto",
) -> State:  # fmt: skip
    """The state after x, to go on from. Its log scale is float64, so that a long stream does not drift."""
    with without_autocast(B):
        last, log_scale = _run(beta, B, x, lengths, state, backend, every_step=False)
    return last.to(result_dtype(B)), log_scale


def forward(
    beta: Tensor, B: Tensor, tau: Tensor, x: Strings, lengths: Tensor | None = None,
    *, state: State | None = None, backend: str = "auto",
) -> Tensor:  # fmt: skip
    """f(x) = βᵀB_x₁…B_xₙτ, [batch] or [batch, outputs]. Use `slog` where that is too small or large."""
    scaled, log_scale, dtype = _scaled_output(beta, B, tau, x, lengths, state, backend)
    # Two finite halves: 0 · exp(huge) must be 0, not NaN.
    half = (log_scale / 2).clamp(max=math.log(torch.finfo(log_scale.dtype).max) - 1).exp()
    return (scaled * half * half).to(dtype)


def slog(
    beta: Tensor, B: Tensor, tau: Tensor, x: Strings, lengths: Tensor | None = None,
    *, state: State | None = None, backend: str = "auto",
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The sign and log |f(x)|, each [batch] or [batch, outputs]. Zero gives (0, −inf), with no gradient."""
    if state is None and backend == "auto":
        return direct.slog(beta, B, tau, x, lengths, _slog)
    return _slog(beta, B, tau, x, lengths, state, backend)


def value(B: Tensor, tau: Tensor, gamma: float) -> Tensor:
    """The theorem: ω = (I − γM)⁻¹τ with M = Σ_σ B_σ, so that βᵀB_hω = Σ_z γ^|z| f(hz). Shaped like tau."""
    with without_autocast(B):
        step = _convergent(_discounted_step(raised(B), gamma))
        omega = neumann_sum(step, _checked_tau(raised(tau), step[None]))
    return omega.to(result_dtype(B))


def neumann_sum(step: Tensor, tau: Tensor) -> Tensor:
    """Σₙ stepⁿ τ = (I − step)⁻¹τ, for a step [k, k] whose spectral radius is known to be below 1."""
    identity = torch.eye(step.shape[0], dtype=step.dtype, device=step.device)
    return torch.linalg.solve(identity - step, tau)


def penalty(B: Tensor, gamma: float) -> Tensor:
    """A scalar that is 0 while ρ(γM) stays below halfway from γ to 1, and grows as a square past that.

    A process's own automaton has ρ(M) ≤ 1, so it is not penalised.
    """
    with without_autocast(B):
        excess = _radius_bound(_discounted_step(raised(B), gamma)) - (1 + gamma) / 2
    return (excess.relu() / (1 - gamma)).square().to(result_dtype(B))


def _run(
    beta: Tensor, B: Tensor, x: Strings, lengths: Tensor | None,
    state: State | None, backend: str, *, every_step: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    (x, lengths), B = shapes.unpacked(x, lengths), raised(B)
    start = raised(beta if state is None else shapes.checked_state(state, beta.shape[-1])[0])
    states, log_scale = kernels.scan(start, B, raised(x), lengths, every_step=every_step, backend=backend)
    if state is None:
        return states, log_scale
    carried = guards.finite(state[1], "the state's log scale holds NaN or infinity")
    return states, log_scale + (carried[:, None] if every_step else carried)


def _slog(
    beta: Tensor, B: Tensor, tau: Tensor, x: Strings, lengths: Tensor | None,
    state: State | None = None, backend: str = "auto",
) -> tuple[Tensor, Tensor]:  # fmt: skip
    scaled, log_scale, dtype = _scaled_output(beta, B, tau, x, lengths, state, backend)
    zero = scaled == 0
    log_abs = torch.where(zero, 1, scaled).abs().log() + log_scale
    return scaled.detach().sign().to(dtype), log_abs.masked_fill(zero, -math.inf).to(dtype)


def _scaled_output(
    beta: Tensor, B: Tensor, tau: Tensor, x: Strings, lengths: Tensor | None,
    state: State | None, backend: str,
) -> tuple[Tensor, Tensor, torch.dtype]:  # fmt: skip
    """f(x) as a factor [batch] or [batch, outputs] and a log scale that broadcasts against it; its dtype."""
    with without_autocast(B):
        last, log_scale = _run(beta, B, x, lengths, state, backend, every_step=False)
        scaled = last @ _checked_tau(raised(tau), raised(B))
    return scaled, log_scale if tau.ndim == 1 else log_scale[:, None], result_dtype(B)


def _discounted_step(B: Tensor, gamma: float) -> Tensor:
    """γM, [k, k]."""
    shapes.check_matrices(B)
    return guards.finite(check_discount(gamma) * B.sum(dim=0), "B holds NaN or infinity")


def _radius_bound(matrix: Tensor) -> Tensor:
    """‖Aⁿ‖^(1/n) ≥ ρ(A) for n = 1024, which is smooth where eigenvalues are not. [k, k] → scalar.

    The norm is the largest absolute row sum, so the bound is exact for a stochastic matrix.
    """
    log_bound = matrix.new_zeros(())
    for squarings in range(_SQUARINGS + 1):
        norm = matrix.abs().sum(dim=1).amax()
        vanished = norm < torch.finfo(norm.dtype).tiny ** 0.5  # nilpotent, and 1/norm² would overflow
        norm = torch.where(vanished, 1, norm)
        log_bound = log_bound + norm.log() / 2**squarings
        matrix = matrix / norm
        matrix = matrix @ matrix
    return torch.where(vanished, 0, log_bound.exp())


@guards.guard
def _convergent(step: Tensor) -> Tensor:
    # Within rounding of 1, the solve returns noise.
    limit = 1 - 4 * torch.finfo(step.dtype).eps
    if step.abs().sum(dim=-1).amax() < limit:  # a norm can accept a matrix, but never refuse one
        return step.new_zeros(())
    guards.require_finite(step, "B holds NaN or infinity")  # `eigvals` would crash the process
    radius = float(torch.linalg.eigvals(step.cpu().double()).abs().max())
    if radius >= limit:
        raise DivergenceError(
            f"the discounted series diverges: the spectral radius of γM is {radius:.6g}, and must be "
            "below 1. Lower gamma, or train with ValueHead.penalty. For control, B must include "
            "the policy's probability of each action"
        )
    return step.new_zeros(())


def _checked_tau(tau: Tensor, B: Tensor) -> Tensor:
    if tau.ndim not in (1, 2) or tau.shape[0] != B.shape[1]:
        raise ValueError(f"tau must have shape [k] or [k, outputs], k = {B.shape[1]}; got {list(tau.shape)}")
    shapes.check_matches("tau", tau, B)
    return guards.finite(tau, "tau holds NaN or infinity")
