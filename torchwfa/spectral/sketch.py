"""Algorithm 2's compressed Hankel matrix: H_c = Σ_t φ(past_t) ψ(future_t)ᵀ. H itself is never built."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import linalg

from torchwfa.data.shard import PART_STEPS, WHOLE, Shard
from torchwfa.data.strings import Alphabet, Strings
from torchwfa.kernels.jit import helper, kernel
from torchwfa.spectral.projection import Projection, default_size
from torchwfa.spectral.svd import SVD, truncated_svd
from torchwfa.spectral.tape import WINDOW, Tape, longest_future
from torchwfa.spectral.windows import SHRINKAGE, Spectrum, View, Windows

_USUAL_ENTRIES = 1 + WINDOW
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
            _accumulate(view.pasts, view.futures, view.tape.sides, self)

    def factored(self, rank: int, rng: np.random.Generator) -> tuple[SVD, int, float]:
        """The SVD, the rank and the noise, as in `Spectrum`.

        Whitened in the sketch's own space, the singular values are correlations of past and future.
        """
        (rows, left, row_freedom), (columns, right, column_freedom) = map(_whitening, self[1:])
        U, D, V = truncated_svd(
            left @ self.cross[np.ix_(rows, columns)].astype(left.dtype) @ right.T, rank, rng
        )
        folded = SVD(np.zeros((len(self.cross), len(D))), D, np.zeros((len(self.cross), len(D))))
        folded.U[rows], folded.V[columns] = left.T @ U, right.T @ V
        # The largest correlation that chance gives between so many features (Marchenko and Pastur, 1967).
        noise = _NOISE_MARGIN * (row_freedom**0.5 + column_freedom**0.5) / self.cross[0, 0] ** 0.5
        return folded, max(1, int((D > noise).sum())), float(noise)


def sketched_spectrum(
    alphabet: Alphabet,
    strings: Strings,
    rank: int,
    rng: np.random.Generator,
    size: int | None = None,
    shard: Shard = WHOLE,
) -> Spectrum:
    """Each rank sketches its own shard, and the first factors the sum."""
    size = size or default_size(alphabet, strings.num_steps + shard.stored_steps)
    projection = Projection(alphabet, size, int(rng.integers(2**63)))
    future, sums = longest_future(alphabet, strings), Sums.zeros(size)

    def views() -> Iterator[View]:
        for part in shard.parts(alphabet, strings):
            yield from views_of(projection, *part, future)

    sums.accumulate(views())
    svd, above, noise = shard.ranks.led(partial(Sums(*shard.ranks.summed(sums)).factored, rank, rng))
    return Spectrum(svd, above, views, noise, shard.ranks)


def views_of(projection: Projection, alphabet: Alphabet, strings: Strings, future: int) -> Iterator[View]:
    """The strings in parts, so that memory does not grow with them."""
    for part in strings.batches(PART_STEPS):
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


@kernel(fastmath={"contract"})
def _accumulate(pasts: Windows, futures: Windows, sides: NDArray, sums: Sums) -> None:
    # With the usual number of entries as a constant, the loops unroll and their cache misses overlap.
    if pasts.value.shape[1] == futures.value.shape[1] == _USUAL_ENTRIES:
        _add_products(pasts, futures, sides, sums, _USUAL_ENTRIES, _USUAL_ENTRIES)
    else:
        _add_products(pasts, futures, sides, sums, pasts.value.shape[1], futures.value.shape[1])
    # The empty window's entry is always 1, so its products are already in H_c.
    for i in range(len(sums.cross)):
        share = 1 if i else 0.5
        sums.pasts[0, i], sums.futures[0, i] = share * sums.cross[i, 0], share * sums.cross[0, i]


@helper(forceinline=True, fastmath={"contract"})
def _add_products(pasts: Windows, futures: Windows, sides: NDArray, sums: Sums, m: int, n: int) -> None:
    """One matrix at a time, so that it stays in the cache. m and n count the entries of each."""
    cross, (past, past_value), (future, future_value) = sums.cross, pasts, futures
    for p in range(len(sides)):
        if sides[p]:
            for i in range(m):
                row, weight = np.uint32(past[p, i]), np.float64(past_value[p, i])
                for j in range(n):
                    cross[row, np.uint32(future[p, j])] += weight * future_value[p, j]
    _add_half_squares(past, past_value, sides, sums.pasts, m)
    _add_half_squares(future, future_value, sides, sums.futures, n)


@helper(forceinline=True, fastmath={"contract"})
def _add_half_squares(feature: NDArray, value: NDArray, sides: NDArray, half: NDArray, entries: int) -> None:
    for p in range(len(sides)):
        if sides[p]:
            for i in range(1, entries):
                row, weight = np.uint32(feature[p, i]), np.float64(value[p, i])
                half[row, row] += weight * weight / 2
                for j in range(i + 1, entries):
                    half[row, np.uint32(feature[p, j])] += weight * value[p, j]
