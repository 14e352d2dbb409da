"""The fused scan and its backward pass as operators, with their shapes and their rules for vmap.

They can be reached through `torch.ops`, and from an exported program, so they check all that a kernel reads.

Shapes: beta [batch, k]; B [symbols, k, k]; x [batch, time]; lengths [batch]; log_gains [n, k] and
rows [batch, time], as in `Gains`. For the backward pass, the scan keeps each step's state in
trail [batch, time + 1, width] and its norm in norms [batch, time + 1]: 0 for a zero state, 1 in padding.
"""

import functools
import importlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchwfa.kernels import guards, shapes
from torchwfa.kernels.library import in_front, operator

NOT_FINITE = "beta, B or x holds NaN or infinity, or numbers so large that one step overflows"
_LIFT = 2.0**40
_KERNELS = {"cpu": "cpu", "cuda": "triton_scan"}


@operator
def scan(
    beta: Tensor, B: Tensor, log_gains: Tensor | None, x: Tensor, rows: Tensor | None, lengths: Tensor | None,
    every_step: bool, keep: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """The states and log scales of `kernels.scan`; then the trail and norms, with no steps unless `keep`."""
    last, log_scale, trail, norms = _kernels(B).forward(
        beta, B, *_checked(beta, B, log_gains, x, rows, lengths), keep or every_step
    )
    guards.require_finite(log_scale, NOT_FINITE)
    if not every_step:
        return last, log_scale, trail, norms
    states = trail[..., : B.shape[1]]
    log_scale = torch.where(norms == 0, 1, norms).double().log_().cumsum_(dim=1)
    if keep:
        return states.clone(memory_format=torch.contiguous_format), log_scale, trail, norms
    return states.contiguous(), log_scale, *_trail(B, len(x), 0)


@operator
def scan_backward(
    beta: Tensor, B: Tensor, log_gains: Tensor | None, x: Tensor, rows: Tensor | None, lengths: Tensor | None,
    grad_states: Tensor, grad_log_scale: Tensor, trail: Tensor, norms: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """The gradients of beta, B and log_gains."""
    kernels, strings = _kernels(B), _checked(beta, B, log_gains, x, rows, lengths)
    if norms.numel() == 0:  # vmap and export can hide from the forward pass that a gradient will be wanted
        trail, norms = kernels.forward(beta, B, *strings, True)[2:]
    if grad_states.ndim == 2:
        grad_states, grad_log_scale = grad_states.unsqueeze(1), grad_log_scale.unsqueeze(1)
    (batch, time), k = x.shape, B.shape[1]
    slots = 1 if grad_states.shape[1] == 1 else time + 1
    for tensor, shape, dtype in (
        (grad_states, (batch, slots, k), B.dtype),
        (grad_log_scale, (batch, slots), torch.float64),
        (trail, (batch, time + 1, kernels.width(k)), B.dtype),
        (norms, (batch, time + 1), B.dtype),
    ):
        if (tensor.shape, tensor.dtype, tensor.device) != (shape, dtype, B.device):
            raise ValueError(f"expected {dtype} of shape {list(shape)} on {B.device}, to match the scan")
    grads, kept = (grad_states, grad_log_scale), (B, *strings, trail.contiguous(), norms.contiguous())
    if not (B.is_cpu and slots == 1 and batch and all(_near_underflow(grad, B.dtype) for grad in grads)):
        return kernels.backward(*grads, *kept)
    grad_beta, grad_B, grad_log_gains = kernels.backward(*(grad * _LIFT for grad in grads), *kept)
    return grad_beta / _LIFT, grad_B / _LIFT, grad_log_gains / _LIFT


def _near_underflow(grad: Tensor, dtype: torch.dtype) -> bool:
    """So that it would lose terms, which the CPU kernel rounds to 0 when they are denormal."""
    return float(grad.abs().max()) < torch.finfo(dtype).tiny * _LIFT


def _kernels(B: Tensor) -> Any:
    name = _KERNELS.get("cpu" if B.is_cpu else B.device.type)
    if name is None or B.dtype not in (torch.float32, torch.float64):
        raise ValueError(f"there is no fused scan for {B.dtype} on {B.device}")
    return kernel_module(name)


@functools.cache
def kernel_module(name: str) -> Any:
    return importlib.import_module(f"torchwfa.kernels.{name}")  # LLVM and Triton are slow to import


def _checked(
    beta: Tensor, B: Tensor, log_gains: Tensor | None, x: Tensor, rows: Tensor | None, lengths: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gains, x, rows and lengths as the kernels take them."""
    shapes.check_matrices(B)
    x = shapes.as_integers("x", x, B.device)
    shapes.check_strings(x, B)
    if beta.shape != (x.shape[0], B.shape[1]):
        raise ValueError(f"beta must have shape [batch, k]; got {list(beta.shape)}")
    shapes.check_matches("beta", beta, B)
    ends = shapes.as_lengths(lengths, x)
    guards.require_in_range(x, None if lengths is None else ends, B.shape[:1])
    if log_gains is None or rows is None:
        return B.new_empty(0, B.shape[1]), x, x, ends
    shapes.check_matches("the gains", log_gains, B)
    rows = shapes.as_integers("rows", rows, B.device)
    if (
        log_gains.shape[1:] != B.shape[2:]
        or rows.shape != x.shape
        or not guards.all_below(rows, len(log_gains))
    ):
        raise ValueError("the rows of the gains do not fit x")
    return log_gains.exp(), x, rows, ends


def _trail(B: Tensor, batch: int, slots: int) -> tuple[Tensor, Tensor]:
    width = B.shape[1] if B.is_meta else _kernels(B).width(B.shape[1])
    return B.new_empty(batch, slots, width), B.new_empty(batch, slots)


@torch.library.register_fake(scan)
def _(beta: Tensor, B: Tensor, log_gains: Any, x: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    (batch, time), (*_, every_step, keep) = x.shape, rest
    leading = (batch, time + 1) if every_step else (batch,)
    outputs = B.new_empty(*leading, B.shape[1]), B.new_empty(leading, dtype=torch.float64)
    return *outputs, *_trail(B, batch, time + 1 if keep else 0)


@torch.library.register_fake(scan_backward)
def _(beta: Tensor, B: Tensor, log_gains: Tensor | None, *rest: Any) -> tuple[Tensor, ...]:
    gains = 0 if log_gains is None else log_gains.shape[0]
    return B.new_empty(beta.shape), B.new_empty(B.shape), B.new_empty(gains, B.shape[1])


@torch.library.register_vmap(scan)
def _(info: Any, dims: Sequence[Any], *arguments: Any) -> tuple[tuple[Tensor, ...], tuple[int, ...]]:
    shared = dims[1] is None and dims[2] is None
    return _unfolded(info, scan(*_folded(info, dims, arguments, shared_weights=shared)))


@torch.library.register_vmap(scan_backward)
def _(info: Any, dims: Sequence[Any], *arguments: Any) -> tuple[tuple[Tensor, ...], tuple[int, ...]]:
    return _unfolded(info, scan_backward(*_folded(info, dims, arguments, shared_weights=False)))


def _folded(info: Any, dims: Sequence[Any], arguments: Sequence[Any], *, shared_weights: bool) -> list[Any]:
    """The mapped samples as one batch. Unless they share their weights, each gets symbols of its own."""
    if not info.batch_size:
        raise ValueError("vmap over a dimension of size 0 needs backend='loop'")
    stacked = [
        in_front(info, dim, argument) if isinstance(argument, Tensor) else argument
        for dim, argument in zip(dims, arguments, strict=True)
    ]
    beta, B, log_gains, x, rows, lengths, *rest = (
        argument.flatten(0, 1) if isinstance(argument, Tensor) else argument for argument in stacked
    )
    if shared_weights:
        return [beta, *arguments[1:3], x, rows, lengths, *rest]
    sample = torch.arange(info.batch_size, device=x.device).repeat_interleave(stacked[3].shape[1])[:, None]
    symbols = stacked[1].shape[1]
    x = guards.in_range(x, shapes.as_lengths(lengths, x), [symbols]) + symbols * sample
    rows = None if rows is None else rows + stacked[2].shape[1] * sample
    return [beta, B, log_gains, x, rows, lengths, *rest]


def _unfolded(info: Any, outputs: Sequence[Tensor]) -> tuple[tuple[Tensor, ...], tuple[int, ...]]:
    n = info.batch_size
    return tuple(output.unflatten(0, (n, output.shape[0] // n)) for output in outputs), (0,) * len(outputs)
