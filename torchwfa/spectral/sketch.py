"""Algorithm 2's compressed Hankel matrix: H_c = Σ_t φ(past_t) ψ(future_t)ᵀ. H itself is never built."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numba import njit
from numpy.typing import NDArray
from scipy import linalg

from torchwfa.data.strings import Alphabet, Strings
from torchwfa.spectral.projection import Projection, default_size
from torchwfa.spectral.svd import SVD, truncated_svd
from torchwfa.spectral.tape import Tape, longest_future
from torchwfa.spectral.windows import SHRINKAGE, Spectrum, View

_PART_STEPS = 50_000
# Neighbouring positions share symbols, so the noise is a little above that of independent ones.
_NOISE_MARGIN = 1.15


class Sums(NamedTuple):
    """Each is [size, size], and a sum over positions, so those of two shards add up."""

    cross: NDArray
    """H_c"""
    pasts: NDArray
    """Half of Σ φφᵀ: the whole is this plus its transpose."""
    futures: NDArray
    """Half of Σ ψψᵀ."""

    @classmethod
    def zeros(cls, size: int) -> Sums:
        return cls(*np.zeros((3, size, size)))

    def accumulate(self, views: Iterable[View]) -> None:
        for view in views:
            _accumulate(*view.pasts, *view.futures, view.tape.sides, *self)

    def spectrum(self, views: Callable[[], Iterable[View]], rank: int, rng: np.random.Generator) -> Spectrum:
        """Whitened in the sketch's own space, the singular values are correlations of past and future."""
        (rows, left, row_freedom), (columns, right, column_freedom) = map(_whitening, self[1:])
        U, D, V = truncated_svd(
            left @ self.cross[np.ix_(rows, columns)].astype(left.dtype) @ right.T, rank, rng
        )
        folded = SVD(np.zeros((len(self.cross), len(D))), D, np.zeros((len(self.cross), len(D))))
        folded.U[rows], folded.V[columns] = left.T @ U, right.T @ V
        # The largest correlation that chance gives between so many features (Marchenko and Pastur, 1967).
        noise = (row_freedom**0.5 + column_freedom**0.5) / self.cross[0, 0] ** 0.5
        return Spectrum(folded, max(1, int((D > _NOISE_MARGIN * noise).sum())), views)


def sketched_spectrum(
    alphabet: Alphabet, strings: Strings, rank: int, rng: np.random.Generator, size: int | None = None
) -> Spectrum:
    size = size or default_size(alphabet, strings.num_steps)
    projection = Projection(alphabet, size, int(rng.integers(2**63)))
    future, sums = longest_future(alphabet, strings), Sums.zeros(size)

    def views() -> Iterator[View]:
        return views_of(projection, alphabet, strings, future)

    sums.accumulate(views())
    return sums.spectrum(views, rank, rng)


def views_of(projection: Projection, alphabet: Alphabet, strings: Strings, future: int) -> Iterator[View]:
    """The strings in parts, so that memory does not grow with them."""
    for part in strings.batches(_PART_STEPS):
        events, symbols = alphabet.events.occurring(part.symbols)
        own = alphabet._replace(events=events)
        yield projection.view(own, Tape.of(own, part._replace(symbols=symbols), future))


def _whitening(half: NDArray) -> tuple[NDArray, NDArray, float]:
    """The features [n] that occur; W [n, n], with W (C + cI) Wᵀ = I; and how many are really free."""
    used = np.flatnonzero(half.diagonal())
    half = half[np.ix_(used, used)]
    covariance = half + half.T + SHRINKAGE * np.eye(len(used))
    inverse, _ = linalg.lapack.dtrtri(linalg.cholesky(covariance, lower=True, check_finite=False), lower=True)
    return used, inverse.astype(np.float32), len(used) - SHRINKAGE * float(np.square(inverse).sum())


@njit(inline="always")
def _add_half_square(index: NDArray, value: NDArray, p: int, half: NDArray) -> None:
    for i in range(index.shape[1]):
        row, weight = np.uint32(index[p, i]), np.float64(value[p, i])
        half[row, row] += weight * weight / 2
        for j in range(i + 1, index.shape[1]):
            half[row, np.uint32(index[p, j])] += weight * value[p, j]


@njit(cache=True, nogil=True, fastmath={"contract"})
def _accumulate(
    past: NDArray,  # [positions, entries], with past_value
    past_value: NDArray,
    future: NDArray,  # [positions, entries], with future_value
    future_value: NDArray,
    sides: NDArray,  # [positions]
    cross: NDArray,  # in and out: [size, size], as are the next two
    pasts: NDArray,
    futures: NDArray,
) -> None:
    # One matrix at a time, so that it stays in the cache.
    for p in range(len(sides)):
        if sides[p]:
            for i in range(past.shape[1]):
                row, weight = np.uint32(past[p, i]), np.float64(past_value[p, i])
                for j in range(future.shape[1]):
                    cross[row, np.uint32(future[p, j])] += weight * future_value[p, j]
    for p in range(len(sides)):
        if sides[p]:
            _add_half_square(past, past_value, p, pasts)
    for p in range(len(sides)):
        if sides[p]:
            _add_half_square(future, future_value, p, futures)
