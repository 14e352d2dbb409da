"""A model's value, corrected by its Bellman residuals on the log (Kallus and Uehara, 2020).

    value = the model's + Σ_t w_t δ_t

δ is what a logged step led to, less what the model expected. w carries the log's occupancy to the policy's.
If either the model or the weights are right, so is the value.
"""

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import diags_array

from torchwfa.evaluation.off_policy.linearised import UNSEEN_OUTCOMES, Linearised
from torchwfa.evaluation.off_policy.logged import Logged
from torchwfa.evaluation.off_policy.occupancy import Occupancy
from torchwfa.evaluation.off_policy.steps import Steps, by_factor, filtered
from torchwfa.evaluation.off_policy.weights import Balancing, one_hot
from torchwfa.evaluation.off_policy.within_bins import explained_within_bins
from torchwfa.kernels.beliefs import CENTRES, nearest
from torchwfa.kernels.clusters import k_means
from torchwfa.kernels.lottery import Lottery
from torchwfa.threads import lazy

_FEWEST_CELLS, _CLUSTERED, _AT_ONCE = 8, 2000, 2**12
_DRAWS, _RIDGE, _LEAST_VARIANCE = 4, 1.0, 0.05


class Cells:
    """Clusters of the beliefs that the log and a policy meet."""

    def __init__(self, logged: Steps, occupancy: Occupancy, rng: np.random.Generator) -> None:
        self.count = int(np.clip(np.sqrt(len(logged.action)) / 4, _FEWEST_CELLS, CENTRES))
        met = rng.choice(occupancy.steps.belief, _CLUSTERED, p=occupancy.mass / occupancy.mass.sum())
        centres = k_means(_roots(np.vstack([rng.choice(logged.belief, _CLUSTERED), met])), self.count, rng)
        self._centres = np.pad(centres.T.copy(), ((0, 0), (0, CENTRES - self.count)))

    def of(self, beliefs: NDArray) -> NDArray:
        """[n, 2, k] → [n]"""
        cells = np.empty(len(beliefs), int)
        for part in (slice(first, first + _AT_ONCE) for first in range(0, len(cells), _AT_ONCE)):
            nearest(_roots(beliefs[part]), self._centres, cells[part])
        return cells


def _roots(beliefs: NDArray) -> NDArray:
    """Unit vectors, between which the distance is Hellinger's."""
    return np.sqrt(beliefs.reshape(len(beliefs), -1) / 2)


