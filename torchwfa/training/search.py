"""Choose the states: grow the automaton while that pays, and merge the states that do not."""

import logging
import math
from functools import partial
from operator import itemgetter
from typing import NamedTuple

import torch

from torchwfa.automata.tables import Tables
from torchwfa.checks import MAX_CELLS, MAX_LEARNED_STATES
from torchwfa.data.strings import Strings
from torchwfa.training.likelihood import Likelihood, free_weights, pooled
from torchwfa.training.merging import merge, merge_losses

log = logging.getLogger(__name__)

ROOMY = 16
"""Spare states smooth the way out of a poor optimum, and up to this many cost next to nothing."""

# In nats of log-likelihood. Akaike's price of a weight is 1, but the fit also chose which weights to use.
_PRICE_OF_A_WEIGHT, _PRICE_OF_A_STATE, _CLEAR_GAIN, _SETTLED = 1.25, 5.0, 20.0, 0.1
_EM_STEPS_AFTER_ADAM, _EM_STEPS_AFTER_MERGE, _EM_STEPS_AT_END = 8, 20, 30
_MOMENTUM = 0.8
_SMOOTHING, _POOLING = (0.1, 0.3, 1.0, 3.0), (10.0, 100.0, 1000.0)
_MOST_MEMORYLESS_STATES = 100
_TRIES = 2
_WORK_FOR_100_000_STEPS = 1e11
_LEAK = 0.02
_MERGE_SAMPLE = 200_000


class _Candidate(NamedTuple):
    """A fitted automaton. Its score estimates the log-likelihood that it would have on new data."""

    tables: Tables
    counts: Tables
    log_likelihood: float
    price: float

    @property
    def score(self) -> float:
        return self.log_likelihood - self.price

    @property
    def k(self) -> int:
        return self.tables.num_states


