"""Dirichlet smoothing of counts, by as much as best predicts each step from all the others."""

import torch
from torch import Tensor

from torchwfa.learning.likelihood import Likelihood
from torchwfa.models.counts import Counts
from torchwfa.models.model import Model

_STRENGTHS = torch.logspace(-2.5, 2.5, 11).tolist()


def smoothed(likelihood: Likelihood, counts: Counts) -> Model:
    """Each table's rows are drawn towards their sum over the states, with a strength for each table."""
    prior = likelihood.prior(counts.start.shape[1], len(counts.termination))
    return likelihood.m_step(Counts(*map(_leave_one_out, counts, prior)), 0)


def _leave_one_out(counts: Tensor, prior: Tensor) -> Tensor:
    together = counts.sum(dim=-2, keepdim=True) + prior[..., :1, :]
    usual = together / together.sum(dim=-1, keepdim=True)
    others, rest = (counts - 1).clamp(min=0), (counts.sum(dim=-1, keepdim=True) - 1).clamp(min=0)

    def log_likelihood(strength: float) -> float:
        chances = ((others + strength * usual) / (rest + strength)).clamp(min=1e-30)
        return float((counts * chances.log()).sum(dtype=torch.float64))

    return counts + max(_STRENGTHS, key=log_likelihood) * usual
