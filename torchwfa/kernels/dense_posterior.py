"""The forward-backward pass of `posterior.py`, for automata whose state fits in a register or two.

There, listing the likely states costs more than it saves. A step waits on the one before it, so several
strings take turns, and the processor overlaps their steps.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from torchwfa.kernels.jit import helper, kernel
from torchwfa.kernels.posterior import FLOOR, LANES, Layout, Sums, Text
from torchwfa.kernels.simd import at_least, load, store, total

TOGETHER = 4

_helper = helper(forceinline=True)
_ONE = np.float32(1)


class Messages(NamedTuple):
    """For the positions of `TOGETHER` strings; or of all, if they are to be kept."""

    predicted: NDArray  # [positions, width]: the state before each reading
    filtered: NDArray  # [positions, width]: and after it
    backward: NDArray  # [positions, width]: the likelihood of that reading and the later ones, to scale
    pending: NDArray  # [TOGETHER] float64: each string's likelihood, since a logarithm was last taken


def _sweep_of(width: int) -> Callable[..., float]:
    @_helper
    def forward(layout: Layout, text: Text, b: int, t: int, at: int, messages: Messages) -> float:
        """String b's position t. Returns the log-likelihood that it does not leave pending."""
        predicted, filtered, backward, pending = messages
        if t == 0:
            rows, row, move = text.first_rows, b, len(layout.context_rows) - 1
            state, scale = load(layout.starts, text.start.flat[b] * width, width), 1.0
        else:
            rows, row = text.rows_of, text.symbols.flat[text.begins.flat[b] + t - 1]
            move, k, scale = text.move_of.flat[row], layout.moves.shape[1], pending.flat[b % TOGETHER]
            state = load(layout.moves, move * k * width, width) * filtered.flat[at - width]
            for i in range(1, k):
                state = (
                    state + load(layout.moves, (move * k + i) * width, width) * filtered.flat[at - width + i]
                )
        factors, offset, log_scale = rows.shape[1], layout.context_rows.flat[move], 0.0
        gain = load(layout.shown, (offset + rows.flat[row * factors]) * width, width)
        for factor in range(1, factors):
            gain = gain * load(layout.shown, (offset + rows.flat[row * factors + factor]) * width, width)
            mass = total(gain)
            gain, scale = at_least(gain * (_ONE / mass), FLOOR), scale * mass
            if scale < 1e-200:
                log_scale, scale = log_scale + math.log(scale), 1.0
        mass = total(state * gain)
        store(predicted, at, state)
        store(filtered, at, at_least(state * gain * (_ONE / mass), FLOOR))
        store(backward, at, gain)
        scale *= mass
        if scale < 1e-200 or t == text.lengths.flat[b]:
            log_scale, scale = log_scale + math.log(scale), 1.0
        pending.flat[b % TOGETHER] = scale
        return log_scale

    @_helper
    def back(layout: Layout, text: Text, b: int, t: int, at: int, messages: Messages, sums: Sums) -> None:
        predicted, filtered, backward, _ = messages
        ahead, state, repeats = load(backward, at, width), load(predicted, at, width), text.repeats.flat[b]
        ahead = at_least(ahead * (_ONE / total(state * ahead)), FLOOR)
        store(backward, at, ahead)
        posterior = state * ahead * repeats
        if t == 0:
            rows, row, move = text.first_rows, b, len(layout.context_rows) - 1
            _add(sums.starts, text.start.flat[b], posterior)
        else:
            rows, row = text.rows_of, text.symbols.flat[text.begins.flat[b] + t - 1]
            move, k = text.move_of.flat[row], layout.moves.shape[1]
            before, earlier = load(filtered, at - width, width) * repeats, state * np.float32(0)
            for j in range(k):
                weight = backward.flat[at + j]
                earlier = earlier + load(layout.moves_back, (move * k + j) * width, width) * weight
                _add(sums.moves_back, move * k + j, before * weight)
            store(backward, at - width, load(backward, at - width, width) * earlier)
        for factor in range(rows.shape[1]):
            _add(
                sums.shown,
                layout.context_rows.flat[move] + rows.flat[row * rows.shape[1] + factor],
                posterior,
            )

    @_helper
    def _add(table: NDArray, row: int, vector: Any) -> None:
        store(table, row * width, load(table, row * width, width) + vector)

    @kernel()
    def sweep(
        layout: Layout, text: Text, sums: Sums, messages: Messages, counting: bool, keep: bool
    ) -> float:
        """The log-likelihood. keep: whether the messages have room for every position."""
        log_likelihood, base, lengths = 0.0, 0, text.lengths
        for first in range(0, len(lengths), TOGETHER):
            stop, longest = min(first + TOGETHER, len(lengths)), 0
            for b in range(first, stop):
                longest = max(longest, lengths.flat[b])
            begin = base
            for t in range(longest + 1):
                begin = base
                for b in range(first, stop):
                    if t <= lengths.flat[b]:
                        own = forward(layout, text, b, t, (begin + t) * width, messages)
                        log_likelihood += own * text.repeats.flat[b]
                    begin += lengths.flat[b] + 1
            for t in range(longest if counting else -1, -1, -1):
                begin = base
                for b in range(first, stop):
                    if t <= lengths.flat[b]:
                        back(layout, text, b, t, (begin + t) * width, messages, sums)
                    begin += lengths.flat[b] + 1
            base = begin * keep
        return log_likelihood

    return sweep


SWEEPS = {width: _sweep_of(width) for width in (LANES, 2 * LANES)}
"""By the width of a row."""
