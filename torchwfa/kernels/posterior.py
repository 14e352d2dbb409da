"""The forward-backward pass of stochastic weights, fused, and skipping the states that are ruled out.

A step costs (states still possible) × k, not k². All weights are float32, in rows zero-padded to `width`,
a multiple of `LANES`. Arrays are contiguous and nothing is checked.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from numba.cpython.unsafe.numbers import trailing_zeros
from numpy.typing import NDArray

from torchwfa.kernels.jit import helper, kernel
from torchwfa.kernels.simd import above, at_least, flush, load, store, total

LANES = 16

_helper = helper(forceinline=True)

# With weights of at least 1e-12, no product here is a denormal.
FLOOR = np.float32(1e-13)
_RARE = np.float32(1e-3)
_GOLDEN_RATIO = 0.6180339887498949


class Layout(NamedTuple):
    """A model's weights."""

    starts: NDArray  # [starts, width]
    moves: NDArray  # [moves, k, width]
    moves_back: NDArray  # the same, each transposed
    shown: NDArray  # [rows, width]: the probability of one factor's reading in each state, context by context
    context_rows: NDArray  # where the rows for each move's context begin; the last entry is the opening's


class Text(NamedTuple):
    start: NDArray  # [strings]
    first_rows: NDArray  # [strings, factors]
    begins: NDArray  # [strings]: where each one's symbols begin
    lengths: NDArray  # [strings]
    repeats: NDArray  # [strings] float32: how many times each one counts
    symbols: NDArray  # [steps]: events
    move_of: NDArray  # [events]
    rows_of: NDArray  # [events, factors]: within their context

    def take(self, rows: slice | NDArray) -> "Text":
        return Text._make([*(field[rows] for field in self[:5]), *self[5:]])


class Sums(NamedTuple):
    """Zeros at first, shaped as in `Layout`."""

    starts: NDArray  # expected counts
    moves_back: NDArray  # expected counts, over the weights
    shown: NDArray  # expected counts


class Scratch(NamedTuple):
    predicted: NDArray  # [time + 1, width]: the state before each reading
    filtered: NDArray  # [time + 1, width]: and after it
    vector: NDArray  # [width]
    live: NDArray  # [width] integers: the states still possible
    weights: NDArray  # [width]: and their weights


