"""Stochastic weights: the lemma's form, which cannot give a negative probability or a diverging value."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from torchwfa.automata.process import Events, ProcessWFA
from torchwfa.checks import check_count

# Small enough to mean "never", and large enough that a product of two is not a denormal.
LEAST_PROBABILITY = 1e-12


class Tables(NamedTuple):
    """A POMDP's distributions, each along its last axis; or their counts, or their logits."""

    start: Tensor
    """[2, k]: the state at the start of an episode, and in the middle of one."""
    first: Tensor
    """[k, observations]: what is seen before the first action."""
    transition: Tensor
    """[actions, k, levels · k]: the reward's level and the next state, drawn together."""
    emission: Tensor
    """[actions, k, observations + 1]: what the next state shows, or that the process ends."""

    @property
    def num_states(self) -> int:
        return len(self.first)

    def by_level(self) -> Tensor:
        """`transition` as [actions, k, levels, k]."""
        return self.transition.unflatten(2, (-1, self.num_states))

    def normalised(self) -> Tables:
        floored = (table.clamp(min=1e-20) for table in self)
        return Tables(
            *((table / table.sum(-1, keepdim=True)).clamp(min=LEAST_PROBABILITY) for table in floored)
        )

    def starts(self) -> Tensor:
        return torch.cat([self.first.T * self.start[0], self.start])

    def shown(self, events: Events) -> Tensor:
        """[events, k]: the probability of each event's observation in each next state."""
        emission = torch.cat([self.emission, self.emission[..., :-1].sum(dim=2, keepdim=True)], dim=2)
        return emission.mT.flatten(0, 1).index_select(
            0, events.action * emission.shape[2] + events.observation
        )

    def event_operators(self, events: Events) -> Tensor:
        moves = self.by_level().transpose(1, 2)
        moves = moves.flatten(0, 1).index_select(0, events.action * moves.shape[1] + events.level)
        return moves * self.shown(events)[:, None]

    def mapped(self, rows: Tensor, columns: Tensor) -> Tables:
        """Onto k′ new states: `rows` [k, k′] maps the state that is given, and `columns` the one drawn."""
        transition = rows.T @ (self.by_level() @ columns).flatten(2)
        return Tables(self.start @ columns, rows.T @ self.first, transition, rows.T @ self.emission)


class StochasticWFA(ProcessWFA):
    """A WFA whose weights are softmaxes: B_ao = T[:, a, :] · diag(O[:, a, o]) / actions, and τ is a reward.

    Symbols are action · num_observations + observation. With one action it is a hidden Markov model.

    Args:
        reward_levels: the rewards that a step can pay, [levels] or [actions, levels].
    """

    def __init__(
        self,
        num_actions: int,
        num_observations: int,
        num_states: int,
        *,
        reward_levels: Tensor | Sequence[float] = (0.0, 1.0),
    ) -> None:
        levels = torch.as_tensor(reward_levels, dtype=torch.float64)
        check_count("num_actions", num_actions)
        if not levels.numel() or levels.ndim == 0 or levels.shape[:-1] not in ((), (num_actions,)):
            raise ValueError(f"reward_levels must have shape [levels] or [{num_actions}, levels]")
        super().__init__(num_observations, num_states, levels.expand(num_actions, -1))
        k = num_states
        self.start = nn.Parameter(torch.empty(2, k))
        self.first = nn.Parameter(torch.empty(k, num_observations))
        self.transition = nn.Parameter(torch.empty(num_actions, k, levels.shape[-1] * k))
        self.emission = nn.Parameter(torch.empty(num_actions, k, num_observations + 1))
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        for logits in self.parameters():
            logits.normal_()
        self.emission[..., -1] = torch.tensor(LEAST_PROBABILITY).log()

    @classmethod
    def blank(cls, num_observations: int, num_states: int, reward_levels: Tensor) -> StochasticWFA:
        """One whose weights are about to be replaced, so it leaves the caller's random numbers alone."""
        with torch.random.fork_rng(devices=[]):
            return cls(len(reward_levels), num_observations, num_states, reward_levels=reward_levels)

    @classmethod
    def from_tables(cls, tables: Tables, reward_levels: Tensor) -> StochasticWFA:
        wfa = cls.blank(tables.first.shape[1], tables.num_states, reward_levels)
        for name, table in tables.normalised()._asdict().items():
            setattr(wfa, name, nn.Parameter(table.log().contiguous()))
        return wfa

    def tables(self) -> Tables:
        return Tables(*(getattr(self, name).softmax(dim=-1) for name in Tables._fields))

    def starts(self) -> Tensor:
        return self.tables().starts()

    def unit(self) -> Tensor:
        return self.start.new_ones(self.num_states)

    def event_operators(self, events: Events) -> Tensor:
        return self.tables().event_operators(events)

    def operators(self) -> Tensor:
        tables = self.tables()
        return tables.by_level().sum(dim=2)[:, None] * tables.emission[..., :-1].mT[:, :, None]

    def level_probabilities(self) -> Tensor:
        return self.tables().by_level().sum(dim=3)

    def log_probabilities(self, states: Tensor, log_scale: Tensor, events: Events, symbols: Tensor) -> Tensor:
        # No weight is negative, so the scale is the probability. The first observation goes with step 0.
        return log_scale[:, 1:].diff(dim=1, prepend=torch.zeros_like(log_scale[:, :1]))
