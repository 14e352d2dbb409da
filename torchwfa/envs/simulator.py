"""Many episodes of an environment at once."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from torchwfa.checks import MAX_STEPS, check_cells, check_count
from torchwfa.data.trajectories import MISSING, Trajectories
from torchwfa.envs.environment import Environment, Step, check_environment

_MAX_BATCH = 1_000_000
_STEPS_AT_ONCE = 1_000_000


class Simulator:
    """Steps a batch of episodes. It shows observations and rewards, and keeps the state to itself."""

    _averaged = False

    def __init__(self, env: Environment, *, seed: int = 0) -> None:
        check_environment(env)
        self._env, self._rng = env, np.random.default_rng(check_count("seed", seed, least=0))
        self.reset(1)

    def reset(self, batch_size: int) -> NDArray | None:
        """Begin new episodes. Returns what each shows before the first action, if anything."""
        self._ended = np.zeros(check_count("batch_size", batch_size, most=_MAX_BATCH), dtype=bool)
        self._episodes = self._env._begin(batch_size, self._rng, self._averaged)
        return self._episodes.first

    def step(self, action: ArrayLike) -> Step:
        """action [batch] → (observation, reward, terminated). An ended episode shows −1, and pays 0."""
        action, num_actions = np.asarray(action), len(self._env.actions)
        if action.shape != self._ended.shape or action.dtype.kind not in "iu":
            raise ValueError(f"action must be {len(self._ended)} integers, one for each episode")
        if action.min() < 0 or action.max() >= num_actions:
            raise ValueError(f"an action is out of range: they run from 0 to {num_actions - 1}")
        observation, reward, terminated = self._episodes.step(action.astype(np.int64))
        observation[self._ended], reward[self._ended] = MISSING, 0
        self._ended = self._ended | terminated
        return Step(observation, reward, self._ended.copy())


def sample(env: Environment, steps: int, *, episode_length: int = 100, seed: int = 0) -> Trajectories:
    """A log of exactly `steps` steps of the uniform policy, in episodes cut short at `episode_length`."""
    left = steps = check_count("steps", steps, most=MAX_STEPS)
    length = min(check_count("episode_length", episode_length), steps)
    simulator, rng, parts = Simulator(env, seed=seed), np.random.default_rng([seed, 1]), []
    check_cells("the log's readings", steps, len(env._names.sizes))
    while left:
        episodes = -(-min(left, _STEPS_AT_ONCE) // length)
        first = simulator.reset(episodes)
        action = rng.integers(len(env.actions), size=(episodes, length))
        observation, reward, ended = (
            np.stack(x, axis=1) for x in zip(*map(simulator.step, action.T), strict=True)
        )
        whole = np.minimum(1 + (~ended).sum(axis=1), length)
        lengths = np.clip(left - (whole.cumsum() - whole), 0, whole)
        taken, begun = np.arange(length) < lengths[:, None], lengths > 0
        first = np.full_like(observation[:, 0], MISSING) if first is None else first
        terminated = (ended & taken).any(axis=1)
        parts.append(
            (
                action[taken],
                observation[taken],
                reward[taken],
                lengths[begun],
                first[begun],
                terminated[begun],
            )
        )
        left -= int(lengths.sum())
    action, observation, reward, lengths, first, terminated = map(np.concatenate, zip(*parts, strict=True))
    return Trajectories(
        action,
        observation,
        reward,
        lengths=lengths,
        first_observations=first,
        terminated=terminated,
        probabilities=np.broadcast_to(1 / len(env.actions), steps),
        action_names=env.actions,
        observation_names=env.observations,
        sensor_names=env.sensors or None,
    )
