"""A bootstrap ensemble: each member has spare states, and sees half of the log."""

import dataclasses
from typing import NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor

from torchwfa.data.strings import Alphabet, Split, Strings, missing_rates
from torchwfa.learning.corpus import Corpus
from torchwfa.learning.em import em
from torchwfa.learning.estimate.auxiliary import ActionPrediction
from torchwfa.learning.likelihood import Likelihood
from torchwfa.learning.splitting import perturbed, tied, with_copies
from torchwfa.learning.start import as_wfa
from torchwfa.models.counts import Counts
from torchwfa.models.emissions.categorical import Categorical
from torchwfa.models.model import OPENING, Model
from torchwfa.models.stochastic import StochasticWFA

_MOST_STEPS = 250_000
_ASCENT_STEPS, _EM_STEPS = 80, 6
# EM without action prediction undoes the harm that this does to the fit, but soon forgets its lesson too.
_EM_STEPS_AFTER_PREDICTION = 2
_FEWEST_STATES, _MOST_SPARE_STATES, _MOST_CELLS_TO_GROW = 8, 16, 2**22
_PRIOR_SHARE, _JITTER, _IMAGINED_STEPS = 0.05, 0.7, 0.3


class Member(NamedTuple):
    model: Model
    wfa: StochasticWFA
    visits: NDArray
    """[k, actions]"""
    strings: Strings
    """Its half of the log."""


def member_of(
    fitted: Model, alphabet: Alphabet, strings: Strings, generator: torch.Generator, *, sceptical: bool
) -> Member:
    """A random half strays from the whole log as far as the whole log does from the truth.

    sceptical: whether to hold each state to one meaning whatever led to it, and to the next logged action.
    """
    count = strings.rows_for(min(strings.num_steps // 2, _MOST_STEPS))
    half = strings.take(torch.randperm(len(strings.lengths), generator=generator)[:count])
    plain, k = Likelihood(Corpus.of(alphabet, half), Categorical), fitted.num_states
    if fitted.transition.numel() + fitted.emission.probabilities.numel() <= _MOST_CELLS_TO_GROW:
        k = max(_FEWEST_STATES, k + min(k, _MOST_SPARE_STATES))

    def climbed(likelihood: Likelihood, start: Model) -> Model:
        return likelihood.ascend(
            perturbed(likelihood, with_copies(start, k), _PRIOR_SHARE, _JITTER, generator), _ASCENT_STEPS
        )

    if sceptical:
        auxiliary = ActionPrediction(alphabet, half)
        model = auxiliary.narrowed(climbed(auxiliary.likelihood, auxiliary.widened(tied(plain, fitted))))
        counts = em(plain, model, _EM_STEPS_AFTER_PREDICTION).counts
    else:
        counts = em(plain, climbed(plain, fitted), _EM_STEPS).counts
    wfa = as_wfa(plain.m_step(_with_imagined(counts, plain, generator), 0.01), Split(alphabet, half, half))
    model = dataclasses.replace(wfa._deployed(alphabet.names, 1, missing_rates(alphabet, half)), trust=1.0)
    return Member(model, wfa, counts.visits.double().numpy(), half)


def _with_imagined(counts: Counts, likelihood: Likelihood, generator: torch.Generator) -> Counts:
    """With one outcome more in each row, drawn by lot, so that members differ where the log says nothing."""

    def drawn(chances: Tensor) -> Tensor:
        index = torch.multinomial(chances.flatten(0, -2), 1, generator=generator)
        return torch.zeros_like(chances).scatter_(-1, index.view(*chances.shape[:-1], 1), 1.0)

    prior = likelihood.prior(counts.start.shape[1], len(counts.termination))
    occupied = counts.visits.sum(dim=1) + 1e-6
    transition, termination, emission = (_IMAGINED_STEPS * drawn(table.contiguous()) for table in prior[1:])
    shown = counts.emission[:, :OPENING].sum(dim=1)
    emission[:, OPENING] = shown / (shown.sum(dim=2, keepdim=True) + 1e-6)
    start = torch.stack([drawn(occupied[None])[0], occupied / occupied.sum()])
    return counts.plus(Counts(start, transition, termination, emission))
