"""Choose the states: grow the model for as long as held-out strings agree that it pays."""

import itertools
import logging
import math
from contextlib import AbstractContextManager

import numpy as np
import torch

from torchwfa.bars import bar
from torchwfa.deadline import seconds_left
from torchwfa.kernels.posterior import LANES
from torchwfa.learning.corpus import Corpus
from torchwfa.learning.em import Fit, em
from torchwfa.learning.likelihood import Likelihood
from torchwfa.learning.merging import merged, pruned, shrunk
from torchwfa.learning.smoothing import FEWEST_STEPS_FOR_A_ROW, held_out_smoothing, with_resets
from torchwfa.learning.splitting import perturbed, replicated, split_by_memory, tied, with_copies
from torchwfa.models.counts import Counts
from torchwfa.models.emission import Emission
from torchwfa.models.model import Model
from torchwfa.threads import side_by_side

log = logging.getLogger(__name__)

ROOMY = 16
"""Spare states smooth the way out of a poor optimum, and up to this many cost next to nothing."""

ASCENT_STEPS = 200
"""Of a first climb. One after a try that gained nothing is longer, as a faint signal needs."""

_CLEAR_GAIN, _PLAIN_GAIN_PER_STEP = 20.0, 0.01  # nats
_EM_STEPS_AT_END, _DISCOUNT = 30, 0.7
_WORK_FOR_100_000_STEPS = 1e10
# The search makes several passes for each merge, and gains little from more steps than this.
_MOST_STEPS = 1_000_000


