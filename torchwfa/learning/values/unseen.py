"""What episodes that no critic learned from say of each candidate."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from torchwfa.data.encoding import Encoding, distinct_rows
from torchwfa.data.features import Features, Moments
from torchwfa.data.series import ages, firsts
from torchwfa.data.trajectories import Trajectories
from torchwfa.evaluation.off_policy.advice import ASSUMPTIONS
from torchwfa.evaluation.off_policy.checks import too_small, unflagged_endings
from torchwfa.evaluation.off_policy.judgement import FEWEST_VISITS
from torchwfa.evaluation.off_policy.least_squares import Valued, lstd, whitened
from torchwfa.evaluation.off_policy.logged import Logged
from torchwfa.learning.values.automaton import SMALLEST, ValueAutomaton
from torchwfa.learning.values.screening import Replay, in_pieces, replayed
from torchwfa.policies.agent import Agent
from torchwfa.policies.choice import SHOWN
from torchwfa.policies.critics import AutomatonCritic, Critic, TableCritic
from torchwfa.policies.estimate import Coverage, Estimate, Interval, Rates
from torchwfa.policies.objective import Objective
from torchwfa.policies.value_agent import ValueAgent

_STEPS_FOR_A_FEATURE, _MOST_FEATURES, _FEWEST_EPISODES = 100, 96, 10
_MOST_UNSUPPORTED, _MOST_CELLS = 0.1, 16
_DECAYS = (0.5, 0.8, 0.95)  # so that an episode's first steps can differ
_NO_MODEL = (
    "The policy's worth at each moment can be told from what it remembers, also where it goes further than "
    "the logged episodes did."
)


class Unseen:
    """Some agents on one log. The critic gives features, and a clone of the behaviour policy.

    Attributes:
        valued: each agent.
        logger: the behaviour policy.
    """

    def __init__(
        self,
        data: Trajectories,
        agents: Sequence[Agent],
        critic: Critic,
        moments: Moments,
        objective: Objective | None = None,
    ) -> None:
        self._data, self._moments, self._objective = data, moments, objective or agents[0]._objective
        self._replays = [replayed(agent, data, moments) for agent in agents]
        self._gamma = min(self._objective.gamma, 1 - 1e-7)
        self._opens = firsts(data.lengths + 1)[~data._midway]
        if not len(self._opens):  # the log's one episode began elsewhere, so any moment stands for the start
            self._opens = np.flatnonzero(~moments.first)
        self._size = int(
            np.clip(len(moments.first) / len(data.actions) / _STEPS_FOR_A_FEATURE, 4, _MOST_FEATURES)
        )
        self._pooled = self._pooled_basis(self._size)
        if isinstance(critic, AutomatonCritic):
            reading = ValueAutomaton.of(critic).along(moments)
            self._second = self._learned_basis(reading.hidden.numpy())
            cloned = reading.habits.softmax(dim=1).numpy()
            weights = moments.weights(cloned[np.arange(len(cloned)), moments.action])
        else:
            value = self._replays[0].value
            self._second = whitened(
                np.column_stack([value / (value.std() or 1), self._pooled]), _MOST_FEATURES
            )
            assert isinstance(critic, TableCritic)
            weights = moments.weights(_shares(critic.rows(moments.indices), moments))
        self.valued = [
            self._valued(weights * (own.action == moments.action), own.value) for own in self._replays
        ]
        self.logger = self._valued(moments.action >= 0)

    def intervals(self) -> list[Interval]:
        """Each agent's."""
        least, most = self._possible(self._data)
        return [own.estimate.interval(least, most, 0.0) for own in self.valued]

    def _possible(self, data: Trajectories) -> tuple[float, float]:
        return Logged(data, Encoding.fit(data, [np.zeros(1)] * len(data.actions)), self._objective).possible

    def sound(self, valued: Valued) -> bool:
        if self._data.num_episodes < _FEWEST_EPISODES:
            return False
        longest = 1 / (1 - self._gamma)
        return (
            valued.unsupported <= _MOST_UNSUPPORTED
            and 1 - _MOST_UNSUPPORTED <= valued.length <= 1.001 * longest
        )

    def estimate(self, policy: Valued, logger: Valued, whole: Trajectories) -> Estimate:
        """whole: the log of which these episodes are part."""
        least, most = self._possible(whole)
        faults = [*filter(None, [too_small(self._data)]), *(each.text for each in unflagged_endings(whole))]
        if not self.sound(policy):
            faults.append(
                "Too few unseen episodes show what this policy does, so it cannot be judged. Log more."
            )
        own, logged = (each.estimate.interval(least, most, 0.0) for each in (policy, logger))
        gain = policy.estimate.less(logger.estimate).interval(least - most, most - least, 0.0)
        if faults:
            own, gain = Interval(logged.value, least, most), Interval(0.0, least - most, most - least)
        coverage = self._coverage(self._replays[0], whole.num_steps)
        estimate = Estimate(*own, logged, gain, coverage, (*ASSUMPTIONS, _NO_MODEL), tuple(faults))
        estimate.usable, estimate.logger_rates = not faults, self._rates(logged.value, logger)
        estimate.rates = None if faults else self._rates(own.value, policy)
        return estimate

    def _valued(self, ratio: NDArray, expected: NDArray | None = None) -> Valued:
        """Pooling is stable but blurs, and learned features are sharp but extrapolate. The bias spans both.

        expected: [moments], the policy's own values. It reaches towards them too, as far as it extrapolates.
        """
        pooled, second = (
            lstd(self._moments, basis, ratio, self._opens, self._gamma)
            for basis in (self._pooled, self._second)
        )
        value = pooled.estimate.value
        others = [value, second.estimate.value] if self.sound(second) else [value]
        if expected is not None:
            others.append(value + second.extrapolation * min(0, expected[self._opens].mean() - value))
        # With no true start, the first steps may earn anything.
        bias = (
            np.array([value - min(others), max(others) - value])
            + np.ptp(self._moments.reward) * self._data._midway.all()
        )
        return pooled._replace(estimate=pooled.estimate._replace(bias=bias))

    def _pooled_basis(self, most: int) -> NDArray:
        """[moments, cells]: flags for moments of like value to the first agent, and to any second."""
        values = [own.value for own in self._replays[:2]]
        n = min(_MOST_CELLS, round(most ** (1 / len(values))))
        ranks = [np.searchsorted(np.quantile(value, np.arange(1, n) / n), value) for value in values]
        cell = distinct_rows(ranks)[0]
        return np.eye(cell.max() + 1)[cell]

    def _learned_basis(self, hidden: NDArray) -> NDArray:
        """[moments, d], from a hidden layer [moments, n], the first agent's belief and every value."""
        lengths, age = self._data.lengths, ages(self._data.lengths + 1)
        known = [*(own.value for own in self._replays), *(decay**age for decay in _DECAYS)]
        if self._data.terminated[lengths == lengths.max()].all():  # a value may go by the time that is left
            known += [age, self._gamma ** (age.max() - age)]
        scaled = [(own - own.mean()) / (own.std() or 1) for own in known]
        parts = whitened(hidden, self._size), whitened(self._replays[0].belief, self._size // 2)
        return whitened(np.column_stack([*scaled, *parts]), 2 * _MOST_FEATURES)

    def _rates(self, value: float, valued: Valued) -> Rates:
        length = max(1.0, valued.length)
        return Rates(value / length, max(0.0, (1 / length - 1 + self._gamma) / (self._gamma or 1)))

    def _coverage(self, replay: Replay, logged_steps: int) -> Coverage:
        """Its use is of the actions that it would choose at the logged moments."""
        actions = np.arange(len(self._data.actions))
        visits, use = (
            replay.belief.T.astype(float) @ (own[:, None] == actions)
            for own in (self._moments.action, replay.action)
        )
        visits *= logged_steps / self._data.num_steps
        return Coverage(visits.tolist(), (use / use.sum()).tolist(), (visits >= FEWEST_VISITS).tolist())


def _shares(rows: NDArray, moments: Moments) -> NDArray:
    """[moments]: the logged action's share of the steps from its row."""
    pair = rows * (moments.allowed.shape[1] + 1) + moments.action + 1
    return np.asarray(np.bincount(pair)[pair] / np.bincount(rows)[rows])


def estimate_by_critic(agent: ValueAgent, data: Trajectories, objective: Objective) -> Estimate:
    """On a log that it has not seen."""
    critic, pieces = agent._critic, in_pieces(data)
    features = critic.features if isinstance(critic, AutomatonCritic) else Features.fit(data, agent._names)
    if not isinstance(critic, AutomatonCritic) and (agent.choice is None or agent.choice.reason != SHOWN):
        # The table's rows are not known to be states, so random features of the history stand in.
        critic = ValueAutomaton(features, SMALLEST).to_critic(0.0)
    judge = Unseen(pieces, [agent], critic, Moments.of(pieces, features, agent._names), objective)
    return judge.estimate(judge.valued[0], judge.logger, data)
