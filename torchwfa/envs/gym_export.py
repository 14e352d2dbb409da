"""Our environments, for any library that speaks Gymnasium."""

import warnings
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

import torchwfa
from torchwfa.envs.environment import Environment, Episodes, check_environment


class GymnasiumEnv(gymnasium.Env):
    """One episode at a time of a POMDP or a built-in environment. Nothing here truncates an episode.

    Actions and observations are indices. Gymnasium's `reset` must show something, so where the process
    shows nothing before the first action, each sensor has one more reading, the last, which means that.
    Real-valued sensors give a Box.
    """

    def __init__(self, env: Environment) -> None:
        check_environment(env)
        self._env, sizes = env, np.array(env._names.sizes)
        self._nothing = sizes if env.sensors else sizes[0]
        self._episode: Episodes | None = None
        sizes = sizes + (env._begin(1, np.random.default_rng(0), False).first is None)
        self.observation_space = spaces.MultiDiscrete(sizes) if env.sensors else spaces.Discrete(sizes[0])
        if env._names.gauges:
            self.observation_space = spaces.Box(-np.inf, np.inf, env._names.observation_shape, np.float64)
        self.action_space = spaces.Discrete(len(env.actions))
        self._num_actions, self._sensors, self._gauges = len(env.actions), env.sensors, env._names.gauges

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self._episode = self._env._begin(1, self.np_random, False)
        return self._shown(self._nothing if self._episode.first is None else self._episode.first[0]), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        if self._episode is None:
            raise gymnasium.error.ResetNeeded("call reset() before step()")
        plain = isinstance(action, int | np.integer) and 0 <= action < self._num_actions  # ten times as quick
        if not (plain or self.action_space.contains(action)):
            raise ValueError(f"action {action!r} is not in {self.action_space}")
        observation, reward, terminated = self._episode.step_alone(int(action))
        return self._shown(observation), reward, terminated, False, {}

    def _shown(self, readings: Any) -> Any:
        if self._gauges:
            return readings
        return readings.astype(np.int64) if self._sensors else int(readings)


def make(source: str, render_mode: str | None = None, **options: Any) -> GymnasiumEnv:
    """The entry point of our registered ids. source: the public function that builds the environment."""
    if render_mode is not None:  # no refusal, since some libraries ask every environment for pictures
        warnings.warn(
            f"this environment draws nothing, so render_mode={render_mode!r} is ignored", stacklevel=3
        )
    return GymnasiumEnv(getattr(torchwfa, source)(**options))