class Search:
    """A search for the states that explain a corpus; with `num_states`, for exactly so many.

    Attributes:
        tried: the least held-out loss a step, by the number of states.
    """

    def __init__(
        self,
        train: Corpus,
        held_out: Corpus,
        family: type[Emission],
        num_states: int | None,
        generator: torch.Generator,
        most_states: int,
        pause_at: int | None = None,
    ) -> None:
        self.likelihood, self._held_out = Likelihood(train.head(_MOST_STEPS), family), held_out
        self._wanted, self._most, self._generator = num_states, most_states, generator
        self._pause_at = pause_at or most_states
        self.tried: dict[int, float] = {}
        self.budget = _WORK_FOR_100_000_STEPS * math.sqrt(max(1, self.likelihood.num_steps / 1e5))

    @torch.no_grad()
    def from_scratch(self, start: Model) -> Model:
        likelihood = self.likelihood
        starts = [(likelihood.forked(), model) for model in (tied(likelihood, start), start)]
        best, free = side_by_side(lambda own: pruned(own[0], climbed(*own)), starts)
        likelihood.work += sum(fork.work for fork, _ in starts)
        # While the states are too few, free emissions win a little by standing in for more of them.
        if free.score > best.score + _PLAIN_GAIN_PER_STEP * likelihood.num_steps:
            best = free
        return self.finished(self.validated(self.grown(best, tries=2, share=1)))

    @torch.no_grad()
    def resumed(self, model: Model) -> Model:
        """From the result of a search on this data that was allowed fewer states."""
        start = em(self.likelihood, model, 2)
        return self.finished(self.validated(self.grown(start, tries=2, share=1)))

    def onward(self, model: Model, overspent: float, *, final: bool, grow: bool = True) -> Model:
        """From the result of a search on part of this data, and what that search has `overspent`."""
        self.likelihood.work = overspent
        start = em(self.likelihood, perturbed(self.likelihood, model, 0.002, 0.0, self._generator), 6)
        best = self.grown(start, tries=int(grow), share=1 / 3, by_turns=False)
        return self.finished(best, final=final)

    def watched(self) -> AbstractContextManager[None]:
        """A bar. The last try may begin just within the budget."""
        return bar("Choosing the states", 2 * self.budget, "search", at_most=True)

    @property
    def overspent(self) -> float:
        """One try at growing a large automaton can cost several rounds' work, which they then go without."""
        return max(0.0, self.likelihood.work - self.budget / 2)

    def with_held_out(self, model: Model) -> Model:
        """One last EM step, which also learns from the held-out strings."""
        counts, more = (self.likelihood.e_step(model, corpus)[0] for corpus in (None, self._held_out))
        return self._smoothed(counts, counts.plus(more))

    def padded(self, model: Model) -> Model:
        """Up to the size that was asked for. It comes last, since copies would share out the counts."""
        return with_copies(model, self._wanted or model.num_states)

    def grown(self, best: Fit, tries: int, share: float, *, by_turns: bool = True) -> Fit:
        """Split, climb and merge, until so many tries in a row fail or this share of the budget is spent.

        by_turns: whether every other try splits by memory. Only copies can break a symmetry.
        """
        likelihood, failures = self.likelihood, 0
        for by_memory in itertools.cycle((False, by_turns)):
            spent = likelihood.work >= share * self.budget or not seconds_left()
            if failures == tries or spent or best.k >= self._room():
                break
            size = min(max(2 * best.k, ROOMY * (1 + failures)), self._room())
            if size < 2 * best.k or (by_memory and size == 2 * best.k):
                start = split_by_memory(
                    likelihood, best.model, min(size, _quarter_more(best.k)), self._generator
                )
            else:
                start = replicated(likelihood, best.model, size // best.k, self._generator)
            larger = pruned(likelihood, climbed(likelihood, start, ASCENT_STEPS * (4 if failures else 1)))
            log.debug("Tried %d states and kept %d: score %.1f", start.num_states, larger.k, larger.score)
            better = self._improvement(larger, best)
            failures = 0 if better else failures + 1
            best = better or (larger if larger.k <= best.k and larger.score > best.score else best)
        return best

    def validated(self, fit: Fit) -> Fit:
        """The best on the held-out strings along a path of merges, which ends once that is clearly past."""
        return self._merged_back(fit, self.held_out(fit))[0]

    def finished(self, best: Fit, *, final: bool = True) -> Model:
        """No larger than was asked for; converged; and smoothed."""
        likelihood, wanted = self.likelihood, self._wanted
        if wanted is not None and best.k > wanted:
            best = climbed(likelihood, shrunk(likelihood, best, wanted).model)
        if final:  # until then, a rare step may be the first sign of a new state
            best = em(likelihood, best.model, _EM_STEPS_AT_END, discount=_DISCOUNT)
        chain = self._markov_chain(min(2, best.model.num_contexts))
        if chain is not None and self.held_out(chain) > self.held_out(best) + _CLEAR_GAIN:
            best = chain
        return self._smoothed(best.counts, best.counts)

    def held_out(self, fit: Fit) -> float:
        """The log-likelihood of the held-out strings."""
        value = held_out_smoothing(self.likelihood, fit.counts, self._held_out)[1]
        self.tried[fit.k] = min(self.tried.get(fit.k, math.inf), -value / self._held_out.num_steps)
        return value

    def _improvement(self, larger: Fit, best: Fit) -> Fit | None:
        """What of a try beats the best, if anything. One that overfits may still hold a better optimum."""
        if larger.score <= best.score + _CLEAR_GAIN:
            return None
        value, to_beat = self.held_out(larger), self.held_out(best)
        if value > to_beat:
            return larger
        smaller, value = self._merged_back(larger, value)
        return smaller if value > to_beat + _CLEAR_GAIN else None

    def _merged_back(self, fit: Fit, value: float) -> tuple[Fit, float]:
        """As `validated`. The values are held-out log-likelihoods."""
        best, highest = fit, value
        while self._wanted is None and fit.k > 1 and value > highest - _CLEAR_GAIN and seconds_left():
            fit = merged(self.likelihood, fit, max(1, fit.k // 4))
            if (value := self.held_out(fit)) >= highest:
                best, highest = fit, value
        return best, highest

    def _smoothed(self, trained: Counts, counts: Counts) -> Model:
        """The model of `counts`. trained: the part of them that is not from the held-out strings."""
        imagined = held_out_smoothing(self.likelihood, trained, self._held_out)[0]
        return with_resets(self.likelihood, self.likelihood.m_step(counts.plus(imagined), 0), trained)

    def _markov_chain(self, num_contexts: int) -> Fit | None:
        """The model whose state is the last reading. Where those are many, no climb is sure to find it."""
        likelihood, corpus = self.likelihood, self.likelihood.corpus
        if len(corpus.alphabet.factor_sizes) > 1:
            return None
        reading = corpus.positions()[1][:, 0]
        occurs = np.bincount(reading) > 0
        if occurs.sum() > (self._wanted or self._most):
            return None
        counts = corpus.counts_along((occurs.cumsum() - 1)[reading], int(occurs.sum()), num_contexts)
        return em(likelihood, likelihood.m_step(counts), steps=1)

    def _room(self) -> int:
        """The most states that are worth trying."""
        supported = self.likelihood.num_steps // (
            FEWEST_STEPS_FOR_A_ROW * self.likelihood.alphabet.num_actions
        )
        return min(self._most, self._pause_at, max(ROOMY, 4 * self._wanted if self._wanted else supported))


def climbed(likelihood: Likelihood, start: Model, steps: int | None = None) -> Fit:
    return em(likelihood, likelihood.ascend(start, steps or ASCENT_STEPS))


def _quarter_more(k: int) -> int:
    """The kernel pads the states to whole lanes, so the spare ones are free."""
    return math.ceil(1.25 * k / LANES) * LANES
