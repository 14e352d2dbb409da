"""A `Model` as a layer: the lemma's form, which cannot give a negative probability or a diverging value."""

from __future__ import annotations

import copy
import math
import threading
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from torchwfa import kernels
from torchwfa.checks import check_count
from torchwfa.data.events import Events, Openings
from torchwfa.data.names import Names
from torchwfa.models.counts import LEAST_PROBABILITY, normalised, softmax
from torchwfa.models.emission import Emission
from torchwfa.models.emissions.categorical import Categorical
from torchwfa.models.model import OPENING, Model
from torchwfa.models.process import ProcessWFA, trust_in_start

_LEAST_LOG_GAIN = -30.0
_FORKING = threading.Lock()  # or one thread would restore what another had drawn from


class Softmaxes(NamedTuple):
    """Those of a `StochasticWFA`'s parameters, by the same names."""

    start: Tensor
    first: Tensor
    transition: Tensor
    emission: Tensor

    @property
    def num_states(self) -> int:
        return self.start.shape[1]


class StochasticWFA(ProcessWFA):
    """A WFA whose weights are softmaxes: B_ao = T[:, a, :] · diag(O[:, a, o]) / actions, and τ is a reward.

    Symbols are action · num_observations + observation. With one action it is a hidden Markov model.

    Args:
        num_observations: a number; or one for each factor of the observation, which makes B a tensor train
            with a diagonal core for each factor. Its dense B is then built only on request.
        reward_levels: the rewards that a step can pay, [levels] or [actions, levels].

    Attributes:
        start: [2, k], the logits of the state at the start of an episode, and in the middle of one.
        first: [factors, k, N], of what is read before the first action.
        transition: [actions, k, levels · k], of the reward's level and the next state.
        emission: [factors, actions, k, N + 1], of what that shows. The first factor's last is the end's.
    """

    _family: type[Emission] = Categorical
    _names = Names((), ())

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
        with _FORKING, torch.random.fork_rng(devices=[]):
            return cls(len(reward_levels), factor_sizes, num_states, reward_levels=reward_levels)

    @classmethod
    def from_tables(
        cls, tables: Softmaxes, factor_sizes: Sequence[int], reward_levels: Tensor
    ) -> StochasticWFA:
        """The inverse of `tables`. One action's emissions may stand for all."""
        wfa = cls.blank(factor_sizes, tables.start.shape[1], reward_levels)
        tables = tables._replace(emission=tables.emission.expand(-1, wfa.num_actions, -1, -1))
        for name, table in tables._asdict().items():
            setattr(wfa, name, nn.Parameter(normalised(table).log().contiguous()))
        return wfa

    def tables(self) -> Softmaxes:
        return Softmaxes(*(getattr(self, name).softmax(dim=-1) for name in Softmaxes._fields))

    @property
    def beta(self) -> Tensor:  # type: ignore[override]
        return self.start[0].softmax(dim=0)

    def scan_events(
        self, events: Events, first: Openings, x: Tensor, lengths: Tensor, evidence: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """evidence: [batch, time + 1, symbols], a codebook's, to read in place of the first factor."""
        model, (events, x) = (
            self._model(),
            events.occurring(x) if evidence is None else events.one_for_each(x),
        )
        opening = model.context[OPENING].expand(len(x))
        if evidence is not None:
            soft = torch.arange(model.num_factors, device=x.device) == 0
            events, first = (
                events._replace(missing=events.missing | soft),
                first._replace(missing=first.missing | soft),
            )
        log_gain, log_first = (
            model.log_prob(events),
            model.emission.log_prob(first.readings, first.missing, opening),
        )
        if evidence is not None:
            log_gain = log_gain + model.emission.soft_log_prob(
                evidence[:, 1:].flatten(0, 1), model.context[events.action]
            )
            log_first = log_first + model.emission.soft_log_prob(evidence[:, 0], opening)
        (log_gain, peak), (log_first, first_peak) = _less_peak(log_gain), _less_peak(log_first)
        start, moves = model.start[first.midway.long()] * log_first.exp(), model.by_level().transpose(1, 2)
        symbols, gains = (events.action * moves.shape[1] + events.level)[x], kernels.Gains(log_gain, x)
        states, log_scale = kernels.scan(
            start, moves.flatten(0, 1), symbols, lengths, every_step=True, gains=gains
        )
        running = torch.arange(x.shape[1], device=x.device) < lengths[:, None]
        peaks = torch.cat([first_peak[:, None], peak[x] * running], dim=1).to(log_scale.dtype)
        return states, log_scale + peaks.cumsum(dim=1)

    def log_probabilities(self, states: Tensor, log_scale: Tensor, events: Events, x: Tensor) -> Tensor:
        # No weight is negative, so the scale is the probability. The first observation goes with step 0.
        return log_scale[:, 1:].diff(dim=1, prepend=torch.zeros_like(log_scale[:, :1])).to(states.dtype)

    def beliefs(self, states: Tensor) -> Tensor:
        return states

    def operators(self) -> Tensor:
        joint = self.start.new_ones(self.num_actions, 1, self.num_states)
        for table, size in zip(self._emission().distribution(), self.factor_sizes, strict=True):
            joint = (joint[:, :, None] * table[:OPENING, :, :size].mT[:, None]).flatten(1, 2)
        return self.transitions()[:, None] * joint[:, :, None]

    def transitions(self) -> Tensor:
        return self._by_level().sum(dim=2) * self._termination()[:, None, :, 0]

    def level_probabilities(self) -> Tensor:
        return self._by_level().sum(dim=3)

    @classmethod
    def _of(cls, model: Model, reward_levels: Tensor) -> StochasticWFA:
        wfa = cls.blank(model.factor_sizes, model.num_states, reward_levels)
        wfa._family, wfa._names = type(model.emission), model.names
        start, transition, fate, logits = model.untied().logits()
        end = torch.full_like(logits[:, :OPENING, :, :1], math.log(LEAST_PROBABILITY))
        end[0] = logits[0, :OPENING].logsumexp(dim=2, keepdim=True) + fate[:OPENING].diff()
        emission = torch.cat([logits[:, :OPENING], end], dim=3)
        for name, table in zip(
            Softmaxes._fields, (start, logits[:, OPENING], transition, emission), strict=True
        ):
            setattr(wfa, name, nn.Parameter(table.contiguous()))
        return wfa

    def _model(self) -> Model:
        """Gradients reach the parameters."""
        never = self.start.new_tensor([1, 0]).expand(1, self.num_states, 2)
        termination = torch.cat([self._termination(), never]).clamp(min=LEAST_PROBABILITY)
        start, transition = softmax(self.start), softmax(self.transition)
        return Model(self._names, start, transition, termination, self._emission())

    def _emission(self) -> Emission:
        logits = torch.cat([self.emission[..., :-1], self.first[:, None]], dim=1)
        return self._family.from_logits(logits, self._names.readings)

    @torch.no_grad()
    def _deployed(self, names: Names, episodes: int, missing: NDArray) -> Model:
        wfa, trust = copy.deepcopy(self).cpu().double(), trust_in_start(episodes)
        return replace(wfa._model(), names=names, rewards=wfa.rewards().numpy(), missing=missing, trust=trust)

    def _by_level(self) -> Tensor:
        return self.transition.softmax(dim=2).unflatten(2, (-1, self.num_states))

    def _termination(self) -> Tensor:
        """[actions, k, 2]"""
        goes_on, ends = self.emission[0, ..., :-1].logsumexp(dim=2), self.emission[0, ..., -1]
        return torch.stack([goes_on, ends], dim=2).softmax(dim=2)


def _less_peak(logs: Tensor) -> tuple[Tensor, Tensor]:
    """[n, k] → the same less its peak over the states, lest it underflow; and that peak [n]."""
    peak = logs.detach().amax(dim=1)
    relative = logs - peak[:, None]
    # The floor leaves the gradient whole, so that a state which is ruled out can come back.
    return relative + (_LEAST_LOG_GAIN - relative.detach()).relu(), peak
