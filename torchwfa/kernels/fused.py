"""The compiled CPU loops as one differentiable torch function."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchwfa.kernels import cpu, reference
from torchwfa.kernels.reference import Gains


def scan(
    beta: Tensor, B: Tensor, x: Tensor, lengths: Tensor, every_step: bool, gains: Gains | None = None
) -> tuple[Tensor, Tensor]:
    """See `torchwfa.kernels.scan`."""
    x = x.contiguous()
    log_gains, y = (B.new_zeros(0, B.shape[1]), x) if gains is None else gains
    differentiable = torch.is_grad_enabled() and any(weight.requires_grad for weight in (beta, B, log_gains))
    return _Scan.apply(
        beta, B, log_gains, x, y.contiguous(), lengths.contiguous(), every_step, differentiable
    )


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, beta: Tensor, B: Tensor, log_gains: Tensor, x: Tensor, y: Tensor, lengths: Tensor,
        every_step: bool, differentiable: bool,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        (batch, time), k = x.shape, beta.shape[1]
        first, gains = _padded(beta), _padded(log_gains.exp())
        slots = time + 1 if every_step or differentiable else 2
        states, norms = beta.new_empty(batch, slots, first.shape[1]), beta.new_empty(batch, slots)
        last, log_scale = np.empty_like(first), np.zeros(batch)
        cpu.forward(
            first, _padded(B), x.numpy(), lengths.numpy(), gains, y.numpy(),
            states.numpy(), norms.numpy(), last, log_scale, np.ones(batch),
        )  # fmt: skip
        ctx.save_for_backward(beta, B, log_gains, x, y, lengths, states, norms)
        ctx.every_step, ctx.gains = every_step, gains
        if every_step:
            log_scales = torch.where(norms == 0, 1, norms).double().log_().cumsum_(dim=1)
            return states[..., :k].contiguous(), log_scales
        return torch.from_numpy(last[:, :k].copy()), torch.from_numpy(log_scale)

    @staticmethod
    def backward(ctx: Any, grad_states: Tensor, grad_log_scale: Tensor) -> tuple[Tensor | None, ...]:
        beta, B, log_gains, x, y, lengths, states, norms = ctx.saved_tensors
        unused = (None,) * 5
        if torch.is_grad_enabled():
            # A second derivative needs the backward pass itself to be a graph.
            def plain(beta: Tensor, B: Tensor, log: Tensor) -> tuple[Tensor, Tensor]:
                return reference.scan(
                    beta, B, x, lengths, ctx.every_step, Gains(log, y) if len(log) else None
                )

            return *torch.func.vjp(plain, beta, B, log_gains)[1]((grad_states, grad_log_scale)), *unused
        if not ctx.every_step:
            grad_states, grad_log_scale = grad_states[:, None], grad_log_scale[:, None]
        (batch, k), width = beta.shape, states.shape[2]
        grad_beta, grad_B, grad_log_gains = (
            weight.new_zeros(*weight.shape[:-1], width) for weight in (beta, B, log_gains)
        )
        cpu.backward(
            _padded(B.mT), x.numpy(), lengths.numpy(), ctx.gains, y.numpy(), states.numpy(), norms.numpy(),
            _padded(grad_states), grad_log_scale.contiguous().numpy(), grad_B.numpy(),
            grad_log_gains.numpy(), grad_beta.numpy(), np.zeros(batch), beta.new_empty(width).numpy(),
        )  # fmt: skip
        return grad_beta[:, :k], grad_B[..., :k], grad_log_gains[:, :k], *unused


def _padded(tensor: Tensor) -> NDArray:
    """[..., k] → a contiguous [..., width], filled out with zeros."""
    padding = -tensor.shape[-1] % cpu.LANES
    tensor = tensor.detach()
    return (torch.nn.functional.pad(tensor, (0, padding)) if padding else tensor).contiguous().numpy()
