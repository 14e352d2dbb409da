"""The scan's forward and backward loops, compiled by numba and cached on disk.

Rows are zero-padded to `width`, a multiple of `LANES`. Arrays are contiguous and are addressed by flat
offset without bounds checks, so the caller must have checked symbols and lengths.
"""

import math
from collections.abc import Callable

import numpy as np
from numba import njit
from numpy.typing import NDArray

from torchwfa.kernels.simd import flush, load, magnitude, sign, store, total

LANES = 8
# Each step waits for the one before it, so several sequences take turns to keep the core busy.
_INTERLEAVED = 4

# These functions allocate nothing, and reference counts would cost more than their arithmetic.
_kernel = njit(cache=True, nogil=True, error_model="numpy", _nrt=False)
_helper = njit(error_model="numpy", _nrt=False, forceinline=True)


def _product_block(lanes: int) -> Callable[..., None]:
    @_helper
    def block(out: NDArray, to: int, rows: NDArray, row: int, B: NDArray, at: int) -> None:
        _, k, width = B.shape
        result = load(B, at, lanes) * rows.flat[row]
        for i in range(1, k):
            result = result + load(B, at + i * width, lanes) * rows.flat[row + i]
        store(out, to, result)

    return block


def _outer_block(lanes: int) -> Callable[..., None]:
    @_helper
    def block(right: NDArray, to: int, rows: NDArray, row: int, B: NDArray, at: int) -> None:
        _, k, width = B.shape
        vector = load(right, to, lanes)
        for i in range(k):
            store(B, at + i * width, load(B, at + i * width, lanes) + vector * rows.flat[row + i])

    return block


def _across_columns(make_block: Callable[[int], Callable[..., None]]) -> Callable[..., None]:
    """Cover the columns of `B[symbol]` with the widest blocks that fit in registers."""
    wide, medium, narrow = make_block(4 * LANES), make_block(2 * LANES), make_block(LANES)

    @_helper
    def across(vector: NDArray, to: int, rows: NDArray, row: int, B: NDArray, symbol: int) -> None:
        _, k, width = B.shape
        at, j = symbol * k * width, 0
        while j + 4 * LANES <= width:
            wide(vector, to + j, rows, row, B, at + j)
            j += 4 * LANES
        if j + 2 * LANES <= width:
            medium(vector, to + j, rows, row, B, at + j)
            j += 2 * LANES
        if j < width:
            narrow(vector, to + j, rows, row, B, at + j)

    return across


_multiply = _across_columns(_product_block)  # vector ← row · B[symbol]
_add_outer = _across_columns(_outer_block)  # B[symbol] += row ⊗ vector


@_helper
def _scale(vector: NDArray, to: int, gains: NDArray, row: int) -> None:
    width = gains.shape[1]
    for j in range(0, width, LANES):
        store(vector, to + j, load(vector, to + j, LANES) * load(gains, row * width + j, LANES))


@_helper
def _normalise(states: NDArray, at: int, tiny: float) -> float:
    """Scale one state to L1 norm 1, without denormals, and return its norm. Zero stays zero."""
    width = states.shape[2]
    sizes = magnitude(load(states, at, LANES))
    for j in range(LANES, width, LANES):
        sizes = sizes + magnitude(load(states, at + j, LANES))
    norm = total(sizes)
    if norm != 0:
        for j in range(0, width, LANES):
            store(states, at + j, flush(load(states, at + j, LANES) / norm, tiny))
    return norm


@_kernel
def forward(
    beta: NDArray,  # [batch, width]
    B: NDArray,  # [symbols, k, width]
    x: NDArray,  # [batch, time]
    lengths: NDArray,  # [batch]
    gains: NDArray,  # [rows, width]; no rows for a plain scan
    y: NDArray,  # [batch, time]: the row of gains that follows each matrix
    states: NDArray,  # out: [batch, time + 1, width], or [batch, 2, width] to keep only the last two
    norms: NDArray,  # out: [batch, time + 1] or [batch, 2]
    last: NDArray,  # out: [batch, width]
    log_scale: NDArray,  # in and out, float64 zeros: [batch]
    pending: NDArray,  # float64 ones: [batch], the norms whose logarithm has not been taken yet
) -> None:
    batch, slots, width = states.shape
    slot_mask = -1 if slots == x.shape[1] + 1 else 1
    tiny = np.finfo(states.dtype).tiny
    for first in range(0, batch, _INTERLEAVED):
        stop = min(first + _INTERLEAVED, batch)
        for t in range(_longest(lengths, first, stop) + 1):
            for b in range(first, stop):
                if t > lengths[b]:
                    continue
                at = (b * slots + (t & slot_mask)) * width
                if t == 0:
                    _copy(states, at, beta, b * width, width)
                else:
                    before = (b * slots + ((t - 1) & slot_mask)) * width
                    _multiply(states, at, states, before, B, x[b, t - 1])
                    if len(gains):
                        _scale(states, at, gains, y[b, t - 1])
                norm = _normalise(states, at, tiny)
                norms[b, t & slot_mask] = norm
                product = pending[b] * norm
                if 1e-200 < product < 1e200:
                    pending[b] = product
                elif norm != 0:
                    log_scale[b] += math.log(pending[b]) + math.log(np.float64(norm))
                    pending[b] = 1.0
        for b in range(first, stop):
            log_scale[b] += math.log(pending[b])
            _copy(last, b * width, states, (b * slots + (lengths[b] & slot_mask)) * width, width)
            if slot_mask == -1:
                for t in range(lengths[b] + 1, slots):
                    _copy(states, (b * slots + t) * width, last, b * width, width)
                    norms[b, t] = 1


