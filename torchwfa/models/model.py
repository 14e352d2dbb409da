"""The learned process."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import sparse
from torch import Tensor

from torchwfa.automata.tensor_train import TensorTrainWFA
from torchwfa.automata.wfa import WFA
from torchwfa.checks import check_cells
from torchwfa.data.events import Events
from torchwfa.data.names import Names
from torchwfa.models.classes import likely_steps, observation_classes
from torchwfa.models.counts import (
    LEAST_PROBABILITY,
    Counts,
    contexts,
    free_probabilities,
    logit_gradient,
    normalised,
    softmax,
)
from torchwfa.models.emission import Emission
from torchwfa.models.emissions.categorical import Categorical
from torchwfa.models.filter import Filter
from torchwfa.models.operators import OPENING as OPENING
from torchwfa.models.operators import Operators

_LEAST_LOG_LIKELIHOOD = -200.0
_FEW_WEIGHTS = 2**15  # to copy these is quicker than to sort a batch by its actions


class SignedError(ValueError):
    """Signed weights are no `Model`."""


@dataclass(frozen=True, eq=False)
class Model(Filter):
    """A POMDP. An action draws a reward level and the next state, which ends the process or shows readings.

    As an automaton it is a tensor train: B_ao = transitions[a] · diag(emission₁) ⋯ diag(emissionₘ).
    The tensors are what EM fits. The last three fields are for acting, and come from `StochasticWFA`.
    """

    names: Names
    start: Tensor
    """[2, k]: the state at the start of an episode, and in the middle of one."""
    transition: Tensor
    """[actions, k, levels · k]: the reward's level and the next state, drawn together."""
    termination: Tensor
    """[contexts, k, 2]: whether the process goes on or ends, on reaching each state."""
    emission: Emission
    rewards: NDArray = field(default_factory=lambda: np.empty(0))
    """[k, actions]"""
    missing: NDArray = field(default_factory=lambda: np.empty(0))
    """[factors, actions + 1]: how often each reading is missing."""
    trust: float = 1.0
    """The share of episodes that begin from start[0]. The others are taken to be under way already."""

    @classmethod
    def m_step(cls, counts: Counts, family: type[Emission], names: Names) -> Model:
        start, transition, termination = map(normalised, counts[:3])
        return cls(names, start, transition, termination, family.m_step(counts.emission, names.readings))

    @classmethod
    def of(cls, process: Filter) -> Model:
        """From a known POMDP's operators, by undoing the lemma: B_ao = T[a] · diag(O[a, :, o])."""
        if isinstance(process, Model):
            return process
        assert isinstance(process, Operators)
        if process.signed:
            raise SignedError(
                "a signed model's weights are not probabilities, and its states stand for nothing that could "
                "be named; fit one with model=stochastic"
            )
        k, entries, shape = process.num_states, process.B.tocoo(), (1, process.num_actions + 1)
        check_cells("the model's tables", *shape, k, max(k, process.num_observations))
        seen, missing = np.zeros((*shape, k, process.num_observations)), np.zeros(shape)
        action, observation = np.divmod(entries.row // k, process.num_observations)
        np.add.at(seen[0], (action, entries.col, observation), entries.data)
        seen[0, OPENING], missing[0, OPENING] = process.starts[:-1].T, not process.starts[:-1].any()
        seen[~seen.any(axis=3)] = 1  # where a state cannot be reached, it may show anything
        start = torch.from_numpy(np.stack([process.starts[-1] / process.starts[-1].sum(), process.typical]))
        transition = torch.from_numpy(process.transitions.toarray().reshape(-1, k, k))
        emission = Categorical(
            torch.from_numpy(seen / seen.sum(axis=3, keepdims=True)), process.names.readings
        )
        never = start.new_tensor([1, 0]).repeat(shape[1], k, 1)
        return cls(process.names, start, transition, never, emission, process.rewards, missing)

    def probabilities(self) -> Counts:
        """Its distributions, as the counts of one draw from each."""
        return Counts(self.start, self.transition, self.termination, self.emission.probabilities)

    def logits(self) -> list[Tensor]:
        return [
            table.log() for table in (self.start, self.transition, self.termination, self.emission.weights)
        ]

    def with_logits(self, logits: Sequence[Tensor]) -> Model:
        weights = self.emission.from_logits(logits[3], self.emission.names).weights
        emission = replace(self.emission, weights=weights.clamp(min=LEAST_PROBABILITY))
        return Model(self.names, softmax(logits[0]), softmax(logits[1]), softmax(logits[2]), emission)

    def gradient(self, counts: Counts) -> list[Tensor]:
        """That of the log-likelihood in `logits`, from the expected counts (Fisher's identity)."""
        tables = self.start, self.transition, self.termination
        return [*map(logit_gradient, tables, counts), self.emission.gradient(counts.emission)]

    def free_parameters(self, counts: Counts) -> float:
        return sum(map(free_probabilities, counts[:3])) + self.emission.free_parameters(counts.emission)

    def remap(self, states: Tensor) -> Model:
        """The same process on more states: new state j is a copy of states[j]."""
        share = 1 / torch.bincount(states).to(self.start.dtype)[states]
        transition = (self.by_level()[:, states][..., states] * share).flatten(2)
        start, termination = self.start[:, states] * share, self.termination[:, states]
        return Model(self.names, start, transition, termination, self.emission.remap(states))

    def typically(self, occupancy: NDArray) -> Model:
        """With the middle of an episode as these visits [k] have it. EM sees it only at a string's cuts."""
        return replace(self, start=torch.stack([self.start[0], normalised(torch.from_numpy(occupancy))]))

    def untied(self) -> Model:
        """The same process, with a context for each action."""
        emission = replace(self.emission, weights=self.emission.weights[:, self.context])
        return replace(self, termination=self.termination[self.context], emission=emission)

    def by_level(self) -> Tensor:
        """`transition` as [actions, k, levels, k]."""
        return self.transition.unflatten(2, (-1, self.num_states))

    def log_prob(self, events: Events) -> Tensor:
        """log P(the end, or the readings | action, next state), [events, k]."""
        context = self.context[events.action]
        fate = self.termination.log()[context, :, events.ends.long()]
        return fate + self.emission.log_prob(events.readings, events.missing, context)

    @property
    def num_states(self) -> int:
        return self.start.shape[1]

    @property
    def num_contexts(self) -> int:
        return len(self.termination)

    @property
    def num_factors(self) -> int:
        return len(self.emission.weights)

    @property
    def factor_sizes(self) -> tuple[int, ...]:
        return self.names.sizes if self.num_factors > 1 else (math.prod(self.names.sizes),)

    @cached_property
    def context(self) -> Tensor:
        """[actions + 1]: that of what is read after each action, and at the opening."""
        return contexts(self.num_contexts, len(self.transition)).to(self.start.device)

    @cached_property
    def transitions(self) -> NDArray:
        """[actions, k, k]. What a row leaves short of 1 is the probability that the process ends."""
        return (self.by_level().sum(dim=2) * self.termination[self.context[:-1], None, :, 0]).numpy()

    @cached_property
    def emissions(self) -> NDArray:
        """[factors, actions + 1, k, N]"""
        return self.emission.probabilities[:, self.context].numpy()

    @cached_property
    def met_emissions(self) -> NDArray:
        """The same as an agent meets them. Some of its start is in mid-episode, just after an action."""
        led_there, tables = (
            (self.arrivals + 1e-300) / (self.arrivals + 1e-300).sum(axis=0),
            self.emissions.copy(),
        )
        tables[:, OPENING] = np.einsum("as,faso->fso", led_there, self.emissions)
        return tables

    @cached_property
    def arrivals(self) -> NDArray:
        """[actions + 1, k]: the state at an episode's first reading, with the action before it, if any."""
        under_way = (1 - self.trust) * self.typical @ self.transitions / len(self.transitions)
        return np.vstack([under_way, self.trust * self.start[0].numpy()])

    @cached_property
    def beta(self) -> NDArray:
        return self.trust * self.start[0].numpy() + (1 - self.trust) * self.typical

    @property
    def typical(self) -> NDArray:  # type: ignore[override]
        return self.start[1].numpy()

    @cached_property
    def unit(self) -> NDArray:  # type: ignore[override]
        return np.ones(self.num_states)

    def opened(self, readings: NDArray) -> NDArray:
        actions = (np.full(len(readings), action) for action in range(len(self.arrivals)))
        likelihoods = _lifted(
            np.stack([self.log_likelihoods(action, readings) for action in actions], axis=1)
        )
        state = np.einsum("bas,as->bs", likelihoods, self.arrivals)
        return np.where((readings < 0).all(axis=1, keepdims=True), self.beta, state)

    def advanced(self, state: NDArray, action: NDArray, readings: NDArray) -> NDArray:
        if self.num_factors == 1:
            return np.asarray(self.moved(state, action) * self._lone_likelihoods[action, readings[:, 0]])
        return self.moved(state, action) * _lifted(self.log_likelihoods(action, readings))

    @cached_property
    def _lone_likelihoods(self) -> NDArray:
        """[actions + 1, N + 1, k], of a lone factor's readings. The last is a missing one."""
        action, reading = np.indices((len(self.context), self.factor_sizes[0] + 1))
        reading[:, -1] = -1
        return _lifted(self.log_likelihoods(action.ravel(), reading.reshape(-1, 1))).reshape(
            *action.shape, -1
        )

    def moved(self, weights: NDArray, action: NDArray) -> NDArray:
        """Weights on the states [n, k], after actions [n]. `OPENING` leaves them as they are."""
        if weights.size * self.num_states <= _FEW_WEIGHTS:
            moved = (weights[:, None] @ self.transitions[action])[:, 0]
            return np.where((action == OPENING)[:, None], weights, moved)
        moved = weights.copy()
        for taken in np.flatnonzero(np.bincount(action[action != OPENING])):
            rows = np.flatnonzero(action == taken)
            moved[rows] = weights.take(rows, axis=0) @ self.transitions[taken]
        return moved

    def log_likelihoods(self, action: NDArray, readings: NDArray) -> NDArray:
        """log P(readings | action, next state), [n, k], from actions [n] and readings [n, factors]."""
        parts = readings.astype(np.int64, copy=False), readings < 0, self.context.numpy()[action]
        return self.emission.log_prob(*map(torch.from_numpy, parts)).numpy()

    def likelihoods(self, action: NDArray, readings: NDArray) -> NDArray:
        """The same for each sensor's readings [n, sensors], as probabilities, each row to scale."""
        rows = self._read(readings, lambda rows, own: _lifted(self.log_likelihoods(action[rows], own)))
        return np.asarray(rows / rows.max(axis=1, keepdims=True))

    def sample_readings(
        self, action: NDArray, state: NDArray, rng: np.random.Generator, *, whole: bool = False
    ) -> NDArray:
        """[n, factors], after actions [n] that led to states [n]. Unless `whole`, −1 is missing."""
        drawn = self.emission.sample(state, self.context.numpy()[action], rng)
        drawn = np.minimum(drawn, np.subtract(self.factor_sizes, 1))  # padding has a chance of next to 0
        return drawn if whole else np.where(rng.random(drawn.shape) < self.missing.T[action], -1, drawn)

    def predicted(self, action: int, factor: int) -> NDArray:
        return self.transitions[action] @ self.emissions[factor, action, :, : self.factor_sizes[factor]]

    def operators(self, rng: np.random.Generator, forbidden: Sequence[NDArray] | None = None) -> Operators:
        actions = range(len(self.transitions) + 1)
        classes, barred = zip(
            *(observation_classes(self, own, rng, forbidden) for own in actions), strict=True
        )
        count = max(map(len, classes))
        *emissions, first = (np.pad(table, ((0, count - len(table)), (0, 0))) for table in classes)
        B = sparse.vstack(list(map(likely_steps, self.transitions, emissions)), format="csr")
        names = Names(self.names.actions, (tuple(map(str, range(count))),))
        starts, extremes = np.vstack([first * self.beta, self.beta]), np.quantile(self.rewards, [0, 1])
        after = None
        if forbidden is not None:
            unread = self.forbidden_after(forbidden, np.full((1, self.num_factors), -1))
            after = np.stack(
                [np.vstack([own, unread.repeat(count + 1 - len(own), axis=0)]) for own in barred]
            )
        return Operators(names, B, self.rewards, self.unit, starts, self.typical, extremes, after)

    def exact_operators(self) -> Operators:
        """With every observation listed, the sensors' readings as its digits, and none of them missing."""
        every = np.indices(self.factor_sizes).reshape(self.num_factors, -1).T
        emissions = [
            np.exp(self.log_likelihoods(np.full(len(every), a), every)) for a in range(len(self.transitions))
        ]
        B = sparse.csr_array(
            (self.transitions[:, None] * np.stack(emissions)[:, :, None]).reshape(-1, self.num_states)
        )
        read = 1 - self.missing[:, OPENING].min()
        starts = np.vstack([read * self.opened(every), self.beta])
        extremes = np.quantile(self.rewards, [0, 1])
        return Operators(self.names, B, self.rewards, self.unit, starts, self.typical, extremes)

    def to_wfa(self) -> WFA:
        (num_actions, k, _), sizes = self.transitions.shape, self.factor_sizes
        beta, tau = torch.from_numpy(self.beta), torch.from_numpy(self.rewards.mean(axis=1))
        moves = torch.from_numpy(self.transitions / num_actions)
        emissions = torch.from_numpy(self.emissions[:, :-1])
        if len(sizes) == 1:
            check_cells("the dense automaton", num_actions * sizes[0], k, k)
            return WFA.from_tensors(beta, (moves[:, None] * emissions[0].mT[:, :, None]).flatten(0, 1), tau)
        # What is shown depends on the action, so that is carried from core to core beside the state.
        check_cells("the automaton's cores", sum(sizes), num_actions * k, num_actions * k)
        cores = [torch.block_diag(*moves).unflatten(0, (num_actions, k))]
        cores += [
            table.flatten(0, 1).T[:size].diag_embed() for table, size in zip(emissions, sizes, strict=True)
        ]
        cores[-1] = cores[-1].unflatten(2, (num_actions, k)).sum(dim=2)
        return TensorTrainWFA.from_cores(beta, cores, tau)


def _lifted(logs: NDArray) -> NDArray:
    """exp, with a row [batch, …] scaled up where many sensors make all of it vanishingly small."""
    peak = logs.max(axis=tuple(range(1, logs.ndim)), keepdims=True)
    return np.exp(logs + np.maximum(_LEAST_LOG_LIKELIHOOD - peak, 0))
