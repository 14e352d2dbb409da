"""The value automaton: a signed automaton on the moments' features, with a Q function on top."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad, softsign

from torchwfa.automata.cell import KINDS, Cell
from torchwfa.checks import check_cells
from torchwfa.data.features import Features, Moments
from torchwfa.data.series import discounted_sums
from torchwfa.policies.critics import AutomatonCritic
from torchwfa.spectral.rewards import LinearSystem, reward_system

SMALLEST = 32
"""The states of one that has no spectral part."""

_FREE_STATES, _RANK, _HIDDEN, _AT_ONCE = 24, 16, 128, 2**14
_CPU: dict[str, Any] = {"device": "cpu", "dtype": torch.float32}


class Reading(NamedTuple):
    """Each is [..., n]."""

    states: Tensor
    hidden: Tensor
    values: Tensor
    """Of each action, in standard units."""
    habits: Tensor
    """The logits of the behaviour policy."""


class DiagonalTrain(Cell):
    """B(x) = A + U G(x) V + e₀c: a tensor train over state, input and next state, with G(x) diagonal."""

    def __init__(self, inputs: int, k: int) -> None:
        super().__init__(inputs, k, KINDS["affine"], _RANK, table=False, sparse=False, **_CPU)

    def mean_core(self, x: Tensor) -> Tensor:
        """[n, inputs] → [rank, rank]"""
        return softsign(x @ self.W[:, :_RANK] + self.bias[:_RANK]).mean(dim=0).diag()


class GeneralTrain(DiagonalTrain):
    """With G(x) = Σᵢ xᵢ Gᵢ, of free matrices, and c linear in x. A step costs inputs × k²."""

    def __init__(self, inputs: int, k: int) -> None:
        check_cells("the general core's matrices", inputs, k, k, limit=2**24, advice="leave out model=tt")
        super().__init__(inputs, k)
        self.G = nn.Parameter(self.W.detach()[:, :_RANK].diag_embed())
        self.W, self.bias = (nn.Parameter(own.detach()[..., _RANK:].clone()) for own in (self.W, self.bias))

    def mean_core(self, x: Tensor) -> Tensor:
        return torch.tensordot(x.mean(dim=0), self.G, dims=1)

    def _transitions(self, x: Tensor, lengths: Tensor) -> tuple[Tensor, list[Tensor]]:
        B = torch.cat([self.A[None], self.U @ self.G @ self.V])
        B[:, 0] += torch.cat([self.bias[None], self.W])
        return pad(x, (1, 0), value=1), [B]


class ValueAutomaton(nn.Module):
    """Q = centre + scale · (V + A − mean A), as in a duelling network (Wang et al., 2016)."""

    centre: Tensor
    scale: Tensor

    def __init__(self, features: Features, k: int, seed: int = 0, *, general: bool = False) -> None:
        super().__init__()
        self.features, actions = features, features.sizes[0]
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            self.cell = (GeneralTrain if general else DiagonalTrain)(features.width, k)
            sizes = (k + features.width, _HIDDEN), (_HIDDEN, 1 + actions), (_HIDDEN, actions)
            self.hidden, self.head, self.clone = (nn.Linear(*size, **_CPU) for size in sizes)
        self.head.weight.data *= 0.1
        self.clone.weight.data *= 0
        self.register_buffer("centre", torch.zeros((), dtype=torch.float64))
        self.register_buffer("scale", torch.ones((), dtype=torch.float64))

    @classmethod
    @torch.no_grad()
    def starting(
        cls,
        moments: Moments,
        features: Features,
        gamma: float,
        seed: int,
        *,
        spectral: bool,
        general: bool = False,
    ) -> ValueAutomaton:
        """With the reward-weighted Hankel matrix's states, if `spectral`, beside some random ones."""
        system = reward_system(moments, features, torch.Generator().manual_seed(seed)) if spectral else None
        rank = 0 if system is None else len(system.A)
        automaton = cls(
            features, max(SMALLEST, math.ceil((rank + _FREE_STATES) / 8) * 8), seed, general=general
        )
        if system is not None and rank:
            automaton._take_on(system)
        stops = np.append(np.flatnonzero(moments.first)[1:], len(moments.first))[moments.episode]
        returns = discounted_sums(moments.reward, gamma, stops)
        automaton.centre.fill_(returns.mean())
        automaton.scale.fill_(returns.std() or 1.0)
        return automaton

    @classmethod
    def of(cls, critic: AutomatonCritic) -> ValueAutomaton:
        automaton = cls(critic.features, len(critic.weights["cell.A"]), general="cell.G" in critic.weights)
        automaton.load_state_dict(critic.weights)
        return automaton

    def to_critic(self, support: float) -> AutomatonCritic:
        return AutomatonCritic(
            self.features, {name: own.clone() for name, own in self.state_dict().items()}, support
        )

    def forward(self, x: Tensor, start: Tensor | None, first: Tensor) -> Reading:
        """x [batch, time, features], from states [batch, k]. first [batch, time]: where episodes begin."""
        states = self.cell(x, start, torch.full((len(x),), x.shape[1]), first)[0]
        hidden = self.hidden(torch.cat([states, x], dim=2)).relu_()
        value, advantages = self.head(hidden).split([1, self.clone.out_features], dim=2)
        values = value + advantages - advantages.mean(dim=2, keepdim=True)
        return Reading(states, hidden, values, self.clone(hidden.detach()))

    def mean_step(self, x: Tensor) -> Tensor:
        """M [k − 1, k − 1]: the mean of the steps' matrices, without the constant state."""
        cell = self.cell
        return (cell.A + cell.U @ cell.mean_core(x.flatten(0, -2)) @ cell.V)[1:, 1:]

    def along(self, moments: Moments) -> Reading:
        """[moments, n]"""
        return Reading(*map(torch.cat, zip(*self.in_parts(moments), strict=True)))

    @torch.no_grad()
    def in_parts(self, moments: Moments) -> Iterator[Reading]:
        """The same, for 2¹⁴ moments at a time."""
        start, arrays = None, (moments.flags, moments.scores, moments.first)
        for flags, scores, first in zip(
            *(torch.from_numpy(own).split(_AT_ONCE) for own in arrays), strict=True
        ):
            reading = self(self.features.dense(flags, scores)[None], start, first[None])
            start = reading.states[:, -1]
            yield Reading(*(field[0] for field in reading))

    def _take_on(self, system: LinearSystem) -> None:
        """As its last states, which nothing else feeds."""
        cell, rank = self.cell, len(system.A)
        free = cell.k - rank
        rotation = torch.linalg.qr(cell.A[1:free, 1:free])[0] * cell.kind.shared_gain
        cell.A.copy_(torch.block_diag(torch.zeros(1, 1), rotation, system.A))
        cell.V[:, free:], cell.W[:, -rank:], cell.bias[-rank:] = 0, system.C, system.offset
