"""Judge a policy from the log that it was learned from."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import stdtrit

from torchwfa.data.stream import Data, sample_of
from torchwfa.data.strings import Split, Strings, missing_rates
from torchwfa.evaluation.maximisation_bias import maximisation_bias, worst_return
from torchwfa.evaluation.model_based import Occupancy, affordable_episodes, occupancy_in
from torchwfa.learning.estimate.behaviour_return import BehaviourReturn
from torchwfa.learning.estimate.caveats import ASSUMPTIONS, doubts, shortfall, too_small
from torchwfa.learning.estimate.ensemble import member_of
from torchwfa.learning.estimate.support import Support
from torchwfa.learning.settings import Settings
from torchwfa.learning.start import initial_wfa, searched_wfa, seen_by, visits_of
from torchwfa.models.process import ProcessWFA
from torchwfa.models.stochastic import StochasticWFA
from torchwfa.planning.pessimism import unlogged
from torchwfa.policies.agent import Agent
from torchwfa.policies.estimate import Estimate, Interval

_MEMBERS = 8
_STAND_IN_STEPS = 100_000
# Members begin from one model and share its faults, so their spread is too small for 0.95 to give 90%.
_QUANTILE = 0.975
# One log in ten lacks an outcome that it was expected to hold this many times.
_UNSEEN_STEPS, _ROUNDING = 2.3, 1e-7
# A step that goes wrong may spoil as many again after it.
_AFTERMATH = 2


class _Verdicts(NamedTuple):
    policy: NDArray
    """[members]: its return in each."""
    logger: NDArray
    shared_variance: float
    """That of the part of the logger's return which they all take from the log."""

    @property
    def worse(self) -> NDArray:
        """[members]: whether the policy earns less than the logger."""
        return np.asarray(self.policy < self.logger - _ROUNDING * np.abs(self.logger))


@torch.no_grad()
def assess(agent: Agent, wfa: ProcessWFA, data: Data, split: Split, settings: Settings) -> Estimate:
    """Simulate the agent in its own model, and in a bootstrap ensemble. wfa: the agent's automaton."""
    return _Assessment(agent, wfa, data, split, settings).estimate()


