"""Merge the states that the data cannot tell apart, or that do not pay for themselves."""

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from torchwfa.deadline import seconds_left
from torchwfa.kernels.jit import kernel
from torchwfa.learning.corpus import Corpus
from torchwfa.learning.em import Fit, em
from torchwfa.learning.likelihood import Likelihood
from torchwfa.models.model import Model

_SAMPLE_STEPS, _EM_STEPS, _EM_STEPS_UNTARGETED, _MOST_TRIES = 100_000, 20, 4, 5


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
    losses, ratios, pending = np.zeros((k, k)), np.ones((k, k)), np.zeros(k, dtype=np.int64)
    share = (visits[:, None] + 1e-6) / (visits[:, None] + visits + 2e-6)
    for _, forward, backward in corpus.messages(model):
        _add_losses(forward, backward, share, *np.empty((3, k)), ratios, pending, losses)
    losses -= np.log(ratios)
    return losses + losses.T


def _cheapest_merges(likelihood: Likelihood, fit: Fit) -> list[_Pair]:
    """Disjoint pairs of states, the cheapest to merge first."""
    sample = likelihood.corpus.head(_SAMPLE_STEPS)
    losses = merge_losses(fit.model, fit.counts.occupancy.numpy(), sample)
    losses *= likelihood.num_steps / sample.num_steps
    likelihood.work += sample.num_steps * (fit.k + 16) ** 2 / 10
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


@kernel(fastmath={"contract", "reassoc"})
def _add_losses(
    forward: NDArray,  # [positions, width]
    backward: NDArray,  # [positions, width]
    share: NDArray,  # [k, k]: each state's share of a pair's visits
    arriving: NDArray,  # scratch: [k], with the next two
    leaving: NDArray,
    posterior: NDArray,
    ratios: NDArray,  # in and out: [k, k]. Logarithms are slow, so ratios are multiplied up a few at a time.
    pending: NDArray,  # in and out: [k], how many each row of those holds
    losses: NDArray,  # in and out: [k, k], each position counted in the row of the likelier state
) -> None:
    k = len(share)
    for t in range(len(forward)):
        whole = 1e-300
        for i in range(k):
            arriving[i], leaving[i] = forward[t, i], backward[t, i]
            posterior[i] = arriving[i] * leaving[i]
            whole += posterior[i]
        for i in range(k):
            if posterior[i] < 0.003 * whole:
                continue
            own_arriving, own_leaving, own_posterior = arriving[i], leaving[i], posterior[i]
            for j in range(k):
                moved = share[i, j] * (own_arriving + arriving[j]) - own_arriving
                ratio = min(max(1 + moved * (own_leaving - leaving[j]) / whole, 1e-8), 1e8)
                ratios[i, j] *= ratio if posterior[j] < own_posterior else 1.0
            pending[i] += 1
            if pending[i] == 32:
                pending[i] = 0
                for j in range(k):
                    losses[i, j] -= math.log(ratios[i, j])
                    ratios[i, j] = 1.0
