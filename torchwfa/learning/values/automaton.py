"""The value automaton: a signed automaton on the moments' features, with a Q function on top."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import softsign

from torchwfa.automata.cell import KINDS, Cell
from torchwfa.data.features import Features, Moments
from torchwfa.data.series import discounted_sums
from torchwfa.policies.critics import AutomatonCritic
from torchwfa.spectral.rewards import LinearSystem, reward_system

SMALLEST = 32
"""The states of one that has no spectral part."""

_FREE_STATES, _RANK, _HIDDEN, _AT_ONCE = 24, 16, 128, 2**14


class Reading(NamedTuple):
    """Each is [..., n]."""

    states: Tensor
    hidden: Tensor
    values: Tensor
    """Of each action, in standard units."""
    habits: Tensor
    """The logits of the behaviour policy."""


class ValueAutomaton(nn.Module):
    """Q = centre + scale · (V + A − mean A), as in a duelling network (Wang et al., 2016)."""

    centre: Tensor
    scale: Tensor

    def __init__(self, features: Features, k: int, seed: int = 0) -> None:
        super().__init__()
        self.features, actions = features, features.sizes[0]
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            own = {"device": "cpu", "dtype": torch.float32}
            self.cell = Cell(features.width, k, KINDS["affine"], _RANK, table=False, sparse=False, **own)
            sizes = (k + features.width, _HIDDEN), (_HIDDEN, 1 + actions), (_HIDDEN, actions)
            self.hidden, self.head, self.clone = (nn.Linear(*size, **own) for size in sizes)  # type: ignore[arg-type]
        self.head.weight.data *= 0.1
        self.clone.weight.data *= 0
        self.register_buffer("centre", torch.zeros((), dtype=torch.float64))
        self.register_buffer("scale", torch.ones((), dtype=torch.float64))

    @classmethod
    @torch.no_grad()
    def starting(
        cls, moments: Moments, features: Features, gamma: float, seed: int, *, spectral: bool
    ) -> ValueAutomaton:
        """With the reward-weighted Hankel matrix's states, if `spectral`, beside some random ones."""
        system = reward_system(moments, features, torch.Generator().manual_seed(seed)) if spectral else None
        rank = 0 if system is None else len(system.A)
        automaton = cls(features, max(SMALLEST, math.ceil((rank + _FREE_STATES) / 8) * 8), seed)
        if system is not None and rank:
            automaton._take_on(system)
        stops = np.append(np.flatnonzero(moments.first)[1:], len(moments.first))[moments.episode]
        returns = discounted_sums(moments.reward, gamma, stops)
        automaton.centre.fill_(returns.mean())
        automaton.scale.fill_(returns.std() or 1.0)
        return automaton

    @classmethod
    def of(cls, critic: AutomatonCritic) -> ValueAutomaton:
        automaton = cls(critic.features, len(critic.weights["cell.A"]))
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
        cell, rank = self.cell, len(self.cell.V)
        gates = softsign(x @ cell.W[:, :rank] + cell.bias[:rank]).flatten(0, -2).mean(dim=0)
        return (cell.A + cell.U * gates @ cell.V)[1:, 1:]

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
