"""Expectation-maximisation on stochastic weights, from the scan's own gradient."""

import itertools

import torch
from torch import Tensor

from torchwfa import kernels
from torchwfa.automata.stochastic import Tables
from torchwfa.data.strings import Alphabet, Strings

_BATCH_STEPS = 5000
_PASS_STEPS = 50_000
PRIOR_STRENGTH = 0.1
"""Imagined steps added to each distribution, spread as in the whole log."""


class EM:
    """Improves expected counts on one set of strings."""

    def __init__(self, alphabet: Alphabet, strings: Strings) -> None:
        self.alphabet, self.strings = alphabet, strings
        self._parts = strings.batches(_PASS_STEPS)
        self._batches = itertools.cycle(strings.batches(_BATCH_STEPS))
        self._num_steps = strings.num_steps
        self._shares = event_shares(alphabet, strings)
        self.work = 0.0
        """Multiplications so far, roughly: a clock that is the same on every run."""

    def prior(self, k: int) -> Tables:
        return uninformed(self._shares, k)

    def estimate(self, counts: Tables) -> Tables:
        """The M step: counts → probabilities."""
        prior = self.prior(counts.num_states)
        return Tables(*(c + PRIOR_STRENGTH * p for c, p in zip(counts, prior, strict=True))).normalised()

    def expect(self, tables: Tables, strings: Strings) -> tuple[Tables, float]:
        """The E step, and the log-likelihood. An expected count is p · ∂ log L / ∂p."""
        with torch.enable_grad():
            leaves = Tables(*(table.detach().requires_grad_() for table in tables))
            total = log_likelihoods(leaves, self.alphabet, strings).sum()
            grads = torch.autograd.grad(total, leaves)
        k = tables.num_states
        self.work += (strings.num_steps + 4 * self.alphabet.num_events) * (k + 16) ** 2 + 5e6
        return Tables(*(table * grad for table, grad in zip(tables, grads, strict=True))), float(total.detach())

    def full_step(self, counts: Tables) -> tuple[Tables, float]:
        """One step on all the strings, and the log-likelihood before it."""
        tables = self.estimate(counts)
        parts, totals = zip(*(self.expect(tables, part) for part in self._parts), strict=True)
        return Tables(*(torch.stack(field).sum(dim=0) for field in zip(*parts, strict=True))), sum(totals)

    def quick_steps(self, counts: Tables, steps: int, hi: float = 0.7, lo=0.1) -> Tables:
        """Stepwise EM (Cappé and Moulines, 2009): move part of the way to each small batch's counts."""
        for step, batch in zip(range(steps), self._batches, strict=False):
            rate = min(hi, lo + 2 * (1 - step / steps))
            fresh, _ = self.expect(self.estimate(counts), batch)
            scale = self._num_steps / batch.num_steps
            counts = Tables(*(old.lerp(new * scale, rate) for old, new in zip(counts, fresh, strict=True)))
        return counts


def log_likelihoods(tables: Tables, alphabet: Alphabet, strings: Strings) -> Tensor:
    """log P(observations, reward levels | actions) of each string: [strings], float64."""
    starts, operators = tables.starts()[strings.starts], tables.event_operators(alphabet.events)
    # No weight is negative, so the L1 norm is the probability.
    return kernels.scan(starts, operators, strings.symbols, strings.lengths, every_step=False)[1]


def event_shares(alphabet: Alphabet, strings: Strings) -> tuple[Tensor, Tensor]:
    """How often each action brings each level [actions, levels] and observation [actions, observations + 1]."""
    counts = torch.bincount(strings.symbols[strings.mask()], minlength=alphabet.num_events) + 1.0
    action, observation, level = alphabet.events
    levels = torch.zeros(alphabet.reward_levels.shape).index_put_((action, level), counts, accumulate=True)
    shown = torch.zeros(alphabet.num_actions, alphabet.num_observations + 2)
    shown[:, :-2] = 1e-3
    shown = shown.index_put_((action, observation), counts, accumulate=True)[:, :-1]
    return levels / levels.sum(dim=1, keepdim=True), shown / shown.sum(dim=1, keepdim=True)


def uninformed(shares: tuple[Tensor, Tensor], k: int) -> Tables:
    """The model in which the state makes no difference."""
    levels, shown = shares
    num_observations = shown.shape[1] - 1
    return Tables(
        torch.full((2, k), 1 / k),
        torch.full((k, num_observations), 1 / num_observations),
        (levels / k).repeat_interleave(k, dim=1)[:, None].expand(-1, k, -1),
        shown[:, None].expand(-1, k, -1),
    )
