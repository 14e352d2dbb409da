"""Raise the likelihood of stochastic weights: Adam to leave a plateau, and EM to settle."""

import itertools
import math

import torch
from torch import Tensor
from torch.optim.adam import adam

from torchwfa.automata.tables import LEAST_PROBABILITY, Tables
from torchwfa.data.strings import Alphabet, Strings

_PART_STEPS = 50_000
_ADAM_STEPS, _LEARNING_RATE = 200, 0.3
# Imagined steps added to each distribution, so that nothing is impossible.
_PRIOR_STRENGTH = 0.1


class Likelihood:
    """P(observations, reward levels | actions) of one set of strings.

    Attributes:
        work: multiplications so far, roughly. Unlike a clock, it reads the same on every run.
    """

    def __init__(self, alphabet: Alphabet, strings: Strings) -> None:
        self.alphabet, self.strings = alphabet, strings
        self.work = 0.0
        self._parts = strings.batches(_PART_STEPS)
        self._batches = itertools.cycle(strings.batches(batch_steps(strings)))
        self._first, self._levels, self._shown = _shares(alphabet, strings)

    def uninformed(self, k: int) -> Tables:
        """The model in which the state makes no difference."""
        return Tables(
            torch.full((2, k), 1 / k),
            self._first[:, None].expand(-1, k, -1),
            (self._levels / k).repeat_interleave(k, dim=1)[:, None].expand(-1, k, -1),
            self._shown[:, :, None].expand(-1, -1, k, -1),
        )

    def estimate(self, counts: Tables, strength: float = _PRIOR_STRENGTH) -> Tables:
        """The M step: counts → probabilities."""
        prior = self.uninformed(counts.num_states)
        return Tables(*(own + strength * base for own, base in zip(counts, prior, strict=True))).normalised()

    def memoryless(self) -> Tables:
        """A start in which the state is the last observation. Observations have one factor."""
        k = self.alphabet.boundary
        tables = self.uninformed(k)
        shown = torch.eye(k, k + 1) + tables.emission * (torch.arange(k + 1) == k)
        return tables._replace(first=torch.eye(k)[None], emission=shown).normalised()

    def expected_counts(self, tables: Tables) -> tuple[Tables, float]:
        """The E step, and the log-likelihood. The expected count of a probability p is p · ∂ log L / ∂p."""
        leaves, total = Tables(*(table.detach().requires_grad_() for table in tables)), 0.0
        for part in self._parts:
            log_likelihood = self.of(leaves, part)
            log_likelihood.backward()
            total += log_likelihood.item()
        return Tables(*(leaf.detach() * leaf.grad for leaf in leaves)), total  # type: ignore[operator]

    def ascend(self, tables: Tables) -> Tables:
        """Adam on the logits, in small batches. Its even steps revive weights that EM would leave at 0."""
        logits = [table.log().requires_grad_() for table in tables]
        means, squares = ([torch.zeros_like(table) for table in logits] for _ in range(2))
        steps = [torch.zeros(()) for _ in logits]
        for step, batch in zip(range(_ADAM_STEPS), self._batches, strict=False):
            current = Tables(*(table.softmax(dim=-1) + LEAST_PROBABILITY for table in logits))
            grads = torch.autograd.grad(self.of(current, batch) / batch.num_steps, logits)
            rate = _LEARNING_RATE * min(1, 2.5 * (1 - step / _ADAM_STEPS))
            with torch.no_grad():
                adam(
                    logits, list(grads), means, squares, [], steps, fused=True, amsgrad=False,
                    beta1=0.9, beta2=0.99, lr=rate, weight_decay=0, eps=1e-8, maximize=True,
                )  # fmt: skip
        return Tables(*(table.detach().softmax(dim=-1) for table in logits)).normalised()

    def of(self, tables: Tables, strings: Strings) -> Tensor:
        """The log-likelihood of any strings: a float64 scalar."""
        self.spend(tables.num_states, strings)
        # No weight is negative, so the L1 norm is the probability.
        return tables.scan(
            self.alphabet.events, strings.first, strings.symbols, strings.lengths, every_step=False
        )[1].sum()

    def spend(self, k: int, strings: Strings) -> None:
        """Count one pass over the strings, with the tables that it builds and its fixed overheads."""
        alphabet, steps = self.alphabet, strings.num_steps
        readings = len(alphabet.factor_sizes) * (min(alphabet.num_events, steps) + 4 * self._shown[0].numel())
        self.work += (
            (steps + 16 * alphabet.reward_levels.numel()) * (k + 16) ** 2 + 20 * readings * (k + 16) + 5e6
        )


def batch_steps(strings: Strings) -> int:
    """More data can support finer distinctions, which take quieter gradients to find."""
    return int(min(20_000, max(5000, 16 * math.sqrt(strings.num_steps))))


def _shares(alphabet: Alphabet, strings: Strings) -> tuple[Tensor, Tensor, Tensor]:
    """The first readings [factors, N], and each action's levels [actions, levels] and readings
    [factors, actions, N + 1], if the state is not known."""
    counts = torch.bincount(strings.symbols[strings.mask()], minlength=alphabet.num_events) + 1.0
    (action, observation, level), sizes = alphabet.events, torch.tensor(alphabet.factor_sizes)
    levels = torch.zeros(alphabet.reward_levels.shape).index_put_((action, level), counts, accumulate=True)
    real = (torch.arange(alphabet.boundary + 2) < sizes[:, None]).to(counts.dtype)
    # Any reading may follow, but only an action that has ended an episode can end one.
    shown = 1e-3 * real[:, None].repeat(1, alphabet.num_actions, 1)
    for own, readings in zip(shown, observation.T, strict=True):
        own.index_put_((action, readings), counts, accumulate=True)
    first, levels, shown = (x / x.sum(dim=-1, keepdim=True) for x in (real[:, :-2], levels, shown[..., :-1]))
    return first, levels, shown


def free_weights(counts: Tables) -> float:
    """How many weights the counts really set. A step that is hardly ever taken sets hardly any."""
    used = (own / (own + 1) for own in counts)
    return sum(float((own.sum(dim=-1) - own.amax(dim=-1)).sum()) for own in used)


def pooled(counts: Tables, strength: float) -> Tables:
    """With each next state drawn towards where that action and reward lead from any state."""
    moves = counts.by_level() + LEAST_PROBABILITY
    steps, usual = moves.sum(dim=3, keepdim=True), moves.sum(dim=1, keepdim=True)
    moves = (moves + strength * usual / usual.sum(dim=3, keepdim=True)) * steps / (steps + strength)
    return counts._replace(transition=moves.flatten(2))
