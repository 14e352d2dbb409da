"""A free probability for each reading."""

from typing import Self

from torch import Tensor

from torchwfa.models.counts import free_probabilities, logit_gradient, normalised
from torchwfa.models.emission import Emission, ReadingNames


class Categorical(Emission):
    """Its weights are the probabilities themselves."""

    @classmethod
    def m_step(cls, counts: Tensor, names: ReadingNames) -> Self:
        return cls(normalised(counts), names)

    def distribution(self) -> Tensor:
        return self.weights

    @classmethod
    def from_logits(cls, logits: Tensor, names: ReadingNames) -> Self:
        return cls(logits.softmax(dim=-1), names)

    def gradient(self, counts: Tensor) -> Tensor:
        return logit_gradient(self.weights, counts)

    def free_parameters(self, counts: Tensor) -> float:
        return free_probabilities(counts)
