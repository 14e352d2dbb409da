"""Algorithm 1: read an automaton off the SVD of its Hankel matrix."""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from torchwfa.spectral.svd import SVD


class HankelBlocks(Protocol):
    """What recovery needs of a Hankel matrix besides its SVD. See `Hankel` for the shapes."""

    def start_rows(self, right: NDArray) -> NDArray: ...
    def shifts(self, left: NDArray, right: NDArray) -> NDArray: ...
    def empty_future(self) -> NDArray: ...


def recover(hankel: HankelBlocks, svd: SVD) -> tuple[NDArray, NDArray, NDArray]:
    """With H ≈ U D Vᵀ: the starts H[ε, :] V, each B_σ = (UD)⁺ H_σ V, and the final vector (UD)⁺ H[:, ε].

    Shapes: [starts, k], [symbols, k, k] and [k]. The final vector is scaled to length 1.
    """
    left = svd.U / svd.D
    final = left.T @ hankel.empty_future()
    scale = np.linalg.norm(final)
    return hankel.start_rows(svd.V) * scale, hankel.shifts(left, svd.V), final / scale
