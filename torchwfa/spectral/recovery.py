"""Read a signed automaton off the SVD of its Hankel matrix."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from torchwfa.checks import USE_TENSOR_TRAIN, check_cells
from torchwfa.data.strings import Alphabet
from torchwfa.spectral.svd import SVD
from torchwfa.spectral.windows import Spectrum

_MAX_CELLS = 2**26


class Blocks(NamedTuple):
    """The other blocks of a Hankel matrix, between some `left` [rows, k] and `right` [columns, k]."""

    starts: NDArray
    """[starts, k]: H[ε, :] · right"""
    shifts: NDArray
    """[symbols…, k, k]: leftᵀ · H_σ · right, where H_σ[u, v] = H[u, σv]"""
    final: NDArray
    """[k, outputs]: leftᵀ · H[:, ε], for the probability and then for any other function of the past"""


def recover(blocks: Callable[[NDArray, NDArray], Blocks], svd: SVD) -> Blocks:
    """With H ≈ U D Vᵀ: the starts H[ε, :] V, each B_σ = (UD)⁺ H_σ V, and the final vector (UD)⁺ H[:, ε].

    The probability's final vector is scaled to length 1.
    """
    starts, shifts, final = blocks(svd.U / svd.D, svd.V)
    scale = np.linalg.norm(final[:, 0])
    return Blocks(starts * scale, shifts, final / scale)


def sampled_blocks(alphabet: Alphabet, spectrum: Spectrum, left: NDArray, right: NDArray) -> Blocks:
    """One pass over the data, at size k × k. Observations have one factor.

    Starts are the rows of `SignedWFA.starts`. Shifts are [actions, observations + 2, levels, k, k], given
    the action, and are 0 for an event that never occurs. The further outputs are the part of each action's
    reward that its levels round off.
    """
    k, (num_actions, num_levels), size = left.shape[1], alphabet.reward_levels.shape, alphabet.num_readings
    shape = (num_actions, size + 2, num_levels)
    check_cells("the shifted Hankel blocks", *shape, k, k, limit=_MAX_CELLS, advice=USE_TENSOR_TRAIN)
    shifts, counts = np.zeros((*shape, k, k)), np.zeros(shape)
    starts, beginnings, midway = np.zeros((size + 2, k)), np.zeros(size + 2), np.zeros(k)
    final = np.zeros((k, 1 + num_actions))
    for own, tape, pasts, futures in spectrum.views():
        positions = np.flatnonzero(tape.sides)
        events = np.column_stack([own.events.action, own.events.columns(size), own.events.level])
        code = np.ravel_multi_index(events.T, shape)[tape.symbols[positions + 1]]
        found, sizes = np.unique(code, return_counts=True)
        groups = np.split(positions[np.argsort(code, kind="stable")], sizes.cumsum()[:-1])
        for event, group in zip(zip(*np.unravel_index(found, shape), strict=True), groups, strict=False):
            before = pasts.times(left, group).astype(np.float64)
            shifts[event] += before.T @ (futures.times(right, group + 1) * tape.weights[group + 1, None])
            counts[event] += len(group)
            final[:, 0] += before.sum(axis=0)
            final[:, 1 + event[0]] += (
                num_actions * (tape.weights[group + 1] * tape.residuals[group + 1]) @ before
            )
            midway += futures.times(right, group).sum(axis=0, dtype=np.float64)
        openings = positions[tape.symbols[positions] >= own.num_events]
        kinds = tape.marks[tape.symbols[openings] - own.num_events, 0]
        np.add.at(starts, kinds, futures.times(right, openings))
        np.add.at(beginnings, kinds, 1)
    sums = shifts, counts, starts, beginnings, midway, final
    shifts, counts, starts, beginnings, midway, final = spectrum.ranks.summed(sums)

    # Divide out the uniform policy, and let the readings that were made stand for those that were missed.
    missed = counts[:, -1].sum(axis=1) / counts[:, :-2].sum(axis=(1, 2)).clip(min=1)
    shifts[:, :-2] *= 1 + missed[:, None, None, None, None]
    shifts *= num_actions
    seen, begun = beginnings[:-2].sum(), beginnings.sum() - beginnings[-2]
    starts[-1] = (starts[:-2].sum(axis=0) + starts[-1]) / begun if begun else midway / counts.sum()
    starts[-2] = midway / counts.sum()
    starts[:-2] /= max(seen, 1)
    return Blocks(starts, shifts, final)
