"""Tensor-train random projections of pasts and futures.

A window is projected by multiplying one random core for each factor of each of its symbols. Every core is
a signed cyclic shift (a TensorSketch: Pagh, 2013), so the product has a single entry, and costs one
addition to find however large the sketch is.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from torchwfa.data.strings import Alphabet
from torchwfa.kernels.jit import kernel
from torchwfa.spectral.tape import GAP, WINDOW, Tape
from torchwfa.spectral.windows import View, Windows

MIN_SIZE, MAX_SIZE = 16, 4096
_LARGEST_DEFAULT_SIZE = 1024


class Projection:
    """Maps windows to `size` features: one for the empty window, and a block for each length.

    With several sensors, a last block holds the nearest symbol's readings one by one. Whole symbols may
    never repeat, and those still do.
    """

    def __init__(self, alphabet: Alphabet, size: int, seed: int) -> None:
        rng, radices = np.random.default_rng(seed), _radices(alphabet)
        num_readings = _count_readings(alphabet)
        readings = min(num_readings, size // 2)
        single = min(math.prod(radices), (size - readings) // 2)
        longer, extra = divmod(size - 1 - readings - single, WINDOW - 1)
        self._widths = np.array([single, longer + extra, *[longer] * (WINDOW - 2)])
        self._offsets = 1 + self._widths.cumsum() - self._widths

        # [factors, values, direction, place in the window]
        shape = (len(radices), max(radices), 2, WINDOW)
        self._shifts = rng.integers(2**20, size=shape)
        self._signs = rng.choice(np.array([-1, 1], np.int8), shape)
        if single == math.prod(radices):  # there is room for single symbols never to collide
            strides = np.cumprod([1, *radices[:-1]])
            self._shifts[..., 0] = (strides[:, None] * np.arange(max(radices)))[..., None]
        self._reading_index = size - readings + rng.permutation(num_readings) % max(readings, 1)
        self._reading_signs = rng.choice(np.array([-1, 1], np.float32), num_readings)

    def view(self, alphabet: Alphabet, tape: Tape) -> View:
        action, digits = _digits(alphabet, tape)
        factor = np.arange(digits.shape[1])
        shifts, signs = self._shifts[factor, digits].sum(axis=1), self._signs[factor, digits].prod(axis=1)
        readings = digits[:, :0]
        if len(self._reading_index):
            radices = np.array(_radices(alphabet)[1:])
            place = action[:, None] * radices.sum() + radices.cumsum() - radices + digits[:, 1:]
            readings = np.hstack([digits[:, :1], _radices(alphabet)[0] + place])
        nearest = self._reading_index[readings], self._reading_signs[readings]

        def windows(side: int, longest: int, weights: NDArray) -> Windows:
            cores = np.ascontiguousarray(shifts[:, side], np.uint32), signs[:, side].astype(np.float32)
            blocks = self._offsets[:longest].astype(np.uint32), self._widths[:longest].astype(np.uint32)
            shape = len(tape.symbols), 1 + longest + readings.shape[1]
            found = Windows(np.zeros(shape, np.int32), np.zeros(shape, np.float32))
            _project(tape.symbols, weights, side, *cores, *blocks, *nearest, *found)
            return found

        pasts = windows(0, WINDOW, np.ones_like(tape.weights))
        return View(alphabet, tape, pasts, windows(1, tape.future, tape.weights))


def default_size(alphabet: Alphabet, steps: int) -> int:
    """Room for single symbols or readings not to collide, and more where the data can fill it."""
    distinct = _count_readings(alphabet) or math.prod(_radices(alphabet))
    return int(np.clip(max(2 * distinct, math.sqrt(steps) / 2), 8 * MIN_SIZE, _LARGEST_DEFAULT_SIZE))


def _radices(alphabet: Alphabet) -> Sequence[int]:
    """How many values each digit of a symbol takes: its action and level, or a mark; then each reading."""
    return [alphabet.reward_levels.numel() + 1, *(size + 2 for size in alphabet.factor_sizes)]


def _count_readings(alphabet: Alphabet) -> int:
    first, *others = _radices(alphabet)
    return first + (alphabet.num_actions + 1) * sum(others) if len(others) > 1 else 0


def _digits(alphabet: Alphabet, tape: Tape) -> tuple[NDArray, NDArray]:
    """The action [symbols] and the digits [symbols, factors + 1] of each event, and then of each mark."""
    action, level = alphabet.events.action.numpy(), alphabet.events.level.numpy()
    action = np.append(action, np.full(len(tape.marks), alphabet.num_actions))
    move = action * alphabet.reward_levels.shape[1] + np.pad(level, (0, len(tape.marks)))
    readings = np.vstack([alphabet.events.columns(alphabet.num_readings), tape.marks])
    beyond = readings - alphabet.num_readings
    return action, np.column_stack([move, np.where(beyond < 0, readings, beyond + alphabet.factor_sizes)])


@kernel()
def _project(
    symbols: NDArray,  # [slots]
    weights: NDArray,  # [slots]
    side: int,  # 0 for the past, 1 for the future
    shifts: NDArray,  # [symbols, places]: the product of each symbol's cores
    signs: NDArray,  # [symbols, places]
    offsets: NDArray,  # [lengths]: where each block begins
    widths: NDArray,  # [lengths]
    reading_index: NDArray,  # [symbols, readings]
    reading_signs: NDArray,  # [symbols, readings]
    index: NDArray,  # out: [slots, entries]
    value: NDArray,  # out: [slots, entries]
) -> None:
    longest, direction = len(widths), 2 * side - 1
    for p in range(len(symbols)):
        if symbols[p] == GAP:
            continue
        shift, weight, at = np.uint32(0), np.float32(1), p + side
        value[p, 0] = weight
        for place in range(longest):
            if symbols[at] == GAP:
                break
            symbol = np.uint32(symbols[at])
            if place == 0:
                for j in range(reading_index.shape[1]):
                    index[p, 1 + longest + j] = reading_index[symbol, j]
                    value[p, 1 + longest + j] = reading_signs[symbol, j] * weights[at]
            shift = np.uint32(shift + shifts[symbol, place])
            weight = weight * signs[symbol, place] * weights[at]
            index[p, 1 + place], value[p, 1 + place] = offsets[place] + shift % widths[place], weight
            at += direction
