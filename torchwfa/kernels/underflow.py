"""Warn where a result is wrong because a number left its dtype's range.

A state's entries share one scale, so an entry that falls far enough behind the largest is lost. That is
harmless unless later symbols, or τ, rely on it. To tell, a scan that underflowed is redone in a wider range.
"""

import threading
import warnings

import torch
from torch import Tensor

from torchwfa.kernels import guards, shapes
from torchwfa.kernels.operators import kernel_module

# A relative error that rounding alone does not reach, but for what adds up along a string.
_TOLERANCE = 1e-3


class _Status(threading.local):
    underflowed: bool | None = None
    """Whether this thread's last scan did. Only the CPU's kernel sets it, from the processor's own flag."""


status = _Status()


@guards.guard
def representable(result: Tensor, nonzero: Tensor, advice: str) -> Tensor:
    """nonzero: shaped like the result, and 0 only where that may be as small as it likes."""
    size = result.abs()
    too_small = (size < torch.finfo(result.dtype).tiny) & (nonzero != 0)
    if (too_small | size.isinf()).any():
        fault = "underflows to 0 or nearly" if too_small.any() else "overflows to infinity"
        warnings.warn(f"a result {fault} in {result.dtype}. {advice}", stacklevel=1)
    return result.new_zeros(())


@guards.guard
def read_out(scaled: Tensor, last: Tensor, tau: Tensor) -> Tensor:
    """That scaled [batch, outputs] = last [batch, k] · tau [k, outputs] did not underflow."""
    tiny = torch.finfo(scaled.dtype).tiny
    if (scaled.abs() < tiny).any():
        has_terms = last.sign().abs() @ tau.sign().abs() > 0
        if (has_terms & (last.abs() @ tau.abs() < tiny)).any():
            warnings.warn(
                f"the result is wrong: the state times tau underflows in {scaled.dtype}. Scale tau up",
                stacklevel=1,
            )
    return scaled.new_zeros(())


@guards.guard
def nothing_lost(
    scaled: Tensor,
    log_scale: Tensor,
    beta: Tensor,
    B: Tensor,
    tau: Tensor | None,
    x: Tensor,
    lengths: Tensor | None,
    underflowed: bool,
) -> Tensor:
    """That scaled [batch, outputs] · exp(log_scale [batch]) is βᵀB_xτ; or with no τ, the state βᵀB_x.

    underflowed: whether the scan is already known to have.
    """
    if B.ndim > 3:  # under vmap
        for n in range(len(B)):
            tensors = scaled, log_scale, beta, B, tau, x, lengths
            nothing_lost(*(None if tensor is None else tensor[n] for tensor in tensors), underflowed)
    elif scaled.numel() and not _refills_every_entry(B):
        strings = beta.expand(len(x), -1).cpu(), B.cpu(), x.cpu(), shapes.as_lengths(lengths, x).cpu()
        if underflowed or _underflows(*strings):
            exact = _exact_state(*strings)
            tolerance = (_TOLERANCE + strings[3] * torch.finfo(B.dtype).eps).clamp(max=0.5)
            if _differs(scaled.cpu().double(), log_scale.cpu().double(), *exact, tau, tolerance):
                _warn_of_loss(B.dtype, of_state=tau is None)
    return scaled.new_zeros(())


def _refills_every_entry(B: Tensor) -> bool:
    """Then the largest entry gives each other one more, at the next step, than underflow can have taken."""
    least, most = map(float, B.abs().aminmax())
    limits = torch.finfo(B.dtype)
    return least * limits.eps > limits.tiny * B.shape[1] ** 2 * max(most, 1)


def _underflows(beta: Tensor, B: Tensor, x: Tensor, lengths: Tensor) -> bool:
    _scan(beta, B, x, lengths)
    return bool(status.underflowed)


def _exact_state(beta: Tensor, B: Tensor, x: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """βᵀB_x as factors [batch, k], and log scales that broadcast against them."""
    if B.dtype != torch.float64:
        last, log_scale = _scan(beta.double(), B.double(), x, lengths)
        if not status.underflowed:
            return last, log_scale[:, None]
    B, x = _by_symbol(B.double(), x)
    arrays = (tensor.contiguous().numpy() for tensor in (beta.double(), B, x, lengths))
    factors, log_scales = kernel_module("wide_range").last_state(*arrays)
    return torch.from_numpy(factors), torch.from_numpy(log_scales)


def _scan(beta: Tensor, B: Tensor, x: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    B, x = _by_symbol(B, x)
    return kernel_module("cpu").forward(beta, B, B.new_empty(0), x, x, lengths, False)[:2]


def _by_symbol(B: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """A real-valued x [batch, time, symbols] gets a matrix and a symbol for each step."""
    if x.ndim == 2:
        return B, x.long()
    steps = torch.arange(x.shape[0] * x.shape[1]).view(x.shape[:2])
    return torch.tensordot(x.flatten(0, 1).to(B.dtype), B, dims=1), steps


def _differs(
    scaled: Tensor,
    log_scale: Tensor,
    factors: Tensor,
    log_scales: Tensor,
    tau: Tensor | None,
    tolerance: Tensor,
) -> bool:
    """From the exact result, by more than tolerance [batch] times its largest term: terms may cancel."""
    signs, logs = factors.sign()[:, None], (factors.abs().log() + log_scales)[:, None]
    if tau is None:
        signs, logs = signs.mT, logs.mT
    else:
        tau = tau.cpu().double().T
        signs, logs = signs * tau.sign(), logs + tau.abs().log()
    largest = logs.amax(dim=2)  # of the terms [batch, outputs, k]
    exact = (signs * (logs - largest[..., None]).exp()).sum(dim=2)
    given = scaled.sign() * (scaled.abs().log() + log_scale[:, None] - largest).exp()
    return bool((largest.isfinite() & ((given - exact).abs() > tolerance[:, None])).any())


def _warn_of_loss(dtype: torch.dtype, *, of_state: bool) -> None:
    cause = f"an entry of the state fell below {torch.finfo(dtype).tiny:.0e} of the largest, and underflowed"
    effect = (
        "Whatever relies on it later will be wrong" if of_state else "The result relies on it, and is wrong"
    )
    advice = "Use .double(), or score" if dtype != torch.float64 else "Score"
    warnings.warn(
        f"{cause}. {effect}. {advice} the parts of the automaton that drift apart separately", stacklevel=1
    )
