"""Signed weights for a process: the form that the Hankel SVD gives."""

import copy

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import sparse
from torch import Tensor, nn

from torchwfa import functional
from torchwfa.checks import USE_TENSOR_TRAIN, check_cells
from torchwfa.data.events import Events, Openings
from torchwfa.data.names import Names
from torchwfa.models.operators import Operators
from torchwfa.models.process import ProcessWFA, trust_in_start

# A predicted probability is bent above zero over about this width.
_SOFTNESS = 1e-3


class SignedWFA(ProcessWFA):
    """A free matrix for each event, held to one constraint: each action's probabilities sum to 1.

    Observations have one factor. It starts at zero; `load_weights` fills it.

    Attributes:
        unit: [k], whose product with a state is that state's probability.
    """

    occurs: Tensor
    unit: Tensor

    def __init__(self, num_observations: int, num_states: int, reward_levels: Tensor) -> None:
        super().__init__([num_observations], num_states, reward_levels)
        k, shape = num_states, (self.num_actions, num_observations + 1, reward_levels.shape[1])
        check_cells("the signed automaton", *shape, k, k, advice=USE_TENSOR_TRAIN)
        self.matrices = nn.Parameter(torch.zeros(*shape, k, k))
        self.start_vectors = nn.Parameter(torch.zeros(num_observations + 2, k))
        self.register_buffer("unit", torch.ones(k))
        self.register_buffer("occurs", torch.zeros(shape, dtype=torch.bool))

    @torch.no_grad()
    def load_weights(self, starts: Tensor, events: Events, operators: Tensor, unit: Tensor) -> None:
        """Take `starts`, each event's matrix and `unit` on r ≤ k states. The rest stay idle."""
        r, read = len(unit), events.ends | ~events.missing[:, 0]
        where = self._index(events.take(read.nonzero()[:, 0]))
        self.matrices[..., :r, :r][where] = operators[read].to(self.matrices)
        self.occurs[where] = True
        # An event whose reading is always missing still needs some matrix to be the sum of.
        for action, level in zip(events.action[~read], events.level[~read], strict=True):
            self.occurs[action, 0, level] |= ~self.occurs[action, :-1, level].any()
        self.start_vectors[:, :r] = starts
        self.start_vectors[-1, :r] -= starts[:-2].sum(dim=0)
        self.unit.zero_()[:r] = unit

    def starts(self) -> Tensor:
        """[observations + 2, k]: the start times the probability of each first observation; the state in the
        middle of an episode; and β."""
        # β is a sum, so that it follows the others even if no episode begins unseen.
        vectors = self.start_vectors
        return torch.cat([vectors[:-1], vectors[:-2].sum(dim=0, keepdim=True) + vectors[-1:]])

    @property
    def beta(self) -> Tensor:  # type: ignore[override]
        return self.starts()[-1]

    def scan_events(
        self, events: Events, first: Openings, x: Tensor, lengths: Tensor
    ) -> tuple[Tensor, Tensor]:
        operators = _with_missing(self._balanced())[self._index(events)]
        return functional.scan(
            self.starts()[first.columns(self.factor_sizes[0])[:, 0]], operators, x, lengths
        )

    def log_probabilities(self, states: Tensor, log_scale: Tensor, events: Events, x: Tensor) -> Tensor:
        """Negative predictions count against the total, so that they are unlearned rather than exploited."""
        forecasts = self._balanced() @ self.unit
        before = states[:, :-1] * (states[:, :-1] @ self.unit).sign()[..., None]
        read = self.occurs.nonzero(as_tuple=True)
        of_action = read[0] == events.action[x][..., None]
        total = ((before @ forecasts[read].T).abs() * of_action).sum(dim=2)
        share = (before * _with_missing(forecasts)[self._index(events)][x]).sum(dim=2) / total.clamp(
            min=1e-12
        )
        return (_SOFTNESS * (share / _SOFTNESS).asinh().exp() / 2).log()

    def beliefs(self, states: Tensor) -> Tensor:
        """0 where a state's probability is too near 0 to divide by. The gradient would be mostly spikes."""
        mass = (states.detach() @ self.unit)[..., None]
        return torch.where(mass.abs() > 1e-2, states.detach() / mass, 0)

    def operators(self) -> Tensor:
        return self._balanced()[:, :-1].sum(dim=2)

    def transitions(self) -> Tensor:
        return self.operators().sum(dim=1)

    def level_probabilities(self) -> Tensor:
        return (self._balanced() @ self.unit).sum(dim=1).mT

    @torch.no_grad()
    def _deployed(self, names: Names, episodes: int, missing: NDArray) -> Operators:
        wfa = copy.deepcopy(self).cpu().double()
        operators, starts, unit = wfa.operators().numpy(), wfa.starts().numpy(), wfa.unit.numpy()
        typical, trust = starts[-2] / (starts[-2] @ unit), trust_in_start(episodes)
        midway = np.vstack([(typical @ operators).mean(axis=0), typical])
        starts = trust * np.delete(starts, -2, axis=0) / (starts[-1] @ unit) + (1 - trust) * midway
        B = sparse.csr_array(operators.reshape(-1, len(unit)))
        extremes = np.array(wfa.reward_levels.aminmax())
        return Operators(names, B, wfa.rewards().numpy(), unit, starts, typical, extremes)

    def _index(self, events: Events) -> tuple[Tensor, Tensor, Tensor]:
        return events.action, events.columns(self.factor_sizes[0])[:, 0], events.level

    def _balanced(self) -> Tensor:
        """The matrices [actions, observations + 1, levels, k, k], corrected so that Σ B · unit = unit."""
        unit, matrices = self.unit, self.matrices * self.occurs[..., None, None]
        shortfall = unit - matrices.sum(dim=(1, 2)) @ unit
        sizes = (matrices.detach() @ unit).norm(dim=3) + 1e-6 * self.occurs
        shares = sizes / sizes.sum(dim=(1, 2), keepdim=True)
        return matrices + torch.einsum("aol,as,t->aolst", shares, shortfall, unit / unit.square().sum())


def _with_missing(table: Tensor) -> Tensor:
    """Add the observation that stands for any reading, to [actions, observations + 1, …]."""
    return torch.cat([table, table[:, :-1].sum(dim=1, keepdim=True)], dim=1)
