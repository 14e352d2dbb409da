"""Many episodes of a known model at once."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from torchwfa.checks import MAX_STEPS, check_count
from torchwfa.data.trajectories import Trajectories
from torchwfa.envs.pomdp import POMDP


class Simulator:
    """Steps a batch of episodes. It shows observations and rewards, and keeps the state to itself."""

    def __init__(self, pomdp: POMDP, *, seed: int = 0) -> None:
        self._pomdp = pomdp
        self._rng = np.random.default_rng(check_count("seed", seed, least=0))
        outcomes = pomdp._outcomes
        # The outcomes of one (state, action) are neighbours, so one search of a running sum draws them all.
        self._cumulative = outcomes.probability.cumsum()
        pairs = outcomes.state * len(pomdp.actions) + outcomes.action
        self._bounds = np.searchsorted(pairs, np.arange(pomdp.R.size + 1))
        self.reset(1)

    def reset(self, batch_size: int) -> None:
        size = check_count("batch_size", batch_size, most=MAX_STEPS)
        self._state = self._rng.choice(len(self._pomdp.start), size, p=self._pomdp.start)

    def step(self, action: ArrayLike) -> tuple[NDArray, NDArray]:
        """action [batch] → the observations [batch] that follow, and the rewards [batch]."""
        action, num_actions = np.asarray(action), len(self._pomdp.actions)
        if action.shape != self._state.shape or action.dtype.kind not in "iu":
            raise ValueError(f"action must be {len(self._state)} integers, one for each episode")
        if action.min() < 0 or action.max() >= num_actions:
            raise ValueError(f"an action is out of range: they run from 0 to {num_actions - 1}")
        pair = self._state * num_actions + action.astype(np.int64)
        drawn = np.searchsorted(self._cumulative, pair + self._rng.random(len(pair)))
        drawn = drawn.clip(self._bounds[pair], self._bounds[pair + 1] - 1)
        self._state = self._pomdp._outcomes.next_state[drawn]
        return self._pomdp._outcomes.observation[drawn], self._pomdp._outcome_rewards[drawn]


def sample(pomdp: POMDP, steps: int, *, episode_length: int = 100, seed: int = 0) -> Trajectories:
    """A log of exactly `steps` steps of the uniform policy, in episodes cut short at `episode_length`."""
    steps = check_count("steps", steps, most=MAX_STEPS)
    length = min(check_count("episode_length", episode_length), steps)
    episodes = -(-steps // length)
    simulator = Simulator(pomdp, seed=seed)
    simulator.reset(episodes)
    actions = np.random.default_rng([seed, 1]).integers(len(pomdp.actions), size=(episodes, length))
    observations, rewards = np.empty_like(actions), np.empty(actions.shape)
    for t in range(length):
        observations[:, t], rewards[:, t] = simulator.step(actions[:, t])
    return Trajectories(
        actions,
        observations,
        rewards,
        lengths=np.minimum(length, steps - length * np.arange(episodes)),
        probabilities=np.broadcast_to(1 / len(pomdp.actions), actions.shape),
        action_names=pomdp.actions,
        observation_names=pomdp.observations,
    )
