"""Starts for a fit, made from the last one: with more states, with noise, or with other ties."""

from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray

from torchwfa.learning.likelihood import Likelihood
from torchwfa.models.counts import Counts, tally
from torchwfa.models.model import Model

_LEAK = 0.01
_PATH_STEPS, _MOST_ARCS, _SHRINKAGE = 400_000, 100, 5


def with_copies(model: Model, num_states: int) -> Model:
    """The same process on more states: new state j is a copy of state j mod k."""
    return model.remap(torch.arange(num_states) % model.num_states)


def perturbed(
    likelihood: Likelihood, model: Model, share: float, noise: float, generator: torch.Generator
) -> Model:
    """Mix in a share of the prior, so that no weight is stuck at 0, and jitter the logits."""
    mixed = likelihood.m_step(model.probabilities(), share / (1 - share))
    # The factors' logits add up, so they share the noise.
    scales = noise, noise, noise, noise * model.num_factors**-0.5
    pairs = zip(mixed.logits(), scales, strict=True)
    return mixed.with_logits(
        [
            table + scale * torch.randn(table.shape, generator=generator, dtype=table.dtype)
            for table, scale in pairs
        ]
    )


def tied(likelihood: Likelihood, model: Model) -> Model:
    """With each state showing, after any action, what it shows on the whole."""
    together = likelihood.m_step(likelihood.e_step(model.untied())[0].tied(2))
    return replace(model, termination=together.termination, emission=together.emission)


def replicated(likelihood: Likelihood, model: Model, copies: int, generator: torch.Generator) -> Model:
    """Copies of the automaton, weakly joined: which copy it is in can carry a cue for a long time."""
    larger = with_copies(model, copies * model.num_states)
    block = torch.arange(larger.num_states) // model.num_states
    weight = torch.where(block[:, None] == block, 1, _LEAK) * copies
    joined = replace(larger, transition=(larger.by_level() * weight[:, None]).flatten(2))
    return perturbed(likelihood, joined, share=0.02, noise=0.7, generator=generator)


def split_by_memory(
    likelihood: Likelihood, model: Model, num_states: int, generator: torch.Generator
) -> Model:
    """Up to so many states, by splitting those whose way out depends on their way in."""
    corpus, k = likelihood.corpus.head(_PATH_STEPS), model.num_states
    path = corpus.sample_path(
        model, np.random.default_rng(int(torch.randint(2**31, (), generator=generator)))
    )
    likelihood.spend(len(path) * (300 + 4 * k))
    move, _ = corpus.positions()
    way_in = np.where(move < 0, -1, move * k + np.roll(path, 1))
    way_out = np.roll(np.where(move < 0, -1, move * k + path), -1)
    visits = np.split(path.argsort(stable=True), np.bincount(path, minlength=k).cumsum()[:-1])
    evidence, sides = zip(*(_dependence(way_in[at], way_out[at]) for at in visits), strict=True)
    chosen = np.argsort(evidence)[::-1][: num_states - k]
    for new, old in enumerate(chosen, start=k):
        path[visits[old][sides[old]]] = new
    counted = likelihood.m_step(corpus.counts_along(path, k + len(chosen), model.num_contexts))
    copied = model.remap(torch.from_numpy(np.concatenate([np.arange(k), chosen])))
    mixed = Counts(
        *(
            new.lerp(old, 0.3)
            for new, old in zip(counted.probabilities(), copied.probabilities(), strict=True)
        )
    )
    return perturbed(likelihood, likelihood.m_step(mixed, 0), share=0.02, noise=0.1, generator=generator)


def _dependence(way_in: NDArray, way_out: NDArray) -> tuple[float, NDArray]:
    """The χ² of the top singular pair of their whitened table, less its noise; and each visit's side."""
    if len(way_in) == 0:
        return -np.inf, np.zeros(0, bool)
    rows, columns = _numbered(way_in), _numbered(way_out)
    table = tally((rows, columns), (rows.max() + 1, columns.max() + 1)).double().numpy()
    ins, outs = table.sum(axis=1), table.sum(axis=0)
    spread = np.sqrt(np.outer(ins + _SHRINKAGE, outs + _SHRINKAGE) / len(rows))
    U, D, _ = np.linalg.svd((table - np.outer(ins, outs) / len(rows)) / spread, full_matrices=False)
    noise = sum((uses / (uses + _SHRINKAGE)).sum() ** 0.5 for uses in (ins, outs))
    return D[0] ** 2 - noise**2, U[rows, 0] > 0


def _numbered(arcs: NDArray) -> NDArray:
    """From 0, commonest first, with one number for all the rarest."""
    _, inverse, counts = np.unique(arcs, return_inverse=True, return_counts=True)
    return np.minimum((-counts).argsort(stable=True).argsort(), _MOST_ARCS)[inverse]