class _Assessment:
    def __init__(self, agent: Agent, wfa: ProcessWFA, whole: Data, split: Split, settings: Settings) -> None:
        data = sample_of(whole)
        self._agent, self._data, self._generator = agent, data, settings.generator()
        self._rng = np.random.default_rng([settings.seed, 2])
        alphabet, train, held_out = self._seen = seen_by(settings.model, split)
        lone = train.num_steps == data.num_steps  # then it is also what is held out
        self._strings = train if lone else Strings(*map(torch.cat, zip(train, held_out, strict=True)))
        self._support = Support(wfa, data._names, alphabet, self._strings, whole.num_steps)
        self._wfa = wfa if isinstance(wfa, StochasticWFA) else _stand_in(split, settings)
        self._world = self._wfa._deployed(
            data._names, data.num_episodes, missing_rates(alphabet, self._strings)
        )
        self._episodes = affordable_episodes(agent, data.num_steps)

    def estimate(self) -> Estimate:
        home = occupancy_in(self._world, self._agent, 2 * self._episodes, self._rng)
        lack = shortfall(self._data)
        if too_small(self._data):
            least, most = self._possible()
            policy = logger = Interval(float(np.clip(home.value, least, most)), least, most)
            gain = Interval(0.0, least - most, most - least)
        else:
            verdicts = self._verdicts()
            policy, logger, gain = self._intervals(home, verdicts)
            if lack:
                policy, gain = logger, Interval(0.0, 0.0, 0.0)
        warnings = [lack] if lack else doubts(self._data, verdicts.worse) + self._support.warnings(home)
        return Estimate(*policy, logger, gain, self._support.coverage(home.use), ASSUMPTIONS, tuple(warnings))

    def _intervals(self, home: Occupancy, verdicts: _Verdicts) -> tuple[Interval, Interval, Interval]:
        """On the policy's return, the logger's, and the gain."""
        own, logged, shared = home.value, verdicts.logger.mean(), verdicts.shared_variance
        visits = visits_of(self._wfa, self._seen)
        variance = _reward_variance(self._wfa, self._seen, visits)
        bias = maximisation_bias(self._world, visits, variance, self._agent.gamma, self._rng)
        policy = _interval(verdicts.policy, own, bias, 0.0)
        logger = _interval(verdicts.logger, logged, 0.0, shared)
        gain = _interval(verdicts.policy - verdicts.logger, own - logged, bias, shared)

        (least, most), at_risk, slack = self._possible(), self._at_risk(home, visits), self._slack(home)
        policy = _bounded(policy._replace(low=policy.low - at_risk), least, most, slack)
        logger = _bounded(logger, least, most, slack)
        gain = _bounded(gain._replace(low=gain.low - at_risk), least - most, most - least, slack)
        return policy, logger, gain._replace(value=min(max(policy.value - logger.value, gain.low), gain.high))

    def _at_risk(self, home: Occupancy, visits: NDArray) -> float:
        """What hardly logged steps may cost. Every model can only guess at them, and all may guess alike."""
        departing = self._support.departures(home).sum(axis=(1, 2)).max()
        blind = min(1, _AFTERMATH * ((home.hidden_use * unlogged(visits)).sum() + departing))
        return float(blind * max(0, home.value - worst_return(self._world, self._agent.gamma)))

    def _slack(self, home: Occupancy) -> float:
        """How far rounding, and outcomes too rare for this log to hold, could move a return."""
        rewards = self._data.reward
        rare = np.ptp(rewards) * _UNSEEN_STEPS / len(rewards)
        return float(home.length * (rare + _ROUNDING * np.abs(rewards).max()))

    def _possible(self) -> tuple[float, float]:
        """The least and the greatest return that the logged rewards allow."""
        least, most = self._data.reward.min(), self._data.reward.max()
        if self._data.terminated.any():
            least, most = min(least, 0), max(most, 0)
        return float(least / (1 - self._agent.gamma)), float(most / (1 - self._agent.gamma))

    def _verdicts(self) -> _Verdicts:
        logged = BehaviourReturn(self._seen.alphabet, self._strings, self._agent.gamma)
        policy = []
        logger = []
        for n in range(_MEMBERS):
            member = member_of(
                self._wfa._model(), self._seen.alphabet, self._strings, self._generator, sceptical=n % 2 == 0
            )
            policy.append(occupancy_in(member.model, self._agent, self._episodes, self._rng).value)
            logger.append(logged.according_to(member))
        return _Verdicts(np.array(policy), np.array(logger), logged.variance)


def _reward_variance(wfa: StochasticWFA, seen: Split, visits: NDArray) -> NDArray:
    """[k, actions]: that between the levels, and what the offsets leave of that within them."""
    alphabet, train, _ = seen
    chances, levels = wfa.level_probabilities().double(), alphabet.reward_levels[:, None]
    means = (chances * levels).sum(dim=2, keepdim=True) / chances.sum(dim=2, keepdim=True)
    between = (chances * (levels - means) ** 2).sum(dim=2).T.numpy()
    taken, residuals = alphabet.events.action[train.symbols[train.mask()]], train.residuals[train.mask()]
    squares = np.bincount(taken, residuals.double() ** 2, alphabet.num_actions)
    within = squares / np.bincount(taken, minlength=alphabet.num_actions).clip(min=1)
    explained = np.average(wfa.reward_offsets.double().numpy() ** 2, axis=0, weights=visits + 1e-9)
    return np.asarray(between + (within - explained).clip(min=0))


def _stand_in(split: Split, settings: Settings) -> StochasticWFA:
    """Signed weights cannot be simulated, so stochastic ones are fitted to take their place."""
    settings = dataclasses.replace(settings, model="stochastic", num_states=None, search=True)
    split = split._replace(train=split.train.head(_STAND_IN_STEPS))
    wfa = searched_wfa(initial_wfa(split, settings), split, settings)
    assert isinstance(wfa, StochasticWFA)
    return wfa


def _interval(members: NDArray, own: float, bias: float, shared_variance: float) -> Interval:
    """It reaches past both the agent's own model and the mean of the members, as either may be right."""
    mean, corrected = members.mean(), own - bias
    margin = stdtrit(len(members) - 1, _QUANTILE) * math.sqrt(members.var(ddof=1) + shared_variance)
    value = (min(corrected, mean + margin) + min(corrected, mean)) / 2
    return Interval(value, min(corrected, mean) - margin, max(own, mean) + margin)


def _bounded(interval: Interval, least: float, most: float, slack: float) -> Interval:
    value, low, high = np.clip(interval, least, most)
    return Interval(float(value), float(low - slack), float(high + slack))
