"""Algorithm 1's Hankel matrix, which has a row for each common past and a column for each common future.

H[u, v] = Σ_t [the past at t ends in u] · [the future at t begins with v], with futures weighted as if
their actions were uniform. Rows and columns are whitened: scaled by 1/√(count + c).
"""

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from torchwfa.data.strings import Alphabet, Strings
from torchwfa.kernels.jit import kernel
from torchwfa.spectral.svd import SVD, truncated_svd
from torchwfa.spectral.tape import GAP, WINDOW, Tape, longest_future
from torchwfa.spectral.windows import SHRINKAGE, Spectrum, View, Windows

MAX_SYMBOLS = 10_000
MAX_STEPS = 2_000_000
# A longer window that is rarer than this adds more noise than signal.
_LEAST_COUNT = 10
_MOST_WINDOWS = 5000  # of each length; all together must be numbered by 16 bits
_MAX_TABLE_CELLS = 2**24
# The noise's top singular value is itself an estimate.
_NOISE_MARGIN = 1.05


def exact_spectrum(alphabet: Alphabet, strings: Strings, rank: int, rng: np.random.Generator) -> Spectrum:
    if alphabet.num_events > MAX_SYMBOLS:
        raise ValueError(
            f"the Hankel matrix would be over {alphabet.num_events:,} different steps, past the limit of "
            f"{MAX_SYMBOLS:,}; use init=sketch, and model=tt if there are several sensors"
        )
    strings = strings.head(MAX_STEPS)
    tape = Tape.of(alphabet, strings, longest_future(alphabet, strings))
    svd, above, noise, pasts, futures = factored(tape, rank, rng)
    return Spectrum(svd, above, lambda: [View(alphabet, tape, pasts, futures)], noise)


def factored(tape: Tape, rank: int, rng: np.random.Generator) -> tuple[SVD, int, float, Windows, Windows]:
    """The SVD, the rank and the noise, as in `Spectrum`, and the pasts and futures that they are over."""
    pasts, row_scale = _common_windows(tape, -1, WINDOW)
    futures, column_scale = _common_windows(tape, 1, tape.future)
    rows, columns, sums, differences = _cross(pasts, futures, tape.sides, row_scale, column_scale)
    # One side's share of H less the other's has H's noise, and no signal.
    matrix, noise = (
        sparse.csr_array((values, columns, rows), shape=(len(row_scale), len(column_scale)))
        for values in (sums, differences)
    )
    U, D, V = truncated_svd(matrix, rank, rng)
    floor = float(_NOISE_MARGIN * truncated_svd(noise, 1, rng).D.sum())
    svd = SVD(row_scale[:, None] * U, D, column_scale[:, None] * V)
    return svd, max(1, int((D > floor).sum())), floor, pasts, futures


