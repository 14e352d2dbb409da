"""One policy on one log: its return, and how far the log supports that."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from statistics import fmean
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from torchwfa.bars import advance
from torchwfa.evaluation.off_policy import advice
from torchwfa.evaluation.off_policy.behaviour import behaviour_of
from torchwfa.evaluation.off_policy.checks import Failure, too_coarse
from torchwfa.evaluation.off_policy.cross_fitting import Fold, cross_fitted, values_on
from torchwfa.evaluation.off_policy.doubly_robust import DoublyRobust
from torchwfa.evaluation.off_policy.linearised import Linearised
from torchwfa.evaluation.off_policy.logged import Logged
from torchwfa.evaluation.off_policy.occupancy import Occupancy, occupancies_in
from torchwfa.evaluation.off_policy.steps import Steps
from torchwfa.evaluation.off_policy.support import Support
from torchwfa.models.model import Model
from torchwfa.policies.estimate import Coverage, Rates
from torchwfa.policies.policy import Policy
from torchwfa.threads import all_of

FEWEST_VISITS = 30
# Past this share of steps unlike any logged, an estimate would rest on the model alone.
_MOST_UNSUPPORTED = 0.1
_FEWEST_EPISODES, _MOST_EPISODES, _SIMULATED_STEPS = 32, 1000, 10_000


class Ensemble(NamedTuple):
    """Models of random halves of the log."""

    alike: Sequence[Model]
    """With the states of the whole's. Their spread is its error."""
    larger: Sequence[Model]
    """With spare states. A policy that lives off two situations taken for one state fails in them."""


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
        ensemble: Ensemble,
        folds: Sequence[Fold],
        seed: int,
    ) -> None:
        """The policies have the model's indices. folds: none, if the policy has not seen this log."""
        self._log, self._steps, self._seed = log, steps, seed
        models = steps.model, *(fold.model for fold in folds)
        occupancies, *by_policy = all_of(
            partial(self._occupancies, policy, steps.model, *ensemble.alike, *ensemble.larger),
            *(partial(self._occupancies, fold.policy, *models) for fold in folds),
        )
        occupancy, (on_all, *by_fold) = next(occupancies), list(zip(*by_policy, strict=True)) or [()]
        rngs = np.random.default_rng([seed, 5]).spawn(1 + len(folds))

        def own() -> Linearised:
            self.method = DoublyRobust(log, steps, occupancy, rngs[0])
            self.support, self.behaviour = Support(log, steps, self.method), behaviour_of(self.method)
            return self.method.estimate()

        estimate, others, *crossed = all_of(
            own,
            lambda: [(other.returns.mean(), other.variance) for other in occupancies],
            *(partial(values_on, log, *task) for task in zip(folds, by_fold, rngs[1:], strict=True)),
        )
        # One step's residual cannot show an error in what is hidden, such as where an action leads.
        value, alike = occupancy.returns.mean(), len(ensemble.alike)
        spread = fmean([(mean - value) ** 2 - variance for mean, variance in others[:alike]] or [0])
        hidden = spread - estimate.influence @ estimate.influence
        estimate = estimate._replace(variance=max(estimate.variance, hidden))
        fall = max((value - mean for mean, _ in others[alike:]), default=0)
        aliasing = np.array([max(0, fall - estimate.margins[0]), 0])
        if folds:
            estimate = cross_fitted(
                estimate, self.method, on_all, np.array(crossed), self.behaviour.estimate.value
            )
        self.estimate = estimate._replace(bias=estimate.bias + aliasing + self._unknown())

    @property
    def length(self) -> float:
        return float(self.method.occupancy.mass.sum())

    def rates(self, value: float) -> Rates:
        """value: its return."""
        return Rates(value / self.length, self.method.occupancy.share(1 - self.method.occupancy.survival))

    def failures(self, who: str) -> list[Failure]:
        stay, texts = self.support.longest_stay(), []
        if self.support.blind_share > _MOST_UNSUPPORTED:
            texts.append(advice.unlogged(who, self.support))
        if stay.share > _MOST_UNSUPPORTED:
            texts.append(advice.outstayed(who, stay))
        return [*(Failure(math.inf, text) for text in texts), *too_coarse(who, self.method)]

    def coverage(self, logged_steps: int) -> Coverage:
        """logged_steps: those of the whole log, of which this may be a sample."""
        visits, use = self._steps.visits * logged_steps / len(self._log.age), self.method.occupancy.use
        return Coverage(visits.tolist(), use.tolist(), (visits >= FEWEST_VISITS).tolist())

    def _occupancies(self, policy: Policy, *models: Model) -> Iterator[Occupancy]:
        """Enough episodes that chance adds little to the log's own error."""
        log, rng = self._log, np.random.default_rng([self._seed, 2])
        # A return spans about 1 / rate steps, so the log is worth that many times fewer episodes.
        rate = 1 - min(log.gamma, 1 - 1 / (log.horizon or math.inf)) * (1 - log.ends.mean())
        steps = len(log.age)
        wanted = min(
            max(1.5 * math.sqrt(steps), log.data.num_episodes, rate * steps), rate * _SIMULATED_STEPS
        )
        episodes = int(np.clip(wanted, _FEWEST_EPISODES, _MOST_EPISODES))
        occupancies = occupancies_in(models, policy, log.gamma, log.horizon, episodes, rng)
        advance(len(models), "models")
        return occupancies

    def _unknown(self) -> NDArray:
        """[2]: Manski's bounds. A step that was never logged may be as bad as any that was, or as good."""
        log, values = self._log, self.method.state_values
        typical = self.method.occupancy.use.sum(axis=1) @ values
        outcomes = log.data.reward + log.gamma * (self._steps.next_belief[:, 1] @ values) * ~log.ends
        return self.support.blind_share * self.length * np.abs(np.quantile(outcomes - typical, [0, 1]))