def padded(table: NDArray, floor: float, *rows: int) -> NDArray:
    """[…, k] → [−1, *rows, width], with each entry raised to the floor."""
    k = table.shape[-1]
    wide = aligned((*table.shape[:-1], -(-k // LANES) * LANES))
    np.maximum(table, floor, out=wide[..., :k])
    return wide.reshape(-1, *rows, wide.shape[-1])


def aligned(shape: tuple[int, ...]) -> NDArray:
    """Zeros that begin on a cache line, as numpy's own need not."""
    return torch.zeros(shape, dtype=torch.float32).numpy()


@kernel()
def sweep(
    layout: Layout, text: Text, sums: Sums, scratch: Scratch, beam: float, counting: bool
) -> tuple[float, int]:
    """The log-likelihood, and the rows of `moves` read. States less likely than `beam` are dropped."""
    log_likelihood, rows_read = 0.0, 0
    for b in range(len(text.lengths)):
        own, rows = _forward(layout, text, b, scratch, np.float32(beam))
        log_likelihood, rows_read = log_likelihood + own * text.repeats[b], rows_read + rows
        if counting:
            rows_read += 3 * _backward(layout, text, b, sums, scratch)
    return log_likelihood, rows_read


@kernel()
def messages(
    layout: Layout, text: Text, scratch: Scratch, beam: float, forward: NDArray, backward: NDArray
) -> None:
    """Fill both [positions, width], each row on a scale of its own."""
    predicted, _, vector, live, weights = scratch
    first, width = 0, len(vector)
    for b in range(len(text.lengths)):
        _forward(layout, text, b, scratch, np.float32(beam))
        for t in range(text.lengths[b], -1, -1):
            at, event = (first + t) * width, text.symbols[text.begins[b] + t - 1] if t else 0
            if t:
                _gain(vector, layout.shown, text.rows_of, event, layout.context_rows[text.move_of[event]])
            else:
                _gain(vector, layout.shown, text.first_rows, b, layout.context_rows[-1])
            for j in range(0, width if t < text.lengths[b] else 0, LANES):
                store(vector, j, load(vector, j, LANES) * load(backward, at + j, LANES))
            normalise(vector, np.float32(0), np.float32(1))
            for j in range(0, width, LANES):
                store(forward, at + j, load(predicted, t * width + j, LANES))
                store(backward, at + j, load(vector, j, LANES))
            if t:  # The padding may lie at the floor, give or take rounding, and has no rows to read.
                count = _list_above(vector, 0, np.float32(2) * FLOOR, live, weights)
                _mix(backward, at - width, layout.moves_back, text.move_of[event], live, weights, count)
        first += text.lengths[b] + 1


@kernel()
def draw_path(
    moves: NDArray, move: NDArray, forward: NDArray, backward: NDArray, luck: NDArray, path: NDArray
) -> None:
    """Sample the states [positions] from `messages`, spoiling `forward`. move: what led to each, or −1."""
    for t in range(len(path)):
        total = 0.0
        for i in range(moves.shape[1]):
            total += backward[t, i] * (forward[t, i] if move[t] < 0 else moves[move[t], path[t - 1], i])
            forward[t, i] = total
        for i in range(moves.shape[1] - 1):
            path[t] += forward[t, i] < luck[t] * total


@_helper
def _gain(gain: NDArray, shown: NDArray, rows: NDArray, row: int, offset: int) -> tuple[float, float]:
    """The product of the factors' rows. Returns the scale that it lacks, as a factor and a logarithm."""
    width, scale, log_scale = len(gain), 1.0, 0.0
    for j in range(0, width, LANES):
        store(gain, j, load(shown, (offset + rows[row, 0]) * width + j, LANES))
    for factor in range(1, rows.shape[1]):
        if factor % 2 == 0:
            scale *= normalise(gain, FLOOR, np.float32(1))
            if scale < 1e-50:
                log_scale, scale = log_scale + math.log(scale), 1.0
        for j in range(0, width, LANES):
            store(
                gain, j, load(gain, j, LANES) * load(shown, (offset + rows[row, factor]) * width + j, LANES)
            )
    if rows.shape[1] > 1:
        scale *= normalise(gain, FLOOR, np.float32(1))
    return scale, log_scale


@_helper
def _forward(layout: Layout, text: Text, b: int, scratch: Scratch, beam: float) -> tuple[float, int]:
    predicted, filtered, gain, live, weights = scratch
    width = len(gain)
    log_likelihood, pending, count, rows_read = 0.0, 1.0, 0, 0
    for t in range(text.lengths[b] + 1):
        at = t * width
        if t == 0:
            rows, row, move = text.first_rows, b, len(layout.context_rows) - 1
            for j in range(0, width, LANES):
                store(predicted, j, load(layout.starts, text.start[b] * width + j, LANES))
        else:
            rows, row = text.rows_of, text.symbols[text.begins[b] + t - 1]
            move = text.move_of[row]
            _mix(predicted, at, layout.moves, move, live, weights, count)
        lacking, log_lacking = _gain(gain, layout.shown, rows, row, layout.context_rows[move])
        pending, log_likelihood = pending * lacking, log_likelihood + log_lacking
        for j in range(0, width, LANES):
            store(filtered, at + j, load(predicted, at + j, LANES) * load(gain, j, LANES))
        scale = _total(filtered, at, width)
        for j in range(0, width, LANES):
            store(filtered, at + j, flush(load(filtered, at + j, LANES) * (np.float32(1) / scale), beam))
        count = _list_above(filtered, at, np.float32(0), live, weights)
        pending, rows_read = pending * scale, rows_read + count
        if pending < 1e-200:
            log_likelihood, pending = log_likelihood + math.log(pending), 1.0
    return log_likelihood + math.log(pending), rows_read


@_helper
def _backward(layout: Layout, text: Text, b: int, sums: Sums, scratch: Scratch) -> int:
    predicted, filtered, posterior, live, weights = scratch
    width, rows_read, repeats = len(posterior), 0, text.repeats[b]
    luck = _GOLDEN_RATIO * _GOLDEN_RATIO * b % 1
    for j in range(0, width, LANES):
        store(posterior, j, load(filtered, text.lengths[b] * width + j, LANES) * repeats)
    for t in range(text.lengths[b], 0, -1):
        event, before = text.symbols[text.begins[b] + t - 1], (t - 1) * width
        move = text.move_of[event]
        for factor in range(text.rows_of.shape[1]):
            _add(sums.shown, layout.context_rows[move] + text.rows_of[event, factor], posterior)
        # A rare state is kept by lot and counted the more, so that its expected count is unchanged.
        luck += _GOLDEN_RATIO - (luck + _GOLDEN_RATIO >= 1)
        count = _list_above(posterior, 0, _RARE * np.float32(luck), live, weights)
        for n in range(count):
            weights[n] = max(weights[n], _RARE) / predicted[t, live[n]]
        _add_outer(filtered, before, sums.moves_back, move, live, weights, count)
        _mix(posterior, 0, layout.moves_back, move, live, weights, count)
        for j in range(0, width, LANES):
            store(posterior, j, load(posterior, j, LANES) * load(filtered, before + j, LANES))
        normalise(posterior, np.float32(0), repeats)
        rows_read += count
    for factor in range(text.first_rows.shape[1]):
        _add(sums.shown, layout.context_rows[-1] + text.first_rows[b, factor], posterior)
    _add(sums.starts, text.start[b], posterior)
    return rows_read


def _mix_block(lanes: int) -> Callable[..., None]:
    @_helper
    def block(
        out: NDArray, to: int, B: NDArray, at: int, live: NDArray, weights: NDArray, count: int
    ) -> None:
        width = B.shape[2]
        result = load(B, at + live[0] * width, lanes) * weights[0]
        for n in range(1, count):
            result = result + load(B, at + live[n] * width, lanes) * weights[n]
        store(out, to, result)

    return block


def _outer_block(lanes: int) -> Callable[..., None]:
    @_helper
    def block(
        row: NDArray, to: int, B: NDArray, at: int, live: NDArray, weights: NDArray, count: int
    ) -> None:
        vector = load(row, to, lanes)
        for n in range(count):
            own = at + live[n] * B.shape[2]
            store(B, own, load(B, own, lanes) + vector * weights[n])

    return block


def _across_columns(make_block: Callable[[int], Callable[..., None]]) -> Callable[..., None]:
    wide, medium, narrow = make_block(4 * LANES), make_block(2 * LANES), make_block(LANES)

    @_helper
    def across(
        vector: NDArray, to: int, B: NDArray, move: int, live: NDArray, weights: NDArray, count: int
    ) -> None:
        _, k, width = B.shape
        at, j = move * k * width, 0
        while j + 4 * LANES <= width:
            wide(vector, to + j, B, at + j, live, weights, count)
            j += 4 * LANES
        if j + 2 * LANES <= width:
            medium(vector, to + j, B, at + j, live, weights, count)
            j += 2 * LANES
        if j < width:
            narrow(vector, to + j, B, at + j, live, weights, count)

    return across


_mix = _across_columns(_mix_block)  # vector ← Σₙ weights[n] · B[move, live[n]]
_add_outer = _across_columns(_outer_block)  # B[move, live[n]] += weights[n] · vector


@_helper
def _list_above(vector: NDArray, at: int, threshold: float, live: NDArray, weights: NDArray) -> int:
    width, count = len(live), 0
    for first in range(0, width, 64):
        flags = np.uint64(0)
        for j in range(0, min(64, width - first), LANES):
            flags |= above(load(vector, at + first + j, LANES), threshold) << np.uint64(j)
        while flags:
            state = first + np.int64(trailing_zeros(flags))
            live[np.uint32(count)], weights[np.uint32(count)] = state, vector.flat[at + state]
            flags &= flags - np.uint64(1)
            count += 1
    return count


@_helper
def _total(vector: NDArray, at: int, width: int) -> float:
    partial = load(vector, at, LANES)
    for j in range(LANES, width, LANES):
        partial = partial + load(vector, at + j, LANES)
    return total(partial)


@_helper
def normalise(vector: NDArray, floor: float, mass: float) -> float:
    scale = _total(vector, 0, len(vector))
    for j in range(0, len(vector), LANES):
        store(vector, j, at_least(load(vector, j, LANES) * (mass / scale), floor))
    return scale


@_helper
def _add(table: NDArray, row: int, vector: NDArray) -> None:
    for j in range(0, len(vector), LANES):
        to = row * len(vector) + j
        store(table, to, load(table, to, LANES) + load(vector, j, LANES))
