"""Signed weights for a process: the form that the Hankel SVD gives."""

import torch
from torch import Tensor, nn

from torchwfa.automata.process import Events, ProcessWFA
from torchwfa.checks import check_cells

# A predicted probability is bent above zero over about this width.
_SOFTNESS = 1e-3


class SignedWFA(ProcessWFA):
    """A free matrix for each event, held to one constraint: each action's probabilities sum to 1.

    It starts at zero; `load_weights` fills it.
    """

    occurs: Tensor
    unit_vector: Tensor

    def __init__(self, num_observations: int, num_states: int, reward_levels: Tensor) -> None:
        super().__init__(num_observations, num_states, reward_levels)
        k, shape = num_states, (self.num_actions, num_observations + 1, reward_levels.shape[1])
        check_cells("the signed automaton", *shape, k, k)
        self.matrices = nn.Parameter(torch.zeros(*shape, k, k))
        self.start_vectors = nn.Parameter(torch.zeros(num_observations + 2, k))
        self.register_buffer("unit_vector", torch.ones(k))
        self.register_buffer("occurs", torch.zeros(shape, dtype=torch.bool))

    @torch.no_grad()
    def load_weights(self, starts: Tensor, events: Events, operators: Tensor, unit: Tensor) -> None:
        """Take the values of `starts`, `event_operators` and `unit` on r ≤ k states. The rest stay idle."""
        r, read = len(unit), events.observation <= self.num_observations
        where = tuple(field[read] for field in events)
        self.matrices[..., :r, :r][where] = operators[read].to(self.matrices)
        self.occurs[where] = True
        # An event whose reading is always missing still needs some matrix to be the sum of.
        for action, level in zip(events.action[~read], events.level[~read], strict=True):
            self.occurs[action, 0, level] |= ~self.occurs[action, :-1, level].any()
        self.start_vectors[:, :r] = starts
        self.start_vectors[-2, :r] -= starts[:-2].sum(dim=0)
        self.unit_vector.zero_()[:r] = unit

    def starts(self) -> Tensor:
        # β is a sum, so that it follows the others even if no episode begins unseen.
        vectors = self.start_vectors
        return torch.cat([vectors[:-2], vectors[:-1].sum(dim=0, keepdim=True), vectors[-1:]])

    def unit(self) -> Tensor:
        return self.unit_vector

    def event_operators(self, events: Events) -> Tensor:
        return _with_missing(self._balanced())[events]

    def operators(self) -> Tensor:
        return self._balanced()[:, :-1].sum(dim=2)

    def level_probabilities(self) -> Tensor:
        return (self._balanced() @ self.unit_vector).sum(dim=1).mT

    def beliefs(self, states: Tensor) -> Tensor:
        """0 where a state's probability is too near 0 to divide by. The gradient would be mostly spikes."""
        mass = (states.detach() @ self.unit_vector)[..., None]
        return torch.where(mass.abs() > 1e-2, states.detach() / mass, 0)

    def log_probabilities(self, states: Tensor, log_scale: Tensor, events: Events, symbols: Tensor) -> Tensor:
        """Negative predictions count against the total, so that they are unlearned rather than exploited."""
        forecasts = self._balanced() @ self.unit_vector
        before = states[:, :-1] * (states[:, :-1] @ self.unit_vector).sign()[..., None]
        read = self.occurs.nonzero(as_tuple=True)
        of_action = read[0] == events.action[symbols][..., None]
        total = ((before @ forecasts[read].T).abs() * of_action).sum(dim=2)
        share = (before * _with_missing(forecasts)[events][symbols]).sum(dim=2) / total.clamp(min=1e-12)
        return (_SOFTNESS * (share / _SOFTNESS).asinh().exp() / 2).log()

    def _balanced(self) -> Tensor:
        """The matrices [actions, observations + 1, levels, k, k], corrected so that Σ B · unit = unit."""
        unit, matrices = self.unit_vector, self.matrices * self.occurs[..., None, None]
        shortfall = unit - matrices.sum(dim=(1, 2)) @ unit
        sizes = (matrices.detach() @ unit).norm(dim=3) + 1e-6 * self.occurs
        shares = sizes / sizes.sum(dim=(1, 2), keepdim=True)
        return matrices + torch.einsum("aol,as,t->aolst", shares, shortfall, unit / unit.square().sum())


def _with_missing(table: Tensor) -> Tensor:
    """Add the observation that stands for any reading, to [actions, observations + 1, …]."""
    return torch.cat([table, table[:, :-1].sum(dim=1, keepdim=True)], dim=1)
