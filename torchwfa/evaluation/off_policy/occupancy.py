"""Where a policy goes in a learned model, and what it earns there."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from torchwfa.envs.learned import Learned
from torchwfa.envs.rollout import Moment, rollout
from torchwfa.evaluation.off_policy.steps import Steps
from torchwfa.kernels.lottery import Lottery
from torchwfa.models.model import Model
from torchwfa.planning.pessimism import behaviour_values
from torchwfa.policies.policy import Policy
from torchwfa.threads import lazy

# Episodes run until this share of the discounted weight is left. The rest is paid at the rate of late steps.
_TAIL, _MOST_TIME = 0.02, 1000


@dataclass(frozen=True, eq=False)
class Occupancy:
    steps: Steps
    """Episodes of one length. They do not end, but go on with less weight."""
    mass: NDArray
    """[steps]: each one's discounted part in one episode. Their sum is an episode's discounted length."""
    survival: NDArray
    """[steps]: the chance that each does not end its episode."""
    patience: float
    """A discount for rough values."""

    @lazy
    def rewards(self) -> NDArray:
        """[steps]: as expected from the readings, which is far less noisy than a draw."""
        return self._expected(self.steps.model.rewards.T)

    @lazy
    def use(self) -> NDArray:
        """[k, actions]: the share of the mass."""
        return np.asarray(self.steps.by_action(self.mass / self.mass.sum()) @ self.steps.belief[:, 0]).T

    @lazy
    def returns(self) -> NDArray:
        """[episodes], less their luck: a control variate, from how far each reading raised a rough value."""
        model, episodes = self.steps.model, len(self.steps.lengths)
        values = behaviour_values(model.transitions, model.rewards, self.use, self.patience)
        expected = self._expected(model.transitions @ values) / self._expected(model.transitions.sum(axis=2))
        surprises = (self.steps.next_belief[:, 0] @ values - expected).reshape(episodes, -1)
        mass = episodes * self.mass.reshape(episodes, -1)
        returns, luck = (
            (mass * self.rewards.reshape(mass.shape)).sum(axis=1),
            (mass[:, 1:] * surprises[:, :-1]).sum(axis=1),
        )
        covariance = np.cov(luck, returns)[0]
        return np.asarray(returns - np.clip(covariance[1] / (covariance[0] + 1e-300), 0, 2) * luck)

    @property
    def variance(self) -> float:
        """That of the mean of the returns."""
        return float(self.returns.var(ddof=1) / len(self.returns))

    def _expected(self, table: NDArray) -> NDArray:
        """[actions, k] → [steps]"""
        return self.steps.expected(table, informed=False)

    def share(self, of: NDArray) -> float:
        """The mean of values or flags [steps]."""
        return float(self.mass @ of / self.mass.sum())


def occupancies_in(
    models: Sequence[Model],
    policy: Policy,
    gamma: float,
    horizon: int | None,
    episodes: int,
    rng: np.random.Generator,
) -> Iterator[Occupancy]:
    """So many episodes in each model. The policy has their indices. horizon: a time limit, if any.

    They come one at a time, since each one's beliefs are large.
    """
    moments, most = [], min(_MOST_TIME, horizon or _MOST_TIME)
    for moment in rollout(Learned(*models), policy, episodes=len(models) * episodes, horizon=most, rng=rng):
        moments.append(moment._replace(state=None))
        if gamma ** len(moments) * moment.next_weight.mean() < _TAIL:
            break
    fields = (
        np.split(np.stack(field, axis=1), len(models)) for field in list(zip(*moments, strict=True))[1:-1]
    )
    records = (Moment(None, *parts) for parts in zip(*fields, strict=True))
    return (_occupancy(*pair, gamma, horizon, rng) for pair in zip(models, records, strict=True))


def _occupancy(
    model: Model, record: Moment, gamma: float, horizon: int | None, rng: np.random.Generator
) -> Occupancy:
    """record: with a second axis, of time."""
    (episodes, time), action, hidden = record.action.shape, record.action.ravel(), np.ravel(record.hidden)  # type: ignore[arg-type]
    # The level is drawn given the state that followed. That of an episode's last step is never used.
    level = Lottery(model.by_level().mT.numpy()).draw(rng, action, hidden, np.roll(hidden, -1))
    lengths, midway = np.full(episodes, time), np.zeros(episodes, dtype=bool)
    steps = Steps(
        model, lengths, record.seen[:, 0], midway, action, level, record.observation.reshape(len(action), -1)
    )
    mass, left = (
        record.weight * gamma ** np.arange(time) / episodes,
        gamma**time * record.next_weight[:, -1].mean(),
    )
    mass *= _with_tail(mass.sum(axis=0), left, gamma, (horizon or math.inf) - time)
    survival = (record.next_weight / record.weight.clip(min=1e-300)).ravel()
    return Occupancy(steps, mass.ravel(), survival, min(gamma, 1 - 1 / _MOST_TIME))


def _with_tail(alive: NDArray, left: float, gamma: float, steps_left: float) -> NDArray:
    """A factor [time] on the discounted weights alive [time], so that late steps stand for what is left."""
    if not steps_left:
        return np.ones(len(alive))
    late, half = slice(len(alive) // 2, None), len(alive) - len(alive) // 2
    decay = min((alive[late][1:].sum() + left) / (alive[late].sum() + 1e-300), gamma)
    # Rewards often come in cycles, whose phase a sharp edge would catch. So the rate takes over by degrees.
    window, factor = np.hanning(half + 2)[1:-1], np.linspace(4, 0, len(alive) + 1)[:-1].clip(max=1)
    rest = (1 - factor) @ alive + left * (1 - decay**steps_left) / (1 - decay)
    factor[late] += window * rest / (window @ alive[late] + 1e-300)
    return factor