class DoublyRobust:
    """For one policy, and others that are much like it.

    Attributes:
        cell: [steps], that of the belief before each logged action.
        residuals: δ [steps]. They have mean 0 if the model is right, however rough the values are.
        within_bins: [steps], what was taken from them because the raw readings explain it.
    """

    def __init__(self, log: Logged, steps: Steps, occupancy: Occupancy, rng: np.random.Generator) -> None:
        self.log, self.steps, self._rng, self.occupancy = log, steps, rng, occupancy
        self.cells = Cells(steps, occupancy, rng)
        self.cell, self.next_cell = self.cells.of(steps.belief), self.cells.of(steps.next_belief)
        self.state_values, self._cell_values = self._values()
        residuals = self._bellman_residuals()
        self.within_bins = explained_within_bins(log.data, steps, self.cell, residuals)
        self.residuals = residuals - self.within_bins

    def estimate(self) -> Linearised:
        weights, doubt = self.own_weights
        returns, influence = self.occupancy.returns, self.log.by_unit(weights * self.residuals)
        variance = doubt + self.occupancy.variance + self._start_variance()
        # A counter's residuals cancel within an episode, which shows a poor model and not a sure value.
        variance += max(0, ((weights * self.residuals) ** 2).sum() - influence @ influence)
        typical_weight = weights @ weights / (np.abs(weights).sum() + 1e-300)
        unseen = UNSEEN_OUTCOMES * typical_weight * np.abs(np.quantile(self.residuals, [0, 1]))
        return Linearised(returns.mean() + influence.sum(), influence, variance, unseen, np.zeros(2))

    def value(self, occupancy: Occupancy) -> float:
        return float(occupancy.returns.mean() + self.weights(occupancy)[0] @ self.residuals)

    def weights(self, occupancy: Occupancy) -> tuple[NDArray, float]:
        """[steps]; and the variance that comes of what they leave unbalanced."""
        return self._balancing.weights(occupancy.steps, self.cells.of(occupancy.steps.belief), occupancy.mass)

    @lazy
    def own_weights(self) -> tuple[NDArray, float]:
        """Those of the policy that it was made for."""
        return self.weights(self.occupancy)

    def _bellman_residuals(self) -> NDArray:
        log, steps, model = self.log, self.steps, self.steps.model
        following = steps.next_belief[:, 1] @ self.state_values + self._cell_values[self.next_cell]
        worth = model.rewards.T + log.gamma * model.transitions @ self.state_values
        expected = self._expected(worth) + log.gamma * self._expected_cell_value()
        return np.asarray(log.data.reward + log.gamma * following * ~log.ends - expected)

    def _values(self) -> tuple[NDArray, NDArray]:
        """By LSTD on the policy's episodes: values [k] for the informed belief, and [cells] to add."""
        steps, mass, survival = self.occupancy.steps, self.occupancy.mass, self.occupancy.survival
        k, cell = steps.model.num_states, self.cells.of(steps.belief)
        beliefs, cells = np.ones((len(mass), k + 1)), one_hot(cell[:, None], [self.cells.count])
        beliefs[:, :k] = steps.informed
        # The root keeps late steps in the fit, which see states that the log holds too.
        weight = np.sqrt(mass / mass.max())
        weight[steps.lengths.cumsum() - 1] = 0
        onward = -self.log.patience * survival * weight
        change = diags_array([weight, onward[:-1]], offsets=[0, 1], format="csr")
        dense, flags, rewards = change @ beliefs, change @ cells, weight * self.occupancy.rewards
        system = np.block(
            [[beliefs.T @ dense, (flags.T @ beliefs).T], [cells.T @ dense, (cells.T @ flags).toarray()]]
        )
        ridge = np.diag([*[_RIDGE * (1 - self.log.patience)] * k, 1e-9, *[_RIDGE] * self.cells.count])
        values = np.linalg.solve(system + ridge, np.append(rewards @ beliefs, cells.T @ rewards))
        return values[:k] + values[k], values[k + 1 :]

    def _expected(self, table: NDArray) -> NDArray:
        """[actions, k] → [steps], by the informed belief."""
        return self.steps.expected(table, informed=True)

    def _expected_cell_value(self) -> NDArray:
        """[steps], from a few other steps that the model draws in each one's place."""
        steps, model, rng = self.steps, self.steps.model, self._rng
        goes_on = model.by_level() * model.termination[model.context[:-1], None, None, :, 0]
        outcomes, survival = Lottery(goes_on.flatten(2).numpy()), model.transitions.sum(axis=2)
        states, ones = Lottery(steps.informed * survival[steps.action]), np.ones(len(steps.action), dtype=int)
        missing, total = (by_factor(model, steps.after) < 0) & ~self.log.ends[:, None], np.zeros(len(ones))
        for _ in range(_DRAWS):
            drawn = outcomes.draw(rng, steps.action, states.draw(rng, np.arange(len(ones))))
            level, state = np.divmod(drawn, model.num_states)
            readings = np.where(missing, -1, model.sample_readings(steps.action, state, rng, whole=True))
            total += self._cell_values[
                self.cells.of(filtered(model, steps.belief, ones, steps.action, level, readings))
            ]
        return self._expected(survival) * total / _DRAWS

    @lazy
    def _balancing(self) -> Balancing:
        """A residual's variance is the model's for the reward's level, plus a constant for each action."""
        action, levels = self.steps.action, self.log.encoding.levels.means[:, None]
        chances = self.steps.model.by_level().sum(dim=3).numpy()
        levels = levels - levels.mean(axis=2, keepdims=True)
        mean, square = (self._expected((chances * levels**power).sum(axis=2)) for power in (1, 2))
        between, uses = (square - mean**2).clip(min=0), np.bincount(action).clip(min=1)
        whole, explained = (np.bincount(action, values) / uses for values in (self.residuals**2, between))
        variance = between + np.maximum(whole - explained, _LEAST_VARIANCE * whole)[action]
        return Balancing(self.steps, self.cell, self.cells.count, self.residuals, variance)

    def _start_variance(self) -> float:
        """As if each episode's first state had been seen; with one more, of a typical moment."""
        model, episodes = self.steps.model, np.count_nonzero(~self.steps.midway)
        start = (episodes * model.beta + model.typical) / (episodes + 1)
        return float(np.cov(self.state_values, aweights=start, ddof=0) / max(1, episodes))
