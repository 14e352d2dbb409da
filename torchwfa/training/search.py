"""Choose the states: grow the automaton for as long as held-out episodes agree that it pays."""

import math
from collections.abc import Callable
from functools import partial
from operator import itemgetter

import torch

from torchwfa.automata.process import ProcessWFA
from torchwfa.automata.stochastic import StochasticWFA
from torchwfa.automata.tables import Tables
from torchwfa.checks import MAX_CELLS, MAX_LEARNED_STATES
from torchwfa.data.strings import Split
from torchwfa.training.candidates import Candidate, improved, pruned, settled, shrunk
from torchwfa.training.counting import Corpus
from torchwfa.training.growth import blurred, grown, tied, with_copies
from torchwfa.training.likelihood import Likelihood, pooled

ROOMY = 16
"""Spare states smooth the way out of a poor optimum, and up to this many cost next to nothing."""

_CLEAR_GAIN, _PLAIN_GAIN_PER_STEP = 20.0, 0.01  # nats
_SMOOTHINGS = ((0.1, 0), (0.3, 0), (1, 0), (3, 0), (0.1, 10), (0.1, 100), (0.1, 1000))
_EM_STEPS_AT_END = 30
_WORK_FOR_100_000_STEPS = 1e10
# The search makes several passes for each merge, and gains little from more steps than this.
_MOST_STEPS = 1_000_000
# With fewer for each state and action, spare states memorise the data, and their price does not show it.
_FEWEST_STEPS_FOR_A_ROW = 25


class Search:
    """A search for the states that explain one split of the data; with `num_states`, for exactly so many."""

    def __init__(self, seen: Split, num_states: int | None, generator: torch.Generator) -> None:
        self._likelihood = Likelihood(seen.alphabet, seen.train.head(_MOST_STEPS))
        self._held_out = Corpus(seen.alphabet, seen.held_out)
        self._wanted, self._generator = num_states, generator
        self._steps = self._likelihood.strings.num_steps
        self._budget = _WORK_FOR_100_000_STEPS * math.sqrt(max(1, self._steps / 1e5))

    @torch.no_grad()
    def from_scratch(self, start: ProcessWFA) -> Tables:
        assert isinstance(start, StochasticWFA)
        likelihood, tables = self._likelihood, start.tables()
        best, free = improved(likelihood, tied(likelihood, tables)), improved(likelihood, tables)
        # While the states are too few, free emissions win a little by standing in for more of them.
        if free.score > best.score + _PLAIN_GAIN_PER_STEP * self._steps:
            best = free
        return self._finished(self._grown(best, tries=2, budget=self._budget), _EM_STEPS_AT_END)

    def onward(self, tables: Tables, overspent: float, *, final: bool) -> Tables:
        """From the result of a search on part of this data, and what that search has `overspent`."""
        self._likelihood.work = overspent
        start = settled(self._likelihood, blurred(self._likelihood, tables, 0.002, 0.0, self._generator), 6)
        return self._finished(
            self._grown(start, tries=1, budget=self._budget / 3), _EM_STEPS_AT_END if final else 1
        )

    @property
    def overspent(self) -> float:
        """One try at growing a large automaton can cost several rounds' work, which they then go without."""
        return max(0.0, self._likelihood.work - self._budget / 2)

    def with_held_out(self, tables: Tables) -> Tables:
        """One last EM step, which also learns from the held-out strings."""
        counts, _ = self._likelihood.expected_counts(tables)
        more, _ = self._likelihood.expected_counts(tables, self._held_out)
        return self._validated(counts)[1](Tables(*map(torch.add, counts, more)))

    def _grown(self, best: Candidate, tries: int, budget: float) -> Candidate:
        likelihood, failures = self._likelihood, 0
        while failures < tries and likelihood.work < budget and self._may_double(best.k):
            copies = max(2, ROOMY * (1 + failures) // best.k)
            rival = improved(likelihood, grown(likelihood, best.tables, copies, self._generator))
            better = self._beats(rival, best, _CLEAR_GAIN)
            failures = 0 if better else failures + 1
            if better or (rival.k <= best.k and rival.score > best.score):
                best = rival
        return best

    def _finished(self, best: Candidate, em_steps: int) -> Tables:
        likelihood, wanted = self._likelihood, self._wanted
        if likelihood.work < self._budget / 2:
            retied = best.tables.untied() if best.tables.tied else tied(likelihood, best.tables)
            rival = pruned(likelihood, settled(likelihood, retied))
            best = rival if self._beats(rival, best, _CLEAR_GAIN * best.tables.tied) else best
        if wanted is not None and best.k > wanted:
            best = shrunk(likelihood, best, wanted)
        best = settled(likelihood, best.tables, em_steps)
        value, smooth = self._validated(best.counts)
        # Where observations are many, or the actions are, no climb is sure to find what each one means.
        shown = likelihood.readings_shown()
        if 0 < len(shown) <= (wanted or MAX_LEARNED_STATES) and self._fits(len(shown)):
            rival = settled(likelihood, likelihood.memoryless(shown), steps=2)
            rival_value, rival_smooth = self._validated(rival.counts)
            if rival_value > value + _CLEAR_GAIN:
                best, smooth = rival, rival_smooth
        return smooth(best.counts) if wanted is None else with_copies(smooth(best.counts), wanted)

    def _beats(self, rival: Candidate, best: Candidate, margin: float) -> bool:
        if rival.score <= best.score + margin:
            return False
        return self._validated(rival.counts)[0] > self._validated(best.counts)[0]

    def _validated(self, counts: Tables) -> tuple[float, Callable[[Tables], Tables]]:
        """The held-out log-likelihood, under the way of smoothing counts that suits it best; and that way."""
        likelihood = self._likelihood

        def smoothed(counts: Tables, strength: float, pooling: float) -> Tables:
            return likelihood.estimate(pooled(counts, pooling) if pooling else counts, strength)

        ways = [partial(smoothed, strength=strength, pooling=pooling) for strength, pooling in _SMOOTHINGS]
        return max(((likelihood.of(way(counts), self._held_out), way) for way in ways), key=itemgetter(0))

    def _may_double(self, k: int) -> bool:
        if self._wanted is not None:
            return k < 2 * self._wanted and self._fits(2 * k)
        supported = self._steps / (_FEWEST_STEPS_FOR_A_ROW * self._likelihood.alphabet.num_actions)
        return 2 * k <= max(ROOMY, supported) and self._fits(2 * k)

    def _fits(self, k: int) -> bool:
        alphabet = self._likelihood.alphabet
        emissions = len(alphabet.factor_sizes) * alphabet.num_actions * alphabet.boundary
        cells = k * (alphabet.reward_levels.numel() * k + emissions)
        return k <= MAX_LEARNED_STATES and cells <= MAX_CELLS // 16