@_kernel
def backward(
    B_transposed: NDArray,  # [symbols, k, width]
    x: NDArray,  # [batch, time]
    lengths: NDArray,  # [batch]
    gains: NDArray,  # [rows, width]
    y: NDArray,  # [batch, time]
    states: NDArray,  # [batch, time + 1, width]
    norms: NDArray,  # [batch, time + 1]
    grad_states: NDArray,  # [batch, time + 1, width], or [batch, 1, width] for the last state alone
    grad_log_scale: NDArray,  # float64: [batch, time + 1] or [batch, 1]
    grad_B: NDArray,  # in and out, zeros: [symbols, k, width]
    grad_log_gains: NDArray,  # in and out, zeros: [rows, width]
    carried: NDArray,  # in and out, zeros: [batch, width], which ends as the gradient of beta
    carried_log: NDArray,  # float64 zeros: [batch]
    scratch: NDArray,  # [width]
) -> None:
    batch, slots, width = states.shape
    given = grad_states.shape[1]
    for first in range(0, batch, _INTERLEAVED):
        stop = min(first + _INTERLEAVED, batch)
        for t in range(slots - 1 if given > 1 else _longest(lengths, first, stop), -1, -1):
            for b in range(first, stop):
                own, at = b * width, (b * slots + t) * width
                if given > 1 or t == lengths[b]:
                    slot = min(t, given - 1)
                    carried_log[b] += grad_log_scale[b, slot]
                    for j in range(0, width, LANES):
                        incoming = load(grad_states, (b * given + slot) * width + j, LANES)
                        store(carried, own + j, load(carried, own + j, LANES) + incoming)
                if t > lengths[b]:
                    continue
                if norms[b, t] != 0:
                    _through_normalise(carried, own, states, at, norms[b, t], carried_log[b])
                if t > 0:
                    _copy(scratch, 0, carried, own, width)
                    if len(gains):
                        for j in range(0, width, LANES):
                            to = y[b, t - 1] * width + j
                            grad = load(scratch, j, LANES) * load(states, at + j, LANES) * norms[b, t]
                            store(grad_log_gains, to, load(grad_log_gains, to, LANES) + grad)
                        _scale(scratch, 0, gains, y[b, t - 1])
                    if norms[b, t - 1] != 0:
                        _add_outer(scratch, 0, states, at - width, grad_B, x[b, t - 1])
                    _multiply(carried, own, scratch, 0, B_transposed, x[b, t - 1])


@_helper
def _through_normalise(
    grads: NDArray, own: int, states: NDArray, at: int, norm: float, grad_log_norm: float
) -> None:
    """Turn a gradient of s = u / |u|₁ and of log |u|₁ into a gradient of u."""
    width = states.shape[2]
    overlap = load(grads, own, LANES) * load(states, at, LANES)
    for j in range(LANES, width, LANES):
        overlap = overlap + load(grads, own + j, LANES) * load(states, at + j, LANES)
    along_norm = grad_log_norm - total(overlap)
    for j in range(0, width, LANES):
        grad = load(grads, own + j, LANES) + sign(load(states, at + j, LANES)) * along_norm
        store(grads, own + j, grad / norm)


@_helper
def _copy(target: NDArray, to: int, source: NDArray, at: int, width: int) -> None:
    for j in range(0, width, LANES):
        store(target, to + j, load(source, at + j, LANES))


@_helper
def _longest(lengths: NDArray, first: int, stop: int) -> int:
    longest = 0
    for b in range(first, stop):
        longest = max(longest, lengths[b])
    return longest
