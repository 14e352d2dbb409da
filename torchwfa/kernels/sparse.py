"""One step of a batch of states through sparse matrices, for processes too large for a dense B."""

import numpy as np
from numba import njit
from numpy.typing import NDArray
from scipy.sparse import csr_array


def advance(states: NDArray, B: csr_array, symbols: NDArray) -> NDArray:
    """states[b] · B_symbols[b], unnormalised. states [batch, k]; B [symbols · k, k]; symbols in range."""
    return _advance(np.ascontiguousarray(states), *parts(B), np.ascontiguousarray(symbols, dtype=np.int64))


def parts(matrix: csr_array) -> tuple[NDArray, NDArray, NDArray]:
    """A matrix as compiled code takes it: row starts, columns and weights, always of the same types."""
    return (
        matrix.indptr.astype(np.int32, copy=False),
        matrix.indices.astype(np.int32, copy=False),
        matrix.data.astype(np.float64, copy=False),
    )


@njit(cache=True, nogil=True)
def _advance(states: NDArray, rows: NDArray, columns: NDArray, weights: NDArray, symbols: NDArray) -> NDArray:
    batch, k = states.shape
    moved = np.zeros((batch, k))
    for b in range(batch):
        for i in range(k):
            weight = states[b, i]
            if weight != 0:
                row = symbols[b] * k + i
                for entry in range(np.uint32(rows[row]), np.uint32(rows[row + 1])):
                    moved[b, np.uint32(columns[entry])] += weight * weights[entry]
    return moved
