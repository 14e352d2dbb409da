"""Auxiliary action prediction: the next action as one more sensor, so that the states must hold what the
behaviour policy remembers.

Otherwise a model may take two situations for one because that policy never acts alike in both, and then
promise in each what an action earned in the other.
"""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchwfa.data.strings import Alphabet, Strings
from torchwfa.learning.corpus import Corpus
from torchwfa.learning.likelihood import Likelihood
from torchwfa.models.emissions.categorical import Categorical
from torchwfa.models.model import Model

# The rarer actions share the sensor's last reading, which keeps its table small.
_MOST_READINGS = 16


class ActionPrediction:
    """Carries strings and models to the alphabet with that sensor, and back.

    Attributes:
        likelihood: that of the strings with the further sensor.
    """

    def __init__(self, alphabet: Alphabet, strings: Strings) -> None:
        num_actions, self._size = alphabet.num_actions, alphabet.num_readings
        taken = alphabet.events.action[strings.symbols].masked_fill(~strings.mask(), num_actions)
        uses = torch.bincount(taken[strings.mask()], minlength=num_actions)
        rank = uses.argsort(descending=True, stable=True).argsort().clamp(max=_MOST_READINGS - 1)

        def with_next(readings: Tensor, missing: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
            return torch.column_stack([readings, pad(rank, (0, 1))[action]]), torch.column_stack(
                [missing, action == num_actions]
            )

        following = pad(taken[:, 1:], (0, 1), value=num_actions)
        pairs, symbols = (strings.symbols * (num_actions + 1) + following).unique(return_inverse=True)
        events = alphabet.events.take(pairs // (num_actions + 1))
        readings, missing = with_next(events.readings, events.missing, pairs % (num_actions + 1))
        sizes = *alphabet.factor_sizes, min(num_actions, _MOST_READINGS)
        wider = alphabet._replace(
            events=events._replace(readings=readings, missing=missing), factor_sizes=sizes
        )
        readings, missing = with_next(strings.first_readings, strings.first_missing, taken[:, 0])
        strings = strings._replace(symbols=symbols, first_readings=readings, first_missing=missing)
        self.likelihood = Likelihood(Corpus.of(wider, strings), Categorical)

    def widened(self, model: Model) -> Model:
        """With the further sensor, which says nothing yet."""
        blank = self.likelihood.prior(model.num_states, model.num_contexts).emission[-1:]
        table = torch.cat([pad(model.emission.probabilities, (0, blank.shape[3] - self._size)), blank])
        return replace(model, emission=Categorical(table, model.names.readings))

    def found_habits(self, model: Model) -> bool:
        """Whether its states foretell the next action better than no states do, by Akaike's criterion."""
        counts, log_likelihood = self.likelihood.e_step(model)
        blank = self.likelihood.e_step(self.widened(self.narrowed(model)), counting=False)[1]
        return log_likelihood - blank > int((counts.emission[-1] > 1).sum())

    def narrowed(self, model: Model) -> Model:
        """Without the further sensor."""
        table = model.emission.probabilities[:-1, ..., : self._size]
        return replace(model, emission=Categorical(table, model.names.readings))
