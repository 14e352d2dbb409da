"""The fused scan on the CPU. See `kernels.operators` for its arguments, which must have been checked."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from torchwfa.kernels import underflow
from torchwfa.kernels.native import scan
from torchwfa.kernels.native.launch import launch
from torchwfa.kernels.native.schedules import GROUP, Queues

# About 20 µs of work, in multiply-adds: less is not worth waking a thread for.
_WORK_PER_THREAD = 2**20
_HUGE_BYTES, _LINE_BYTES = 2**22, 64
_WIDEST_IN_TURNS = 32
_WIDEST_SUMMED_AT_ONCE = 16


def width(k: int) -> int:
    """The kernels fill a state out with zeros, to this many entries."""
    return k + -k % 8


def forward(
    beta: Tensor, B: Tensor, gains: Tensor, x: Tensor, rows: Tensor, lengths: Tensor, keep: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    (batch, time), k, wide = x.shape, B.shape[1], width(B.shape[1])
    if B.shape[0] > x.numel() and not (k == wide and B.is_contiguous()):
        _, B, x = _used(B, x)
    slots, workers = time + 1 if keep else 0, _workers(batch, x.numel(), k)
    last, log_scale = B.new_empty(batch, wide), B.new_empty(batch, dtype=torch.float64)
    states, norms = _allocated(B, batch, slots, wide), B.new_empty(batch, slots)
    underflow.status.underflowed = launch(
        scan.forward, workers, batch, time, _rows(beta), _matrices(B), _gains(gains),
        x, rows, lengths, last, log_scale, states if keep else None, norms, *_workspace(workers, B), k=wide,
    )  # fmt: skip
    return _cut(last, k), log_scale, states, norms


def backward(
    grad_states: Tensor, grad_log_scale: Tensor, B: Tensor, gains: Tensor,
    x: Tensor, rows: Tensor, lengths: Tensor, states: Tensor, norms: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    (batch, time), (symbols, k, _), wide = x.shape, B.shape, states.shape[2]
    if symbols > x.numel():
        used, few, x = _used(B, x)
        grad_beta, grad_few, grad_log_gains = backward(
            grad_states, grad_log_scale, few, gains, x, rows, lengths, states, norms
        )
        return grad_beta, _allocated(B, *B.shape, zeroed=True).index_copy_(0, used, grad_few), grad_log_gains
    workers = _workers(batch, x.numel(), k)
    grad_beta, transposed = B.new_empty(batch, wide), _allocated(B, symbols, wide, wide)
    grad_gains = B.new_zeros(workers, gains.shape[0], wide) if gains.shape[0] else None
    launch(scan.transpose, workers, symbols, _matrices(B), transposed, k=wide)

    def run(*credit: Tensor | None) -> None:
        launch(
            scan.backward, workers, batch, time, symbols, _rows(grad_states), grad_log_scale, transposed,
            _gains(gains), x, rows, lengths, states, norms, grad_beta, grad_gains,
            *credit, *_workspace(workers, B), k=wide, every_step=grad_states.shape[1] > 1,
        )  # fmt: skip

    # Each worker sums into matrices of its own, unless those would outweigh the steps.
    if wide <= _WIDEST_SUMMED_AT_ONCE and (workers - 1) * symbols * wide <= x.numel():
        grad_B = _allocated(B, workers * symbols, wide, wide, zeroed=True)
        run(grad_B, None, None, None)
        grad_B = grad_B if workers == 1 else grad_B.unflatten(0, (workers, symbols)).sum(dim=0)
    else:
        grad_B = _summed_by_symbol(run, workers, symbols, x, lengths, states)
    grad_B = grad_B if k == wide else _cut(grad_B[:, :k], k)
    return _cut(grad_beta, k), grad_B, gains if grad_gains is None else _cut(grad_gains.sum(dim=0), k)


def _summed_by_symbol(
    run: Callable[..., None], workers: int, symbols: int, x: Tensor, lengths: Tensor, states: Tensor
) -> Tensor:
    """The gradient of B. `run` sorts the steps by symbol, so that each matrix's gradient is one product."""
    wide, counts = states.shape[2], lengths.new_zeros(workers, symbols + 8)
    launch(scan.tally, workers, x.shape[0], x, lengths, counts)
    bounds = lengths.new_empty(symbols + 1)
    launch(scan.place, 1, workers, symbols, counts, bounds)
    deltas, sources = _allocated(states, x.numel(), wide), lengths.new_empty(x.numel())
    run(None, deltas, sources, counts)
    grad_B = _allocated(states, symbols, wide, wide, zeroed=True)
    spares = states.new_zeros(workers, wide, wide)
    scratch, cuts = states.new_empty(workers, GROUP * wide), lengths.new_zeros(workers)
    launch(
        scan.outer_products,
        workers,
        symbols,
        bounds,
        states,
        deltas,
        sources,
        grad_B,
        spares,
        cuts,
        scratch,
        k=wide,
    )
    return grad_B if workers == 1 else grad_B.index_add_(0, cuts, spares)


def _used(B: Tensor, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Of a large alphabet: the symbols that x holds, their matrices, and x in their numbering."""
    used, x = x.long().clamp(0, len(B) - 1).unique(return_inverse=True)
    return used, torch.index_select(B, 0, used, out=_allocated(B, len(used), *B.shape[1:])), x


def _allocated(like: Tensor, *shape: int, zeroed: bool = False) -> Tensor:
    """NumPy asks for huge pages. With small ones, touching new memory can take longer than the scan."""
    size = math.prod(shape) * like.itemsize
    if size < _HUGE_BYTES:
        return like.new_zeros(shape) if zeroed else like.new_empty(shape)
    memory = (np.zeros if zeroed else np.empty)(size + _LINE_BYTES, dtype=np.uint8)
    return torch.from_numpy(memory[-memory.ctypes.data % _LINE_BYTES :][:size]).view(like.dtype).view(shape)


def _rows(tensor: Tensor) -> Tensor:
    """[..., k] → [..., width], each row contiguous."""
    spare = -tensor.shape[-1] % 8
    if spare or tensor.stride(-1) != 1:
        return pad(tensor, (0, spare)).contiguous()
    return tensor


def _gains(gains: Tensor) -> Tensor | None:
    return _rows(gains) if gains.shape[0] else None


def _matrices(B: Tensor) -> Tensor:
    spare = -B.shape[1] % 8
    return (pad(B, (0, spare, 0, spare)) if spare else B).contiguous()


def _cut(tensor: Tensor, k: int) -> Tensor:
    return tensor if tensor.shape[-1] == k else tensor[..., :k].contiguous()


def _workers(most: int, steps: int, k: int) -> int:
    return max(1, min(torch.get_num_threads(), most, steps * max(k, 16) ** 2 // _WORK_PER_THREAD))


def _workspace(workers: int, B: Tensor) -> tuple[Tensor | None, Tensor | None]:
    """The heads of each worker's queues, a cache line apart, and its scratch rows."""
    if B.shape[1] <= _WIDEST_IN_TURNS:
        return None, None
    heads = B.new_full((workers, len(B) + 8), -1, dtype=torch.int64)
    return heads, B.new_empty(workers, Queues.SCRATCH_ROWS * width(B.shape[1]))
