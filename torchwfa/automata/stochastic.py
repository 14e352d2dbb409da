"""Stochastic weights: the lemma's form, which cannot give a negative probability or a diverging value."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from torchwfa.automata.process import Events, ProcessWFA
from torchwfa.automata.tables import LEAST_PROBABILITY, Tables
from torchwfa.checks import check_count


class StochasticWFA(ProcessWFA):
    """A WFA whose weights are softmaxes: B_ao = T[:, a, :] · diag(O[:, a, o]) / actions, and τ is a reward.

    Symbols are action · num_observations + observation. With one action it is a hidden Markov model.

    Args:
        num_observations: a number; or one for each factor of the observation, which makes B a tensor train
            with a diagonal core for each factor. Its dense B is then built only on request.
        reward_levels: the rewards that a step can pay, [levels] or [actions, levels].
    """

    def __init__(
        self,
        num_actions: int,
        num_observations: int | Sequence[int],
        num_states: int,
        *,
        reward_levels: Tensor | Sequence[float] = (0.0, 1.0),
    ) -> None:
        levels = torch.as_tensor(reward_levels, dtype=torch.float64)
        check_count("num_actions", num_actions)
        if not levels.numel() or levels.ndim == 0 or levels.shape[:-1] not in ((), (num_actions,)):
            raise ValueError(f"reward_levels must have shape [levels] or [{num_actions}, levels]")
        sizes = num_observations if isinstance(num_observations, Sequence) else [num_observations]
        super().__init__(sizes, num_states, levels.expand(num_actions, -1))
        k = num_states
        self.start = nn.Parameter(torch.empty(2, k))
        self.first = nn.Parameter(torch.empty(len(sizes), k, max(sizes)))
        self.transition = nn.Parameter(torch.empty(num_actions, k, levels.shape[-1] * k))
        self.emission = nn.Parameter(torch.empty(len(sizes), num_actions, k, max(sizes) + 1))
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        for logits in self.parameters():
            logits.normal_()
        for factor, size in enumerate(self.factor_sizes):
            self.first[factor, :, size:] = self.emission[factor, ..., size:] = math.log(LEAST_PROBABILITY)

    @classmethod
    def blank(cls, factor_sizes: Sequence[int], num_states: int, reward_levels: Tensor) -> StochasticWFA:
        """One whose weights are about to be replaced, so it leaves the caller's random numbers alone."""
        with torch.random.fork_rng(devices=[]):
            return cls(len(reward_levels), factor_sizes, num_states, reward_levels=reward_levels)

    @classmethod
    def from_tables(cls, tables: Tables, factor_sizes: Sequence[int], reward_levels: Tensor) -> StochasticWFA:
        wfa = cls.blank(factor_sizes, tables.num_states, reward_levels)
        for name, table in tables.untied().normalised()._asdict().items():
            setattr(wfa, name, nn.Parameter(table.log().contiguous()))
        return wfa

    def tables(self) -> Tables:
        return Tables(*(getattr(self, name).softmax(dim=-1) for name in Tables._fields))

    @property
    def beta(self) -> Tensor:  # type: ignore[override]
        return self.start[0].softmax(dim=0)

    def scan_events(self, events: Events, first: Tensor, x: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        return self.tables().scan(events, first, x, lengths, every_step=True)

    def log_probabilities(self, states: Tensor, log_scale: Tensor, events: Events, x: Tensor) -> Tensor:
        # No weight is negative, so the scale is the probability. The first observation goes with step 0.
        return log_scale[:, 1:].diff(dim=1, prepend=torch.zeros_like(log_scale[:, :1])).to(states.dtype)

    def beliefs(self, states: Tensor) -> Tensor:
        return states

    def operators(self) -> Tensor:
        tables = self.tables()
        shown = tables.start.new_ones(self.num_actions, 1, self.num_states)
        for emission, size in zip(tables.emission, self.factor_sizes, strict=True):
            shown = (shown[:, :, None] * emission[..., :size].mT[:, None]).flatten(1, 2)
        return tables.by_level().sum(dim=2)[:, None] * shown[:, :, None]

    def transitions(self) -> Tensor:
        """The product of the cores' sums. Only the first factor's differs from the identity."""
        tables = self.tables()
        return tables.by_level().sum(dim=2) * tables.emission[0, ..., :-1].sum(dim=2)[:, None]

    def level_probabilities(self) -> Tensor:
        return self.tables().by_level().sum(dim=3)
