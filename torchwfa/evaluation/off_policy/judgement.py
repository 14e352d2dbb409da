"""From a log, a model of it and a policy, to an `Estimate`."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from torchwfa.evaluation.off_policy import advice
from torchwfa.evaluation.off_policy.behaviour import behaviour_of
from torchwfa.evaluation.off_policy.checks import (
    Failure,
    anchor,
    failed_checks,
    one_action,
    too_small,
    unflagged_endings,
)
from torchwfa.evaluation.off_policy.cross_fitting import Fold, cross_fitted
from torchwfa.evaluation.off_policy.doubly_robust import DoublyRobust
from torchwfa.evaluation.off_policy.linearised import Linearised
from torchwfa.evaluation.off_policy.logged import Logged
from torchwfa.evaluation.off_policy.occupancy import Occupancy, occupancies_in
from torchwfa.evaluation.off_policy.steps import Steps
from torchwfa.evaluation.off_policy.support import Support
from torchwfa.models.model import Model
from torchwfa.policies.estimate import Coverage, Estimate, Interval
from torchwfa.policies.policy import Policy

FEWEST_VISITS = 30
# Past this share of steps unlike any logged, an estimate would rest on the model alone.
_MOST_UNSUPPORTED = 0.1
_FEWEST_EPISODES, _MOST_EPISODES, _SIMULATED_CELLS = 32, 1000, 2**19
_ROUNDING = 1e-6


class Judged:
    """One policy on one log.

    Attributes:
        estimate: of its return, before the anchor and the checks.
    """

    def __init__(
        self,
        log: Logged,
        steps: Steps,
        policy: Policy,
        ensemble: Sequence[Model],
        folds: Sequence[Fold],
        seed: int,
    ) -> None:
        """The policies have the model's indices. folds: none, if the policy has not seen this log.

        ensemble: models of random halves of the log, which stray from the whole's as that does from the truth.
        """
        self._log, self._steps, self._seed = log, steps, seed
        occupancy, *elsewhere = self._occupancies(policy, steps.model, *ensemble)
        self.method = DoublyRobust(log, steps, occupancy, rng := np.random.default_rng([seed, 5]))
        self.support, self.estimate = Support(log, steps, self.method), self.method.estimate()
        # One step's residual cannot show an error in what is hidden, such as where an action leads.
        errors = [
            (other.returns.mean() - occupancy.returns.mean()) ** 2 - other.variance for other in elsewhere
        ]
        self.spread = sum(errors) / max(1, len(errors))
        self.estimate = self.estimate._replace(variance=max(self.estimate.variance, self.spread))
        self.behaviour = behaviour_of(log, self.method.cell, self.method.next_cell, self.method.cells.count)
        if folds:
            logged_return = self.behaviour.estimate.value
            self.estimate = cross_fitted(
                self.estimate, self.method, folds, self._occupancies, logged_return, rng
            )
        self.estimate = self.estimate._replace(bias=self.estimate.bias + self._unknown())

    @property
    def length(self) -> float:
        return float(self.method.occupancy.mass.sum())

    def failures(self, who: str) -> list[Failure]:
        stay, texts = self.support.longest_stay(), []
        if self.support.blind_share > _MOST_UNSUPPORTED:
            texts.append(advice.unlogged(who, self.support))
        if stay.share > _MOST_UNSUPPORTED:
            texts.append(advice.outstayed(who, stay))
        return [Failure(math.inf, text) for text in texts]

    def coverage(self, logged_steps: int) -> Coverage:
        """logged_steps: those of the whole log, of which this may be a sample."""
        use = self.method.occupancy.use
        visits = np.zeros(use.shape)
        np.add.at(visits.T, self._steps.action, self._steps.informed * (logged_steps / len(self._log.age)))
        return Coverage(visits.tolist(), use.tolist(), (visits >= FEWEST_VISITS).tolist())

    def _occupancies(self, policy: Policy, *models: Model) -> list[Occupancy]:
        """Enough episodes that chance adds little to the log's own error."""
        log, rng = self._log, np.random.default_rng([self._seed, 2])
        affordable = _SIMULATED_CELLS * (1 - log.gamma * (1 - log.ends.mean())) / models[0].num_states
        episodes = int(
            np.clip(min(1.5 * math.sqrt(len(log.age)), affordable), _FEWEST_EPISODES, _MOST_EPISODES)
        )
        return occupancies_in(models, policy, log.gamma, log.horizon, episodes, rng)

    def _unknown(self) -> NDArray:
        """[2]: Manski's bounds. A step that was never logged may be as bad as any that was, or as good."""
        return self.support.blind_share * self.length * np.abs(np.quantile(self._outcomes(), [0, 1]))

    def _outcomes(self) -> NDArray:
        """[steps]: what each logged step would add to the policy's return, in the place of a typical one."""
        log, values = self._log, self.method.state_values
        following = self._steps.next_belief[:, 1] @ values * ~log.ends
        return np.asarray(
            log.data.reward + log.gamma * following - self.method.occupancy.use.sum(axis=1) @ values
        )


def verdict(log: Logged, judged: Judged, baseline: Judged | None, logged_steps: int) -> Estimate:
    """The gain is over the baseline; or with none, over the behaviour policy."""
    method, behaviour, (least, most) = judged.method, judged.behaviour, log.possible
    compared = behaviour.estimate if baseline is None else baseline.estimate
    gain = judged.estimate.less(compared)

    failures = [Failure(math.inf, text) for text in (too_small(log.data), one_action(log.data)) if text]
    if not failures:
        failures = [
            *unflagged_endings(log.data),
            *failed_checks(log, method.residuals, behaviour, judged.length),
        ]
        failures += judged.failures("The policy") + (baseline.failures("The baseline") if baseline else [])
    rounding = _ROUNDING * judged.length * np.abs(log.data.reward).max()
    failures = sorted((failure for failure in failures if failure.size > rounding), reverse=True)
    doubt, shift = sum(failure.size for failure in failures if failure.size < math.inf), anchor(behaviour)

    def anchored(estimate: Linearised) -> Interval:
        bias = estimate.bias + max(doubt, abs(shift)) + rounding
        return estimate._replace(value=estimate.value + shift, bias=bias).interval(
            least - rounding, most + rounding
        )

    policy, logger, other = anchored(judged.estimate), anchored(behaviour.estimate), anchored(compared)
    gained = gain._replace(bias=gain.bias + doubt + rounding).interval(least - most, most - least)
    usable = not failures or failures[0].size < abs(gain.value) / 2
    if one_action(log.data) and not too_small(log.data):
        policy, other, gained = logger, logger, Interval(0.0, 0.0, 0.0)
    elif not usable:
        policy, gained = Interval(logger.value, least, most), Interval(0.0, least - most, most - least)
        logger = policy if too_small(log.data) else logger
        other = logger if baseline is None else policy
    warnings = [failure.text for failure in failures]
    warnings += advice.next_steps(log, judged.method, judged.support, gain if usable else None, gained)
    estimate = Estimate(
        *policy, logger, gained, judged.coverage(logged_steps), advice.ASSUMPTIONS, tuple(warnings)
    )
    estimate.usable, estimate.baseline = bool(usable), None if baseline is None else other
    return estimate
