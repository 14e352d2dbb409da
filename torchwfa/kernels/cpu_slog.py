"""The scan and its read-out through τ [k], for `kernels.direct`, which has checked the shapes."""

import torch
from torch import Tensor

from torchwfa.kernels import cpu, underflow
from torchwfa.kernels.native import readout
from torchwfa.kernels.native.launch import launch

_NO_GAINS = torch.empty(0, device="cpu")


class Unsound(Exception):
    """A symbol or a length is out of range, or a number is not finite or underflows."""


def slog(
    beta: Tensor, B: Tensor, tau: Tensor, x: Tensor, lengths: Tensor, *, keep: bool
) -> tuple[Tensor, ...]:
    """The sign and log |f|, each [batch]; then what `slog_backward` needs."""
    batch = _checked_batch(B, x, lengths)
    last, log_scale, trail, norms = cpu.forward(beta.expand(batch, -1), B, _NO_GAINS, x, x, lengths, keep)
    # By torch, as on the general route, so that the same sums cancel to zero.
    scaled = torch.mv(last, tau)
    sign, log_abs = B.new_empty(batch), B.new_empty(batch)
    tiny = torch.finfo(B.dtype).tiny
    if launch(readout.forward, 1, *last.shape, last, tau, scaled, log_scale, sign, log_abs, tiny=tiny):
        raise Unsound
    if underflow.status.underflowed:
        underflow.nothing_lost(scaled[:, None], log_scale, beta, B, tau[:, None], x, lengths, True)
    return sign, log_abs, scaled, last, trail, norms


def slog_backward(
    grad: Tensor, B: Tensor, tau: Tensor, x: Tensor, lengths: Tensor,
    scaled: Tensor, last: Tensor, trail: Tensor, norms: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """The gradients of beta, B and tau, from that of log |f|."""
    batch, k = _checked_batch(B, x, lengths), B.shape[1]
    grads = B.new_empty(batch, 1, k), B.new_empty(batch, 1, dtype=torch.float64)
    grad_tau = B.new_zeros(k, dtype=torch.float64)
    launch(readout.backward, 1, batch, k, scaled, last, tau, grad, *grads, grad_tau)
    grad_starts, grad_B, _ = cpu.backward(
        *grads, B, _NO_GAINS, x, x, lengths, trail.contiguous(), norms.contiguous()
    )
    return grad_starts.sum(dim=0), grad_B, grad_tau


def _checked_batch(B: Tensor, x: Tensor, lengths: Tensor) -> int:
    if launch(readout.out_of_range, 1, *x.shape, B.shape[0], x, lengths):
        raise Unsound
    return x.shape[0]
