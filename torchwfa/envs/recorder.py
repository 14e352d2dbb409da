"""Run a policy for an exact number of steps, and keep what happened."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from torchwfa.bars import advance
from torchwfa.checks import MAX_STEPS, check_cells, check_count
from torchwfa.data.gauges import RangeWarning
from torchwfa.data.names import Names
from torchwfa.data.readings import by_number
from torchwfa.data.trajectories import Trajectories
from torchwfa.deadline import seconds_left
from torchwfa.envs.environment import Environment
from torchwfa.envs.gym_import import Source, opened
from torchwfa.envs.rollout import Moment, discounted_returns, rollout
from torchwfa.policies.exploration import Uniform
from torchwfa.policies.policy import Policy

_STEPS_AT_ONCE, _FEWEST_STEPS = 1_000_000, 200
_LONGEST_WHOLE = 2000


class _Wave(NamedTuple):
    """Episodes that ran side by side, end to end."""

    action: NDArray
    probability: NDArray
    observation: NDArray
    reward: NDArray
    lengths: NDArray
    first: NDArray
    terminated: NDArray
    allowed: NDArray = np.empty((0, 0), dtype=bool)
    """[steps, actions]; or empty, if all always were."""

    @classmethod
    def of(cls, moments: Sequence[Moment], probability: NDArray) -> "_Wave":
        """probability: [episodes, time]."""

        def stacked(field: str, dtype: type) -> NDArray:
            return np.stack([getattr(moment, field) for moment in moments], axis=1).astype(dtype, copy=False)

        taken = stacked("weight", bool)
        kind = float if moments[0].observation.dtype.kind == "f" else np.int32
        action, observation = stacked("action", np.int32)[taken], stacked("observation", kind)[taken]
        reward = stacked("reward", float)[taken]
        terminated = np.asarray(stacked("terminated", bool).any(axis=1))
        wave = cls(
            action, probability[taken], observation, reward, taken.sum(axis=1), moments[0].seen, terminated
        )
        masks = np.broadcast_arrays(*(True if own.allowed is None else own.allowed for own in moments))
        return wave._replace(allowed=np.stack(masks, axis=1)[taken]) if masks[0].ndim else wave


class Earnings(NamedTuple):
    returns: NDArray
    """The discounted return of each episode that had its full time, up to the recorder's cut."""
    totals: NDArray
    """The summed rewards of each episode that the environment ended, if those are a fair sample."""


