"""The truncated SVD of a sparse matrix."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import linalg, sparse

_DENSE_UP_TO = 300
_POWER_ITERATIONS = 5


class SVD(NamedTuple):
    """H ≈ U diag(D) Vᵀ, largest values first."""

    U: NDArray
    D: NDArray
    V: NDArray

    def truncated(self, rank: int) -> "SVD":
        return SVD(self.U[:, :rank], self.D[:rank], self.V[:, :rank])


def truncated_svd(matrix: sparse.csr_array, rank: int, rng: np.random.Generator) -> SVD:
    """At most `rank` singular triples, leaving out those that are zero to rounding."""
    if min(matrix.shape) <= max(_DENSE_UP_TO, 2 * rank):
        U, D, Vt = np.linalg.svd(matrix.toarray(), full_matrices=False)
    else:
        # Subspace iteration (Halko, Martinsson and Tropp, 2011): unlike Lanczos, it cannot fail to converge.
        sample = matrix @ rng.standard_normal((matrix.shape[1], rank + 16))
        for _ in range(_POWER_ITERATIONS):
            sample = matrix @ (matrix.T @ linalg.lu(sample, permute_l=True)[0])
        basis = np.linalg.qr(sample)[0]
        U, D, Vt = np.linalg.svd((matrix.T @ basis).T, full_matrices=False)
        U = basis @ U
    return SVD(U, D, Vt.T).truncated(min(rank, int((D > 1e-10 * D[0]).sum())))
