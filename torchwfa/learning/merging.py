"""Merge the states that the data cannot tell apart, or that do not pay for themselves."""

import math
from typing import NamedTuple

import numpy as np
import torch
from numba.cpython.unsafe.numbers import trailing_zeros
from numpy.typing import NDArray

from torchwfa.deadline import seconds_left
from torchwfa.kernels.jit import kernel
from torchwfa.kernels.posterior import LANES
from torchwfa.kernels.simd import above, at_least, at_most, load, store, total, where_below, widened
from torchwfa.learning.corpus import Corpus
from torchwfa.learning.em import Fit, em
from torchwfa.learning.likelihood import Likelihood
from torchwfa.models.model import Model
from torchwfa.threads import side_by_side

_SAMPLE_STEPS, _EM_STEPS, _EM_STEPS_UNTARGETED, _MOST_TRIES = 100_000, 20, 4, 5
_LIKELY = np.float32(0.003)


class _Pair(NamedTuple):
    kept: int
    dropped: int
    loss: float


def pruned(likelihood: Likelihood, best: Fit) -> Fit:
    """Merge states for as long as that raises the score."""
    tries = min(_MOST_TRIES, 1 + _SAMPLE_STEPS // likelihood.num_steps)
    while best.k > 1 and seconds_left():
        price, merges = best.price / best.k, _cheapest_merges(likelihood, best)
        cheap = [pair for pair in merges if pair.loss < 2 * price]
        groups = [cheap[: len(cheap) >> halvings] for halvings in range(len(cheap).bit_length())]
        # Refitting wins back much of a merge's loss, so the cheapest are tried even if they look dear.
        groups += [[pair] for pair in merges[bool(cheap) : tries] if pair.loss < 10 * price]
        fits = (_merged(likelihood, best, pairs, best.score) for pairs in groups)
        if (smaller := next((fit for fit in fits if fit.score > best.score), None)) is None:
            break
        best = smaller
    return best


def shrunk(likelihood: Likelihood, best: Fit, num_states: int) -> Fit:
    """Merge states until there are this many, whatever it costs."""
    while best.k > num_states:
        best = merged(likelihood, best, (best.k - num_states + 1) // 2)
    return best


def merged(likelihood: Likelihood, fit: Fit, count: int) -> Fit:
    """With so many of the cheapest pairs merged."""
    return _merged(likelihood, fit, _cheapest_merges(likelihood, fit)[:count], None)


def merge_losses(model: Model, visits: NDArray, corpus: Corpus) -> NDArray:
    """The log-likelihood that merging each pair of states would lose, [k, k].

    As in Petrov et al. (2006), a merge is priced at one position at a time, with the rest left as it is.
    visits: [k], how often each state is occupied.
    """
    k = model.num_states
    width = -(-k // LANES) * LANES
    share, shares = (
        (visits[:, None] + 1e-6) / (visits[:, None] + visits + 2e-6),
        np.zeros((2, k, width), np.float32),
    )
    shares[..., :k] = share, share.T

    def of(part: Corpus) -> NDArray:
        losses, ratios = np.zeros((k, width)), np.ones((k, width))
        _add_losses(*part.messages(model), *shares, ratios, np.zeros(k, dtype=np.int64), losses)
        return np.asarray(losses - np.log(ratios))[:, :k]

    losses = np.sum(side_by_side(of, corpus.short_parts()), axis=0)
    return np.asarray(losses + losses.T)


def _cheapest_merges(likelihood: Likelihood, fit: Fit) -> list[_Pair]:
    """Disjoint pairs of states, the cheapest to merge first."""
    sample = likelihood.corpus.head(_SAMPLE_STEPS)
    losses = merge_losses(fit.model, fit.counts.occupancy.numpy(), sample)
    losses *= likelihood.num_steps / sample.num_steps
    likelihood.spend(sample.num_steps * (fit.k + 16) ** 2 / 10)
    indices = np.array(np.triu_indices(fit.k, 1))
    pairs, taken = [], set[int]()
    for i, j in indices.T[losses[*indices].argsort(stable=True)].tolist():
        if i not in taken and j not in taken:
            pairs.append(_Pair(i, j, float(losses[i, j])))
            taken |= {i, j}
    return pairs


def _merged(likelihood: Likelihood, fit: Fit, pairs: list[_Pair], target: float | None) -> Fit:
    into = torch.arange(fit.k)
    for kept, dropped, _ in pairs:
        into[dropped] = kept
    steps = _EM_STEPS_UNTARGETED if target is None else _EM_STEPS
    return em(likelihood, likelihood.m_step(fit.counts.merged(into)), steps, target)


@kernel()
def _add_losses(
    forward: NDArray,  # [positions, width]
    backward: NDArray,  # [positions, width]
    share: NDArray,  # [k, width]: each state's share of a pair's visits
    rest: NDArray,  # [k, width]: and the other's
    ratios: NDArray,  # in and out: [k, width]. Logarithms are slow, so ratios are multiplied up first.
    pending: NDArray,  # in and out: [k], how many each row of those has taken since that was checked
    losses: NDArray,  # in and out: [k, width], each position counted in the row of the likelier state
) -> None:
    width = share.shape[1]
    for at in range(0, forward.size, width):
        whole = np.float32(0)
        for j in range(at, at + width, LANES):
            whole += total(load(forward, j, LANES) * load(backward, j, LANES))
        for first in range(0, width, LANES):
            posterior = load(forward, at + first, LANES) * load(backward, at + first, LANES)
            likely = above(posterior, _LIKELY * whole)
            while likely:
                i = first + np.int64(trailing_zeros(likely))
                likely &= likely - np.uint64(1)
                row, own_arriving, own_leaving = i * width, forward.flat[at + i], backward.flat[at + i]
                for j in range(0, width, LANES):
                    arriving, leaving = load(forward, at + j, LANES), load(backward, at + j, LANES)
                    moved = (
                        load(share, row + j, LANES) * arriving + load(rest, row + j, LANES) * -own_arriving
                    )
                    change = moved * (leaving + -own_leaving) * (np.float32(-1) / whole)
                    change = where_below(arriving * leaving, own_arriving * own_leaving, change)
                    ratio = at_most(at_least(widened(change) + 1.0, 1e-8), 1e8)
                    store(ratios, row + j, load(ratios, row + j, LANES) * ratio)
                pending[i] = (pending[i] + 1) % 32
                for j in range(0 if pending[i] else width):
                    if not 1e-40 < ratios[i, j] < 1e40:
                        losses[i, j] -= math.log(ratios[i, j])
                        ratios[i, j] = 1.0
