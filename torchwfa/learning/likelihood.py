"""The objective that the search climbs, with its two steps: expected counts, and a model from counts."""

import copy
import itertools
import math
from functools import cache

import torch
from torch.optim.adam import adam

from torchwfa.bars import advance
from torchwfa.deadline import seconds_left
from torchwfa.learning.corpus import BEAM, Corpus
from torchwfa.models.counts import Counts, contexts, tally
from torchwfa.models.emission import Emission
from torchwfa.models.emissions.categorical import Categorical
from torchwfa.models.model import Model

_ASCENT_BEAM, _LEARNING_RATE, _DECAY = 1e-5, 0.3, 0.99
# Imagined steps added to each distribution, so that nothing is impossible.
_PRIOR_STRENGTH = 0.1


class Likelihood:
    """P(observations, reward levels | actions) of one corpus.

    Attributes:
        work: so far, as in `Sweep`.
    """

    def __init__(self, corpus: Corpus, family: type[Emission]) -> None:
        self.corpus, self.alphabet, self.num_steps = corpus, corpus.alphabet, corpus.num_steps
        self.work, self._family, self._distinct = 0.0, family, corpus.distinct()
        self._parts = corpus.parts(-(-self.num_steps // batch_steps(self.num_steps)))
        self._batches = itertools.cycle(self._parts)
        self._marginals = cache(lambda num_contexts: _marginals(self._distinct, num_contexts))

    def forked(self) -> "Likelihood":
        """For another thread: with its own batches, and its own count of work, from 0."""
        fork = copy.copy(self)
        fork.work, fork._batches = 0.0, itertools.cycle(self._parts)
        return fork

    def spend(self, work: float) -> None:
        self.work += work
        advance(work, "search")

    def prior(self, k: int, num_contexts: int) -> Counts:
        """One imagined step for each distribution, in which the state makes no difference."""
        start, levels, termination, emission = self._marginals(num_contexts)
        transition = (levels / k).repeat_interleave(k, dim=2).expand(-1, k, -1)
        return Counts(
            (start / k).expand(2, k),
            transition,
            termination.expand(-1, k, -1),
            emission.expand(-1, -1, k, -1),
        )

    def m_step(self, counts: Counts, strength: float = _PRIOR_STRENGTH) -> Model:
        prior = self.prior(counts.start.shape[1], len(counts.termination))
        return Model.m_step(counts.plus(prior, strength), self._family, self.alphabet.names)

    def e_step(
        self, model: Model, corpus: Corpus | None = None, *, counting: bool = True
    ) -> tuple[Counts, float]:
        """The expected counts and the log-likelihood; of this corpus, unless another is given."""
        sweep = (self._distinct if corpus is None else corpus).sweep(model, BEAM, counting=counting)
        self.spend(sweep.work)
        return sweep.counts, sweep.log_likelihood

    def ascend(self, model: Model, steps: int) -> Model:
        """RMSprop on the logits, in small batches. Its even steps revive weights that EM would leave at 0."""
        logits = [table.float().contiguous() for table in model.logits()]
        means, squares = ([torch.zeros_like(table) for table in logits] for _ in range(2))
        clocks = [torch.zeros((), dtype=torch.float32) for _ in logits]
        for step, batch in zip(range(steps), self._batches, strict=False):
            if not seconds_left():
                break
            sweep = batch.sweep(model := model.with_logits(logits), _ASCENT_BEAM)
            self.spend(sweep.work)
            # The addend keeps the squares clear of denormals.
            grads = [grad.add_(1e-12) for grad in model.gradient(sweep.counts)]
            # Only Adam has a fused kernel; and its class would import torch's compiler, which is slow.
            adam(
                logits, grads, means, squares, [], clocks, fused=True, amsgrad=False, beta1=0.0,
                beta2=_DECAY, lr=_LEARNING_RATE * min(1, 2.5 * (1 - step / steps)), weight_decay=0,
                eps=1e-8, maximize=True,
            )  # fmt: skip
        return model.with_logits(logits)


def batch_steps(steps: int) -> int:
    """More data can support finer distinctions, which take quieter gradients to find."""
    return int(min(20_000, max(3000, 12 * math.sqrt(steps))))


def _marginals(corpus: Corpus, num_contexts: int) -> Counts:
    """The distributions of a model with one state. Every event of the alphabet counts as having occurred."""
    alphabet, sizes = corpus.alphabet, torch.tensor(corpus.alphabet.factor_sizes)
    moves = alphabet.reward_levels.shape
    real = torch.arange(alphabet.num_readings) < sizes[:, None, None, None]
    shapes = (
        (2, 1),
        (moves[0], 1, moves[1]),
        (num_contexts, 1, 2),
        (len(sizes), num_contexts, 1, real.shape[3]),
    )
    counts = corpus.sweep(Model.m_step(Counts(*map(torch.ones, shapes)), Categorical, alphabet.names)).counts
    action, level, _, _, ends = (field.numpy() for field in alphabet.events)
    context = contexts(num_contexts, alphabet.num_actions).numpy()[action]
    levels = counts.transition + tally((action, 0 * action, level), counts.transition.shape)
    levels[..., 0] += levels.sum(dim=2) == 0  # part of a log may lack a rare action
    # Any reading may follow, but only an action that has ended an episode can end one.
    termination = counts.termination + tally((context, 0 * action, ends.astype(int)), (num_contexts, 1, 2))
    termination[..., 0] += 1e-3
    tables = torch.ones_like(counts.start), levels, termination, counts.emission + real
    return Counts(*(table / table.sum(dim=-1, keepdim=True) for table in tables))