class Recorder:
    """Every step taken in one environment, even those of a run that an error cut short."""

    def __init__(self, env: Environment, episode_length: int, rng: np.random.Generator) -> None:
        self._env, self._rng, self._length = env, rng, check_count("episode_length", episode_length)
        self._waves: list[_Wave] = []
        self._stored = 0

    @property
    def num_steps(self) -> int:
        return sum(len(wave.action) for wave in self._waves)

    def run(self, policy: Policy, steps: int, gamma: float = 1.0) -> NDArray:
        """Take this many steps, if time allows. Gives the return of each episode that had its full time."""
        return self._run_with_cuts(policy, steps, gamma).returns

    def measure(self, policy: Policy, steps: int, gamma: float, *, uncut: bool = True) -> Earnings:
        """As `run`. Where the cut may hide how episodes end, up to half go to `uncut` episodes."""
        stop = self.num_steps + steps
        whole = self._run_uncut(
            policy, steps // 2 * (uncut and self._env._may_end_after(self._length)), gamma
        )
        parts = self._run_with_cuts(policy, stop - self.num_steps, gamma), whole
        return Earnings(*map(np.concatenate, zip(*parts, strict=True)))

    def _run_with_cuts(self, policy: Policy, steps: int, gamma: float) -> Earnings:
        returns, totals, longest, cut = [np.empty(0)], [np.empty(0)], 0, False
        while steps and (seconds_left() or self.num_steps < _FEWEST_STEPS):
            # So few side by side that the steps should not run out before they end.
            expected = min(self._length, 2 * longest or self._length)
            count = max(1, min(self._env._most_at_once, min(steps, _STEPS_AT_ONCE) // expected))
            moments = self._run_wave(policy, count, steps, self._length)
            if (ended := not moments[-1].next_weight.any()) or len(moments) == self._length:
                returns.append(discounted_returns(moments, gamma))
                totals.append(discounted_returns(moments, 1.0))
                cut |= not ended
            longest = max(longest, len(moments))
            steps -= len(self._waves[-1].action)
        # Those that end before a cut are only the short ones.
        return Earnings(np.concatenate(returns), np.empty(0) if cut else np.concatenate(totals))

    def _run_uncut(self, policy: Policy, steps: int, gamma: float) -> Earnings:
        returns, totals, longest, done = [np.empty(0)], [np.empty(0)], 1, 0
        # An environment that has once gone on for so long is taken to have no end.
        while steps and seconds_left() and all(wave.lengths.max() < _LONGEST_WHOLE for wave in self._waves):
            # Their lengths are unknown at first, so no more run side by side than have already ended.
            count = max(1, min(self._env._most_at_once, done, min(steps, _STEPS_AT_ONCE) // (2 * longest)))
            moments = self._run_wave(policy, count, steps, min(steps, _LONGEST_WHOLE))
            if (ended := not moments[-1].next_weight.any()) or len(moments) >= self._length:
                returns.append(discounted_returns(moments[: self._length], gamma))
            if ended:
                totals.append(discounted_returns(moments, 1.0))
            longest, done = max(longest, len(moments)), done + count
            steps -= len(self._waves[-1].action)
        return Earnings(np.concatenate(returns), np.concatenate(totals))

    def trajectories(self) -> Trajectories:
        whole, env = _joined(self._waves), self._env
        after, first = (_as_logged(env._names, readings) for readings in (whole.observation, whole.first))
        return Trajectories(
            whole.action, after, whole.reward, lengths=whole.lengths, first_observations=first,
            terminated=whole.terminated, probabilities=whole.probability, action_names=env.actions,
            observation_names=env.observations, sensor_names=env.sensors or None, bins=list(env.bins) or None,
            allowed=whole.allowed if whole.allowed.size else None,
        )  # fmt: skip

    def to_stored(self) -> dict[str, Any]:
        """The steps since the last call, and where the random numbers now stand."""
        waves, self._stored = self._waves[self._stored :], len(self._waves)
        steps = list(map(torch.from_numpy, _joined(waves))) if waves else None
        return {"steps": steps, "rng": self._rng.bit_generator.state, "env": self._env._to_stored()}

    def restore(self, stored: Sequence[dict[str, Any]]) -> None:
        """From what each call of `to_stored` gave."""
        self._waves = [_Wave(*(field.numpy() for field in own["steps"])) for own in stored if own["steps"]]
        self._stored, self._rng.bit_generator.state = len(self._waves), stored[-1]["rng"]
        self._env._restore(stored[-1]["env"])

    def _run_wave(self, policy: Policy, count: int, left: int, horizon: int) -> list[Moment]:
        """Until every episode has ended or reached the horizon, or too few steps are left."""
        moments, probabilities = list[Moment](), []
        probability_of = getattr(policy, "probability", lambda action: np.ones(count))
        try:
            # To go where no earlier step went is the point of exploring.
            with warnings.catch_warnings(action="ignore", category=RangeWarning):
                for moment in rollout(self._env, policy, episodes=count, horizon=horizon, rng=self._rng):
                    probabilities.append(probability_of(moment.action))
                    moments.append(moment._replace(state=None))
                    left -= (taken := int(moment.weight.sum()))
                    advance(taken, "steps")
                    late = not seconds_left() and len(moments) * count >= _FEWEST_STEPS
                    if np.count_nonzero(moment.next_weight) > left or late:
                        break
        finally:
            if moments:
                self._waves.append(_Wave.of(moments, np.stack(probabilities, axis=1)))
        return moments


def _as_logged(names: Names, readings: NDArray) -> NDArray:
    """[n, sensors], as `Trajectories` takes them: a category beside a gauge is still an index."""
    if names.gauges:
        indices, numbers = by_number(names, readings)
        readings = np.where(np.isin(np.arange(len(names.sizes)), names.gauges), numbers, indices)
    return readings.reshape(-1, *names.observation_shape)


def _joined(waves: Sequence[_Wave]) -> _Wave:
    width = max(wave.allowed.shape[1] for wave in waves)
    alike = (
        own if own.allowed.size else own._replace(allowed=np.ones((len(own.action), width), bool))
        for own in waves
    )
    return _Wave(*map(np.concatenate, zip(*alike, strict=True)))


def sample(env: Source, steps: int, *, episode_length: int = 100, seed: int = 0) -> Trajectories:
    """A log of exactly `steps` steps of the uniform policy, in episodes cut short at `episode_length`.

    env is anything that `learn` takes.
    """
    steps, seed = check_count("steps", steps, most=MAX_STEPS), check_count("seed", seed, least=0)
    with opened(env) as environment:
        check_cells("the log's readings", steps, len(environment._names.sizes))
        recorder = Recorder(environment, episode_length, np.random.default_rng(seed))
        recorder.run(Uniform(len(environment.actions), np.random.default_rng([seed, 1])), steps)
    return recorder.trajectories()
