"""The pasts or the futures of a tape, as features."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from torchwfa.data.strings import Alphabet
from torchwfa.kernels.jit import kernel
from torchwfa.ranks import ALONE, Ranks
from torchwfa.spectral.svd import SVD
from torchwfa.spectral.tape import Tape

SHRINKAGE = 10
"""Imagined positions added to each feature before whitening, so that a rare one is not blown up."""

LARGEST_GUESS = 48
"""Singular values computed, unless more states are asked for."""


class Windows(NamedTuple):
    """A matrix [positions, features] with a few entries in each row. Feature 0 is the empty window."""

    feature: NDArray
    """[positions, entries] int32"""
    value: NDArray
    """[positions, entries] float32; 0 for an entry that is not used."""

    def times(self, matrix: NDArray, positions: NDArray) -> NDArray:
        """These rows [n], times a matrix [features, k]: float32 [n, k]."""
        result = np.zeros((len(positions), matrix.shape[1]), np.float32)
        _times(self.feature, self.value, np.ascontiguousarray(matrix, dtype=np.float32), positions, result)
        return result


class View(NamedTuple):
    """Some strings, as a Hankel matrix sees them: H = Σ pastᵀ future, over the positions that have a side."""

    alphabet: Alphabet
    tape: Tape
    pasts: Windows
    futures: Windows


class Spectrum(NamedTuple):
    """A Hankel matrix, exact or sketched, once it is factored."""

    svd: SVD
    """With the whitening folded into U and V, so that Uᵀ H V = diag(D)."""
    rank: int
    """How many singular values stand above the sampling noise."""
    views: Callable[[], Iterable[View]]
    """Another pass over the data."""
    noise: float
    """The singular value that chance alone can reach."""
    ranks: Ranks = ALONE
    """Those among whom the views are shared out."""


@kernel(fastmath={"contract"})
def _times(index: NDArray, value: NDArray, matrix: NDArray, positions: NDArray, result: NDArray) -> None:
    for n, p in enumerate(positions):
        for entry in range(index.shape[1]):
            row, weight = np.uint32(index[p, entry]), value[p, entry]
            for j in range(matrix.shape[1]):
                result[n, j] += weight * matrix[row, j]
