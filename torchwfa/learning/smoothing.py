"""Dirichlet smoothing of counts, by as much as best predicts steps that they do not include."""

from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchwfa.learning.corpus import Corpus
from torchwfa.learning.likelihood import Likelihood
from torchwfa.models.counts import Counts, normalised
from torchwfa.models.model import Model

_STRENGTHS = torch.logspace(-2.5, 2.5, 11).tolist()
_CLEAR_GAIN = 3.0  # in nats: odds of 20 to 1

FEWEST_STEPS_FOR_A_ROW = 25
"""With fewer for each state and action, spare states memorise the data, and their price does not show it."""


def smoothed(likelihood: Likelihood, counts: Counts) -> Model:
    """Each table's rows are drawn towards their sum over the states, with a strength for each table."""
    return likelihood.m_step(counts.plus(_imagined(likelihood, counts)), 0)


def held_out_smoothing(likelihood: Likelihood, counts: Counts, held_out: Corpus) -> tuple[Counts, float]:
    """The imagined steps to add to the counts, and the log-likelihood of the held-out strings with them.

    Leaving one step out does not undo its say in which states the others were given, so it may ask for too
    few. The held-out strings can choose the next strength up (Jelinek and Mercer, 1980). They get no more
    choice, as enough smoothing lets any model pass for one state, and then they could not refuse it.
    """
    imagined = _imagined(likelihood, counts)
    choices = imagined, Counts(*(table * _STRENGTHS[1] / _STRENGTHS[0] for table in imagined))
    models = (likelihood.m_step(counts.plus(own), 0) for own in choices)
    values = [likelihood.e_step(model, held_out, counting=False)[1] for model in models]
    return choices[np.argmax(values)], max(values)


def rarely_taken(visits: NDArray) -> NDArray:
    """[k, actions] → [actions] flags."""
    uses = visits.sum(axis=0)
    return np.asarray(uses < min(FEWEST_STEPS_FOR_A_ROW * len(visits), uses.max() / 2))


def with_resets(likelihood: Likelihood, model: Model, counts: Counts) -> Model:
    """With the rows of a rare action tied, if it forgets the state, as a replacement does.

    Its few steps would be memorised, and EM would then read the log to suit. So they are counted again under
    neutral rows, as in a score test. Tied rows must beat the other actions', and be as good as its own.
    """
    k, by_level = model.num_states, model.by_level()
    uses = counts.transition.sum(dim=(1, 2))
    if not (rare := torch.from_numpy(rarely_taken(counts.visits.numpy()))).any():
        return model

    def moves(table: Tensor) -> Tensor:
        return table.unflatten(2, (-1, k)).sum(dim=2)

    def with_rows(rows: Tensor, actions: Tensor) -> Model:
        changed = (by_level.sum(dim=3, keepdim=True) * rows[:, :, None]).to(by_level.dtype)
        return replace(model, transition=changed.where(actions[:, None, None, None], by_level).flatten(2))

    usual = normalised(moves(counts.transition)[~rare].sum(dim=0) + 1 / k)
    neutral = (usual + normalised(moves(counts.transition).sum(dim=1, keepdim=True) + 1 / k)) / 2
    fair = moves(likelihood.e_step(with_rows(neutral, rare))[0].transition)
    arrivals = fair.sum(dim=1, keepdim=True) + 1 / k
    tied = ((arrivals - fair.clamp(max=1)) / uses[:, None, None].clamp(min=1)).expand_as(fair)
    own = torch.stack([_log_likelihoods(fair, _left_out(fair, tied, strength)) for strength in _STRENGTHS])
    rival = torch.maximum(_log_likelihoods(fair, usual) + _CLEAR_GAIN, own.amax(dim=0) - _CLEAR_GAIN)
    return with_rows(normalised(arrivals), rare & (_log_likelihoods(fair, tied) > rival))


def _imagined(likelihood: Likelihood, counts: Counts) -> Counts:
    prior = likelihood.prior(counts.start.shape[1], len(counts.termination))
    return Counts(*map(_leave_one_out, counts, prior))


def _leave_one_out(counts: Tensor, prior: Tensor) -> Tensor:
    usual = normalised(counts.sum(dim=-2, keepdim=True) + prior[..., :1, :])
    best = max(
        _STRENGTHS, key=lambda own: float(_log_likelihoods(counts, _left_out(counts, usual, own)).sum())
    )
    return best * usual


def _left_out(counts: Tensor, usual: Tensor, strength: float) -> Tensor:
    """Each outcome's chance, from all the steps but one of its own."""
    others, rest = (counts - 1).clamp(min=0), (counts.sum(dim=-1, keepdim=True) - 1).clamp(min=0)
    return (others + strength * usual) / (rest + strength)


def _log_likelihoods(counts: Tensor, chances: Tensor) -> Tensor:
    """One for each index of the first axis."""
    return (counts * chances.clamp(min=1e-30).log()).flatten(1).sum(dim=1, dtype=torch.float64)
