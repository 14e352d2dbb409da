"""How far a model overrates the policy that was planned on it."""

import math

import numpy as np
from numpy.typing import NDArray

from torchwfa.automata.value import discounted_value
from torchwfa.models.model import Model

_MOST_DRAWS, _FEWEST_DRAWS, _WORK, _MOST_IMPROVEMENTS = 64, 4, 1e8, 10


def maximisation_bias(
    model: Model, visits: NDArray, reward_variance: NDArray, gamma: float, rng: np.random.Generator
) -> float:
    """A parametric bootstrap, planned as if the state were seen. visits, reward_variance: [k, actions].

    Each step's worth is given an error as large as its standard error. The bias is the sum of the errors
    that the best plan then collects.
    """
    transitions, k = model.transitions, model.num_states
    value, _ = _planned(transitions, model.rewards, gamma)
    next_variance = (transitions @ value**2 - (transitions @ value) ** 2).T.clip(min=0)
    error = np.sqrt((reward_variance + gamma**2 * next_variance) / (visits + 1))
    collected = []
    for _ in range(int(np.clip(_WORK / k**3, _FEWEST_DRAWS, _MOST_DRAWS)) // 2):
        noise = error * rng.standard_normal(error.shape)
        for own in (noise, -noise):  # a plan that ignores them collects exactly nothing from the pair
            _, policy = _planned(transitions, model.rewards + own, gamma)
            collected.append(model.beta @ _worth(transitions, own, policy, gamma))
    # Actions that tie in truth are already an error apart in the model, which hides this share of the luck.
    return max(0.0, math.sqrt(2) * float(np.mean(collected)))


def worst_return(model: Model, gamma: float) -> float:
    """What a policy could earn that saw the state, and did as badly as it could."""
    return -float(model.beta @ _planned(model.transitions, -model.rewards, gamma)[0])


def _planned(transitions: NDArray, rewards: NDArray, gamma: float) -> tuple[NDArray, NDArray]:
    """Policy iteration → the values [k] and actions [k]."""
    policy = rewards.argmax(axis=1)
    for _ in range(_MOST_IMPROVEMENTS):
        value = _worth(transitions, rewards, policy, gamma)
        before, policy = policy, (rewards + gamma * (transitions @ value).T).argmax(axis=1)
        if (before == policy).all():
            break
    return value, policy


def _worth(transitions: NDArray, rewards: NDArray, policy: NDArray, gamma: float) -> NDArray:
    states = np.arange(len(policy))
    return discounted_value(transitions[policy, states], rewards[states, policy], gamma)