def search_states(
    likelihood: Likelihood,
    held_out: Strings,
    start: Tables,
    num_states: int | None,
    generator: torch.Generator,
) -> Tables:
    """The best automaton found from this start; with `num_states`, brought to exactly that size."""
    budget = _WORK_FOR_100_000_STEPS * math.sqrt(max(1, likelihood.strings.num_steps / 1e5))
    validated = partial(_validated, likelihood, held_out)
    best, failures = _improve(likelihood, start), 0
    while failures < _TRIES and likelihood.work < budget and _may_double(likelihood, best.k, num_states):
        grown = _improve(likelihood, _grow(likelihood, best.tables, generator))
        better = grown.score > best.score + _CLEAR_GAIN and validated(grown)[0] > validated(best)[0]
        failures = 0 if better else failures + 1
        if better or (grown.k <= best.k and grown.score > best.score):
            best = grown
    if num_states is not None and best.k > num_states:
        while best.k > num_states:
            pairs = _cheapest_merges(likelihood, best)[: (best.k - num_states + 1) // 2]
            best = _merged(likelihood, best, pairs)
        best = _settle(likelihood, likelihood.ascend(best.tables), _EM_STEPS_AFTER_ADAM)
    value, tables = validated(_settle(likelihood, best.tables, _EM_STEPS_AT_END))
    # Among many actions, what each observation means can be too thinly spread for any fit to find.
    sizes = likelihood.alphabet.factor_sizes
    if len(sizes) == 1 and sizes[0] <= (num_states or _MOST_MEMORYLESS_STATES):
        other_value, other = validated(_settle(likelihood, likelihood.memoryless(), steps=3))
        tables = other if other_value > value + _CLEAR_GAIN else tables
    return tables if num_states is None else _with_copies(tables, num_states)


def _validated(likelihood: Likelihood, held_out: Strings, candidate: _Candidate) -> tuple[float, Tables]:
    """The held-out strings' log-likelihood, and the candidate smoothed as much as suits them."""
    options = [likelihood.estimate(candidate.counts, strength) for strength in _SMOOTHING]
    options += [likelihood.estimate(pooled(candidate.counts, strength)) for strength in _POOLING]
    return max(((float(likelihood.of(tables, held_out)), tables) for tables in options), key=itemgetter(0))


def blur(
    likelihood: Likelihood, tables: Tables, share: float, noise: float, generator: torch.Generator
) -> Tables:
    """Mix in a share of the uninformed model, so that no weight is stuck at 0, and jitter the logits."""
    uninformed = likelihood.uninformed(tables.num_states)
    mixed = (own.lerp(base, share) for own, base in zip(tables, uninformed, strict=True))
    # The factors' logits add up, so they share the noise.
    shared = noise * len(tables.emission) ** -0.5
    pairs = zip(mixed, (noise, shared, noise, shared), strict=True)
    return Tables(
        *(own * (scale * torch.randn(own.shape, generator=generator)).exp() for own, scale in pairs)
    ).normalised()


def _improve(likelihood: Likelihood, tables: Tables) -> _Candidate:
    """Fit, then merge states for as long as that raises the score."""
    best = _settle(likelihood, likelihood.ascend(tables), _EM_STEPS_AFTER_ADAM)
    while best.k > 1:
        price, merges = best.price / best.k, _cheapest_merges(likelihood, best)
        # Refitting wins back much of a merge's loss, so the cheapest is tried even if it looks dear.
        pairs = [pair for pair in merges if pair.loss < 2 * price] or merges[: merges[0].loss < 10 * price]
        while pairs and (smaller := _merged(likelihood, best, pairs)).score <= best.score:
            pairs = pairs[: len(pairs) // 2]
        if not pairs:
            break
        best = smaller
    per_step = best.log_likelihood / likelihood.strings.num_steps
    log.info("Tried %d states and kept %d: log-likelihood %.4f a step", tables.num_states, best.k, per_step)
    return best


def _settle(likelihood: Likelihood, tables: Tables, steps: int, target: float | None = None) -> _Candidate:
    """EM with momentum. With a target score, it stops once that is passed or is out of reach."""
    best = _em_step(likelihood, tables)
    previous = best.tables
    for step in range(1, steps):
        ahead = (
            now * (now / before).clamp(0.2, 5) ** _MOMENTUM
            for now, before in zip(best.tables, previous, strict=True)
        )
        stepped, previous = _em_step(likelihood, Tables(*ahead).normalised()), best.tables
        gain = stepped.log_likelihood - best.log_likelihood
        if gain < 0:  # overshot: the next step has no momentum
            continue
        best = stepped
        if step > 1 and (
            gain < _SETTLED or (target is not None and not 0 < target - best.score < gain * (steps - step))
        ):
            break
    return best


def _em_step(likelihood: Likelihood, tables: Tables) -> _Candidate:
    counts, log_likelihood = likelihood.expected_counts(tables)
    price = _PRICE_OF_A_WEIGHT * free_weights(counts) + _PRICE_OF_A_STATE * tables.num_states
    return _Candidate(likelihood.estimate(counts), counts, log_likelihood, price)


class _Pair(NamedTuple):
    kept: int
    dropped: int
    loss: float


def _cheapest_merges(likelihood: Likelihood, candidate: _Candidate) -> list[_Pair]:
    """Disjoint pairs of states, the cheapest to merge first."""
    sample, visits = likelihood.strings.head(_MERGE_SAMPLE), candidate.counts.transition.sum(dim=(0, 2))
    losses = merge_losses(candidate.tables, visits, likelihood.alphabet, sample)
    losses *= likelihood.strings.num_steps / sample.num_steps
    likelihood.spend(candidate.k, sample)
    indices = torch.triu_indices(candidate.k, candidate.k, offset=1)
    pairs, taken = [], set[int]()
    for i, j in indices.T[losses[indices[0], indices[1]].argsort(stable=True)].tolist():
        if i not in taken and j not in taken:
            pairs.append(_Pair(i, j, float(losses[i, j])))
            taken |= {i, j}
    return pairs


def _merged(likelihood: Likelihood, candidate: _Candidate, pairs: list[_Pair]) -> _Candidate:
    counts = merge(candidate.counts, [(pair.kept, pair.dropped) for pair in pairs])
    return _settle(likelihood, likelihood.estimate(counts), _EM_STEPS_AFTER_MERGE, target=candidate.score)


def _grow(likelihood: Likelihood, tables: Tables, generator: torch.Generator) -> Tables:
    """Copies of the automaton, weakly joined: which copy it is in can carry a cue for a long time."""
    k = tables.num_states
    copies = _with_copies(tables, k * max(2, ROOMY // k))
    block = torch.arange(copies.num_states) // k
    weight = torch.where(block[:, None] == block, 1, _LEAK)
    joined = copies._replace(transition=(copies.by_level() * weight[:, None]).flatten(2)).normalised()
    return blur(likelihood, joined, share=0.01, noise=1.0, generator=generator)


def _with_copies(tables: Tables, num_states: int) -> Tables:
    """The same process on more states: new state j is a copy of state j mod k."""
    members = torch.eye(tables.num_states)[:, torch.arange(num_states) % tables.num_states]
    return tables.mapped(rows=members, columns=members / members.sum(dim=1, keepdim=True))


def _may_double(likelihood: Likelihood, k: int, wanted: int | None) -> bool:
    alphabet = likelihood.alphabet
    emissions = len(alphabet.factor_sizes) * alphabet.num_actions * alphabet.boundary
    cells = 2 * k * (alphabet.reward_levels.numel() * 2 * k + emissions)
    fits = 2 * k <= MAX_LEARNED_STATES and cells <= MAX_CELLS // 16
    return fits and (wanted is None or k < 2 * wanted)
