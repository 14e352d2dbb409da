"""The truncated SVD of a matrix, sparse or dense."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import linalg, sparse

from torchwfa.kernels.sparse import product

_FULL_UP_TO = 200
_POWER_ITERATIONS = 3
_SPARE_COLUMNS = 15


class SVD(NamedTuple):
    """H ≈ U diag(D) Vᵀ, largest values first."""

    U: NDArray
    D: NDArray
    V: NDArray

    def truncated(self, rank: int) -> SVD:
        return SVD(self.U[:, :rank], self.D[:rank], self.V[:, :rank])


def truncated_svd(matrix: NDArray | sparse.csr_array, rank: int, rng: np.random.Generator) -> SVD:
    """At most `rank` singular triples, leaving out those that are zero to rounding."""
    if min(matrix.shape) <= max(_FULL_UP_TO, 2 * rank):
        return full_svd(matrix, rank)
    # Subspace iteration (Halko, Martinsson and Tropp, 2011): unlike Lanczos, it cannot fail to converge.
    width = -(-(rank + _SPARE_COLUMNS) // 8) * 8  # whole SIMD registers
    transposed = matrix.T if isinstance(matrix, np.ndarray) else matrix.T.tocsr()
    sample = _times(matrix, rng.standard_normal((matrix.shape[1], width), dtype=matrix.dtype))
    for _ in range(_POWER_ITERATIONS):
        spread = linalg.lu(sample, permute_l=True, check_finite=False)[0]
        sample = _times(matrix, _times(transposed, spread))
    basis = linalg.qr(sample, mode="economic", check_finite=False)[0]
    V, D, U = full_svd(_times(transposed, basis), rank)
    return SVD(basis @ U, D, V)


def full_svd(matrix: NDArray | sparse.csr_array, rank: int) -> SVD:
    """The same by LAPACK, at a cost that is cubic in the size."""
    dense = matrix if isinstance(matrix, np.ndarray) else matrix.toarray()
    U, D, Vt = linalg.svd(dense, full_matrices=False, check_finite=False)
    return SVD(U, D, Vt.T).truncated(min(rank, int((D > 100 * np.finfo(D.dtype).eps * D[0]).sum())))


def _times(matrix: NDArray | sparse.csr_array, columns: NDArray) -> NDArray:
    return matrix @ columns if isinstance(matrix, np.ndarray) else product(matrix, columns)