def _common_windows(tape: Tape, direction: int, longest: int) -> tuple[Windows, NDArray]:
    """The common windows that run one way from each position, and the whitening scale of each."""
    shape, base = (len(tape.symbols), longest + 1), int(tape.symbols.max()) + 1
    windows = Windows(np.zeros(shape, np.int32), np.zeros(shape, np.float32))
    windows.value[:, 0] = tape.symbols != GAP
    weights = tape.weights if direction > 0 else np.ones_like(tape.weights)
    squares, shorter = [np.count_nonzero(windows.value[:, 0], keepdims=True)], 0
    for length in range(1, longest + 1):
        # A window is its shorter self and one more symbol.
        counts, masses = np.zeros((2, len(squares[-1]) * base))
        offset = length if direction > 0 else 1 - length
        _lengthen(*windows, length, shorter, base, tape.symbols, weights, offset, counts, masses)
        common = np.flatnonzero(counts >= (_LEAST_COUNT if length > 1 else 1))
        common = common[np.argsort(-counts[common], kind="stable")]
        common = common[: min(_MOST_WINDOWS, _MAX_TABLE_CELLS // base)]
        shorter += len(squares[-1])
        feature = np.zeros(max(len(counts), 1), np.int32)
        feature[common] = shorter + np.arange(len(common))
        _renumber(*windows, length, feature)
        squares.append(masses[common])
    return windows, ((np.concatenate(squares) + SHRINKAGE) ** -0.5).astype(np.float32)


@kernel()
def _lengthen(
    index: NDArray,  # in and out: [positions, entries]
    value: NDArray,  # in and out: [positions, entries]
    length: int,  # the entry to fill
    shorter: int,  # the first feature of the length before
    base: int,
    symbols: NDArray,  # [slots]
    weights: NDArray,  # [slots]
    offset: int,  # from a position to the symbol to add
    counts: NDArray,  # out: [keys]
    masses: NDArray,  # out: [keys], the sum of squared values
) -> None:
    for p in range(len(index)):
        if value[p, length - 1] != 0 and symbols[p + offset] != GAP:
            key = (index[p, length - 1] - shorter) * base + symbols[p + offset]
            index[p, length], value[p, length] = key, value[p, length - 1] * weights[p + offset]
            counts[key] += 1
            masses[key] += value[p, length] ** 2


@kernel()
def _renumber(index: NDArray, value: NDArray, length: int, feature: NDArray) -> None:
    """Replace keys by features, and drop those whose feature is 0."""
    for p in range(len(index)):
        index[p, length] = feature[index[p, length]]
        value[p, length] *= index[p, length] != 0


def _cross(
    pasts: Windows, futures: Windows, sides: NDArray, row_scale: NDArray, column_scale: NDArray
) -> tuple[NDArray, NDArray, NDArray, NDArray]:
    """Whitened H in CSR form: row starts, columns, values, and the values signed by side [positions]."""
    uses = np.bincount(pasts.feature[pasts.value * sides[:, None] != 0], minlength=len(row_scale))
    # Copied into the order of the rows, since fetching them from all over the tape would miss the cache.
    ends, shape = uses.cumsum() - uses, (uses.sum(), futures.feature.shape[1])
    reached, weights = np.empty(shape, np.uint16), np.empty(shape, np.float32)
    _sort_by_past(*pasts, *futures, sides, ends, reached, weights)
    most = min(reached.size, len(row_scale) * len(column_scale))
    rows, columns = np.zeros(len(ends) + 1, np.int32), np.empty(most + 1, np.int32)
    values, totals = np.empty((2, most), np.float32), np.zeros((2, len(column_scale)))
    _sum_rows(ends, reached, weights, row_scale, column_scale, *totals, rows, columns, *values)
    return rows, columns[: rows[-1]], values[0, : rows[-1]], values[1, : rows[-1]]


@kernel()
def _sort_by_past(
    past: NDArray,  # [positions, entries], with past_value
    past_value: NDArray,
    future: NDArray,  # [positions, entries], with future_value
    future_value: NDArray,
    sides: NDArray,  # [positions]
    ends: NDArray,  # [rows]: in, where each begins; out, where it ends
    reached: NDArray,  # out: [uses of a past, entries], with weights
    weights: NDArray,
) -> None:
    for p in range(len(sides)):
        for entry in range(past.shape[1]):
            if past_value[p, entry] * sides[p] != 0:
                to = np.uint32(ends[past[p, entry]])
                for j in range(future.shape[1]):
                    reached[to, j], weights[to, j] = future[p, j], future_value[p, j] * sides[p]
                ends[past[p, entry]] += 1


@kernel()
def _sum_rows(
    ends: NDArray,  # these three are from `_sort_by_past`
    reached: NDArray,
    weights: NDArray,
    row_scale: NDArray,  # [rows]
    column_scale: NDArray,  # [columns]
    total: NDArray,  # scratch: [columns], with signed
    signed: NDArray,
    rows: NDArray,  # these four are out, as `_cross` gives them
    columns: NDArray,
    sums: NDArray,
    differences: NDArray,
) -> None:
    size = 0
    for row in range(len(row_scale)):
        for at in range(np.uint32(ends[row - 1] if row else 0), np.uint32(ends[row])):
            for j in range(reached.shape[1]):
                column, weight = reached[at, j], weights[at, j]
                columns[np.uint32(size)] = column
                size += (total[column] == 0) & (weight != 0)
                total[column] += abs(weight)
                signed[column] += weight
        for at in range(rows[row], size):
            column = columns[at]
            scale = row_scale[row] * column_scale[column]
            sums[at], differences[at] = scale * total[column], scale * signed[column]
            total[column] = signed[column] = 0
        rows[row + 1] = size
