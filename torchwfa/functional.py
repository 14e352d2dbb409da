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
from torchwfa.kernels import direct, guards, shapes, underflow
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
        states, log_scale = kernels.scan(
            *_inputs(beta, B, x, lengths, state), every_step=True, backend=backend
        )
    return states.to(result_dtype(B)), _narrowed(_carried(log_scale, state), result_dtype(B))


def advance(
    beta: Tensor, B: Tensor, x: Strings, lengths: Tensor | None = None,
    *, state: State | None = None, backend: str = "auto",
) -> State:  # fmt: skip
    """The state after x, to go on from. Its log scale is float64, so that a long stream does not drift."""
    last, log_scale = _read_out(beta, B, None, x, lengths, state, backend)
    return last.to(result_dtype(B)), log_scale


def forward(
    beta: Tensor, B: Tensor, tau: Tensor, x: Strings, lengths: Tensor | None = None,
    *, state: State | None = None, backend: str = "auto",
) -> Tensor:  # fmt: skip
    """f(x) = βᵀB_x₁…B_xₙτ, [batch] or [batch, outputs]. It warns where only `slog` can hold that."""
    scaled, log_scale = _read_out(beta, B, tau, x, lengths, state, backend)
    f = times_exp(scaled, log_scale).to(result_dtype(B))
    return underflow.representable(f, scaled, "Use slog, which gives the sign and the logarithm of f(x)")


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


def times_exp(scaled: Tensor, log_scale: Tensor) -> Tensor:
    """scaled [batch, ...] · exp(log_scale [batch])."""
    # Two finite halves: 0 · exp(huge) must be 0, not NaN.
    half = (log_scale / 2).clamp(max=math.log(torch.finfo(log_scale.dtype).max) - 1).exp()
    half = _per_string(half, scaled)
    return scaled * half * half


def penalty(B: Tensor, gamma: float) -> Tensor:
    """A scalar that is 0 while ρ(γM) stays below halfway from γ to 1, and grows as a square past that.

    A process's own automaton has ρ(M) ≤ 1, so it is not penalised.
    """
    with without_autocast(B):
        excess = _radius_bound(_discounted_step(raised(B), gamma)) - (1 + gamma) / 2
    return (excess.relu() / (1 - gamma)).square().to(result_dtype(B))


def _inputs(
    beta: Tensor, B: Tensor, x: Strings, lengths: Tensor | None, state: State | None
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """The start, B, x and lengths, as `kernels.scan` takes them."""
    x, lengths = shapes.unpacked(x, lengths)
    start = beta if state is None else shapes.checked_state(state, beta.shape[-1])[0]
    return raised(start), raised(B), raised(x), lengths


def _slog(
    beta: Tensor, B: Tensor, tau: Tensor, x: Strings, lengths: Tensor | None,
    state: State | None = None, backend: str = "auto",
) -> tuple[Tensor, Tensor]:  # fmt: skip
    scaled, log_scale = _read_out(beta, B, tau, x, lengths, state, backend)
    zero, dtype = scaled == 0, result_dtype(B)
    log_abs = _narrowed(torch.where(zero, 1, scaled).abs().log() + _per_string(log_scale, scaled), dtype)
    return scaled.detach().sign().to(dtype), log_abs.masked_fill(zero, -math.inf)


def _read_out(
    beta: Tensor, B: Tensor, tau: Tensor | None, x: Strings, lengths: Tensor | None,
    state: State | None, backend: str,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """f(x), or with no τ the last state, as a factor [batch, ...] and its log scale [batch]."""
    with without_autocast(B):
        start, B, x, lengths = _inputs(beta, B, x, lengths, state)
        if eager := not torch.compiler.is_compiling():
            underflow.status.underflowed = None
        last, log_scale = kernels.scan(start, B, x, lengths, every_step=False, backend=backend)
        underflowed = underflow.status.underflowed if eager else None
        scaled, columns = last, None
        if tau is not None:
            tau = _checked_tau(raised(tau), B)
            scaled, columns = _as_columns(last @ tau), _as_columns(tau)
            scaled = underflow.read_out(scaled, last, columns)
        if underflowed is not False:
            strings = torch.as_tensor(x), None if lengths is None else torch.as_tensor(lengths)
            scaled = underflow.nothing_lost(scaled, log_scale, start, B, columns, *strings, bool(underflowed))
    return scaled if tau is None or tau.ndim == 2 else scaled[:, 0], _carried(log_scale, state)


def _carried(log_scale: Tensor, state: State | None) -> Tensor:
    """log_scale [batch, ...], on top of the state's."""
    if state is None:
        return log_scale
    carried = guards.finite(state[1], "the state's log scale holds NaN or infinity")
    return log_scale + _per_string(carried, log_scale)


def _narrowed(logs: Tensor, dtype: torch.dtype) -> Tensor:
    logs = logs.to(dtype)
    if dtype != torch.float16:  # no other is too narrow for a logarithm
        return logs
    return underflow.representable(logs, torch.zeros_like(logs), "Use .float(), or autocast")


def _per_string(values: Tensor, like: Tensor) -> Tensor:
    """[batch], to broadcast against [batch] or [batch, n]."""
    return values if like.ndim == 1 else values[:, None]


def _as_columns(tensor: Tensor) -> Tensor:
    return tensor[:, None] if tensor.ndim == 1 else tensor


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
