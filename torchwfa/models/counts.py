"""A model's sufficient statistics."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

# Small enough to mean "never", and large enough that a product of two is not a denormal.
LEAST_PROBABILITY = 1e-12


class Counts(NamedTuple):
    """How often each outcome of each of a `Model`'s distributions occurred. Outcomes are the last axis."""

    start: Tensor
    """[2, k]"""
    transition: Tensor
    """[actions, k, levels · k]"""
    termination: Tensor
    """[contexts, k, 2]"""
    emission: Tensor
    """[factors, contexts, k, N]"""

    @property
    def visits(self) -> Tensor:
        """[k, actions]: how often each action was taken in each state."""
        return self.transition.sum(dim=2).T

    @property
    def occupancy(self) -> Tensor:
        """[k]: how often each state was reached."""
        return self.termination.sum(dim=(0, 2))

    def plus(self, other: Counts, weight: float = 1.0) -> Counts:
        return Counts(*(mine.add(theirs, alpha=weight) for mine, theirs in zip(self, other, strict=True)))

    def merged(self, target: Tensor) -> Counts:
        """On fewer states: those with the same target [k] are added together."""
        members = (target[:, None] == target.unique()).to(self.start.dtype)
        arriving = (self.transition.unflatten(2, (-1, len(members))) @ members).flatten(2)
        leaving = (members.T @ table for table in (arriving, self.termination, self.emission))
        return Counts(self.start @ members, *leaving)

    def tied(self, num_contexts: int) -> Counts:
        """From a context for each action and one for the opening, to so many."""
        context = contexts(num_contexts, len(self.transition))

        def summed(table: Tensor) -> Tensor:
            shape = (*table.shape[:-3], num_contexts, *table.shape[-2:])
            return table.new_zeros(shape).index_add_(-3, context, table)

        return self._replace(termination=summed(self.termination), emission=summed(self.emission))


def tally(indices: Sequence[NDArray], shape: Sequence[int]) -> Tensor:
    """How often each cell of a table is named by the indices, which have one shape."""
    counts = np.bincount(np.ravel_multi_index(tuple(indices), shape).ravel(), minlength=int(np.prod(shape)))
    return torch.from_numpy(counts.reshape(shape)).float()


def contexts(num_contexts: int, num_actions: int) -> Tensor:
    """[actions + 1]: the context of what is read after each action, and then before the first.

    Emissions are free (a context for each), tied (one for all actions, one for the opening) or all one.
    """
    if num_contexts == num_actions + 1:
        return torch.arange(num_contexts)
    return torch.nn.functional.pad(torch.zeros(num_actions, dtype=torch.long), (0, 1), value=num_contexts - 1)


def normalised(counts: Tensor) -> Tensor:
    """Probabilities along the last axis, none of them 0."""
    floored = counts.clamp(min=1e-20)
    return (floored / floored.sum(dim=-1, keepdim=True)).clamp(min=LEAST_PROBABILITY)


def softmax(logits: Tensor) -> Tensor:
    return logits.softmax(dim=-1).clamp(min=LEAST_PROBABILITY)


def logit_gradient(probabilities: Tensor, counts: Tensor) -> Tensor:
    """That of the log-likelihood of the counts."""
    return torch.addcmul(counts, probabilities, counts.sum(dim=-1, keepdim=True), value=-1)


def in_use(counts: Tensor) -> Tensor:
    """From 0 for an outcome that never occurs, to nearly 1 for one that does a few times."""
    return counts / (counts + 0.25)


def free_probabilities(counts: Tensor) -> float:
    """How many probabilities the counts really set: those in use, less one for each distribution."""
    used = in_use(counts)
    return float((used.sum(dim=-1) - used.amax(dim=-1)).sum())
