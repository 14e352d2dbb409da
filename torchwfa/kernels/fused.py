"""The compiled CPU loops as one differentiable torch function."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchwfa.kernels import cpu, reference


def scan(beta: Tensor, B: Tensor, x: Tensor, lengths: Tensor, every_step: bool) -> tuple[Tensor, Tensor]:
    """See `torchwfa.kernels.scan`."""
    differentiable = torch.is_grad_enabled() and (beta.requires_grad or B.requires_grad)
    return _Scan.apply(beta, B, x.contiguous(), lengths.contiguous(), every_step, differentiable)


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, beta: Tensor, B: Tensor, x: Tensor, lengths: Tensor, every_step: bool, differentiable: bool
    ) -> tuple[Tensor, Tensor]:
        (batch, time), k = x.shape, beta.shape[1]
        first = _padded(beta)
        slots = time + 1 if every_step or differentiable else 2
        states, norms = beta.new_empty(batch, slots, first.shape[1]), beta.new_empty(batch, slots)
        last, log_scale = np.empty_like(first), np.zeros(batch)
        cpu.forward(
            first, _padded(B), x.numpy(), lengths.numpy(),
            states.numpy(), norms.numpy(), last, log_scale, np.ones(batch),
        )  # fmt: skip
        ctx.save_for_backward(beta, B, x, lengths, states, norms)
        ctx.every_step = every_step
        if every_step:
            log_scales = torch.where(norms == 0, 1, norms).double().log_().cumsum_(dim=1)
            return states[..., :k].contiguous(), log_scales
        return torch.from_numpy(last[:, :k].copy()), torch.from_numpy(log_scale)

    @staticmethod
    def backward(ctx: Any, grad_states: Tensor, grad_log_scale: Tensor) -> tuple[Tensor | None, ...]:
        beta, B, x, lengths, states, norms = ctx.saved_tensors
        if torch.is_grad_enabled():
            # A second derivative needs the backward pass itself to be a graph.
            _, pull_back, *_ = torch.func.vjp(
                lambda beta, B: reference.scan(beta, B, x, lengths, ctx.every_step), beta, B
            )
            return *pull_back((grad_states, grad_log_scale)), None, None, None, None
        if not ctx.every_step:
            grad_states, grad_log_scale = grad_states[:, None], grad_log_scale[:, None]
        (batch, k), width = beta.shape, states.shape[2]
        grad_beta, grad_B = beta.new_zeros(batch, width), B.new_zeros(len(B), k, width)
        cpu.backward(
            _padded(B.mT), x.numpy(), lengths.numpy(), states.numpy(), norms.numpy(),
            _padded(grad_states), grad_log_scale.contiguous().numpy(),
            grad_B.numpy(), grad_beta.numpy(), np.zeros(batch), beta.new_empty(width).numpy(),
        )  # fmt: skip
        return grad_beta[:, :k], grad_B[..., :k], None, None, None, None


def _padded(tensor: Tensor) -> NDArray:
    """[..., k] → a contiguous [..., width], filled out with zeros."""
    padding = -tensor.shape[-1] % cpu.LANES
    tensor = tensor.detach()
    return (torch.nn.functional.pad(tensor, (0, padding)) if padding else tensor).contiguous().numpy()
