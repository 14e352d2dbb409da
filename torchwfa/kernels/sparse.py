"""Products with sparse matrices."""

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from torchwfa.kernels.jit import kernel


def advance(states: NDArray, B: csr_array, symbols: NDArray) -> NDArray:
    """states[b] · B_symbols[b], unnormalised. states [batch, k]; B [symbols · k, k]; symbols in range."""
    moved = np.zeros(states.shape)
    _advance(np.ascontiguousarray(states), *parts(B), np.ascontiguousarray(symbols, dtype=np.int64), moved)
    return moved


def product(matrix: csr_array, dense: NDArray) -> NDArray:
    """matrix @ dense [columns, n], in the matrix's dtype, at several times scipy's speed."""
    out = np.zeros((matrix.shape[0], dense.shape[1]), dtype=matrix.dtype)
    _gather(matrix.indptr, matrix.indices, matrix.data, np.ascontiguousarray(dense, dtype=matrix.dtype), out)
    return out


def parts(matrix: csr_array) -> tuple[NDArray, NDArray, NDArray]:
    """A matrix as compiled code takes it: row starts, columns and weights, always of the same types."""
    return (
        matrix.indptr.astype(np.int32, copy=False),
        matrix.indices.astype(np.int32, copy=False),
        matrix.data.astype(np.float64, copy=False),
    )


@kernel()
def _advance(
    states: NDArray, rows: NDArray, columns: NDArray, weights: NDArray, symbols: NDArray, moved: NDArray
) -> None:
    batch, k = states.shape
    for b in range(batch):
        for i in range(k):
            weight = states[b, i]
            if weight != 0:
                row = symbols[b] * k + i
                for entry in range(np.uint32(rows[row]), np.uint32(rows[row + 1])):
                    moved[b, np.uint32(columns[entry])] += weight * weights[entry]


@kernel(fastmath={"contract"})
def _gather(rows: NDArray, columns: NDArray, weights: NDArray, dense: NDArray, out: NDArray) -> None:
    for row in range(len(rows) - 1):
        for entry in range(np.uint32(rows[row]), np.uint32(rows[row + 1])):
            weight, column = weights[entry], np.uint32(columns[entry])
            for j in range(dense.shape[1]):
                out[row, j] += weight * dense[column, j]
