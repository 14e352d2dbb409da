"""The return of the policy that made a log, whose episodes may be few, and cut short."""

import torch
from numpy.typing import NDArray
from torch import Tensor

from torchwfa.data.strings import Alphabet, Strings
from torchwfa.learning.estimate.ensemble import Member
from torchwfa.planning.pessimism import behaviour_values

# With this many episodes, what they earned counts for as much as what a model expects.
_EVEN_EPISODES = 10
_TAIL_STEPS, _PART_STEPS = 20_000, 1_000_000


class BehaviourReturn:
    """What episodes earned from their start, and then what a model expects from where they were cut.

    Attributes:
        variance: that of the part which no model changes.
    """

    def __init__(self, alphabet: Alphabet, strings: Strings, gamma: float) -> None:
        self._alphabet, self._gamma = alphabet, gamma
        opening = self._opening(strings)
        earned = torch.cat([self._earned(part) for part in opening.batches(_PART_STEPS)]).numpy()
        self._sample, self._mean, spare = opening.head(_TAIL_STEPS), earned.mean(), len(earned) - 1
        self._trust = spare / (spare + _EVEN_EPISODES)
        self.variance = float(self._trust**2 * earned.var() / max(1, spare))

    def according_to(self, member: Member) -> float:
        omega = behaviour_values(member.model.transitions, member.model.rewards, member.visits, self._gamma)
        own = self._opening(member.strings)
        rest = self._rest(own.head(_TAIL_STEPS) if len(own.lengths) else self._sample, member, omega)
        return float(self._trust * (self._mean + rest) + (1 - self._trust) * member.model.beta @ omega)

    def _opening(self, strings: Strings) -> Strings:
        opens = ~strings.midway
        return strings if opens.all() else strings.take(opens.nonzero()[:, 0])

    def _earned(self, strings: Strings) -> Tensor:
        """[strings]: each one's discounted rewards."""
        events = self._alphabet.events
        paid = self._alphabet.reward_levels[events.action, events.level]
        rewards = (paid[strings.symbols] + strings.residuals) * strings.mask()
        return rewards @ self._gamma ** torch.arange(rewards.shape[1], dtype=torch.float64)

    def _rest(self, strings: Strings, member: Member, omega: NDArray) -> float:
        """The mean discounted return that would have followed these strings."""
        events, lengths = self._alphabet.events, strings.lengths
        scanned, _ = member.wfa.scan_events(events, strings.first, strings.symbols, lengths)
        goes_on, states = ~events.ends[strings.last()].numpy(), scanned[:, -1].double().numpy()
        values = states @ omega / states.sum(axis=1)
        return float((goes_on * self._gamma ** lengths.numpy() * values).mean())
