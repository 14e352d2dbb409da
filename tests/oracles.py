"""Slow, plain definitions that share no code with the package, and small problems to try them on."""

import itertools

import numpy as np
import torch

from torchwfa import POMDP, Simulator, Trajectories

TIGER_OPTIMUM = 19.3714


def product(beta, B, tau, string):
    """βᵀB_x₁…B_xₙτ, without any scaling."""
    for symbol in string:
        beta = beta @ B[symbol]
    return beta @ tau


def strings(num_symbols, length):
    return list(itertools.product(range(num_symbols), repeat=length))


def as_batch(same_length):
    return torch.tensor(same_length, dtype=torch.int64).reshape(len(same_length), len(same_length[0]))


def random_weights(symbols, k, outputs=(), dtype=torch.float64):
    return [torch.randn(shape, dtype=dtype) for shape in ((k,), (symbols, k, k), (k, *outputs))]


def random_pomdp(seed, states=3, actions=2, observations=2, discount=0.9, sharpness=1.0):
    rng = np.random.default_rng(seed)
    return POMDP(
        rng.dirichlet(np.ones(states)),
        rng.dirichlet(np.ones(states) / sharpness, (states, actions)),
        rng.dirichlet(np.ones(observations) / sharpness, (states, actions)),
        rng.integers(-3, 4, (states, actions)),
        discount=discount,
    )


def g_by_paths(pomdp, policy, string):
    """E[reward | h] · P(h), as a sum over every path of hidden states."""
    total = 0.0
    for path in itertools.product(range(len(pomdp.states)), repeat=len(string) + 1):
        weight = pomdp.start[path[0]]
        for s, symbol, following in zip(path, string, path[1:], strict=False):
            a, o = divmod(symbol, len(pomdp.observations))
            weight *= policy[s, a] * pomdp.T[s, a, following] * pomdp.O[following, a, o]
        total += weight * (policy[path[-1]] @ pomdp.R[path[-1]])
    return total


def error(wfa, pomdp):
    """The mean L1 distance between the two g's, over the histories of 0 to 3 steps."""
    batches = [as_batch(strings(wfa.num_symbols, length)) for length in range(4)]
    return sum((wfa(x) - pomdp.to_wfa()(x)).abs().sum().item() for x in batches) / len(batches)


def bayes(pomdp, belief, action, observation):
    """The joint probability of the observation and each next state."""
    return belief @ pomdp.T[:, action] * pomdp.O[:, action, observation]


def expectimax(pomdp, weights, depth):
    """The best discounted return over `depth` steps, times the total weight."""
    if depth == 0:
        return 0.0
    return max(
        weights @ pomdp.R[:, a]
        + pomdp.discount
        * sum(expectimax(pomdp, bayes(pomdp, weights, a, o), depth - 1) for o in range(pomdp.O.shape[2]))
        for a in range(len(pomdp.actions))
    )


def uniform_q(pomdp):
    """Q [states, actions] of the uniform policy, by iterating Bellman's equation."""
    q = np.zeros_like(pomdp.R)
    for _ in range(2000):
        q = pomdp.R + pomdp.discount * pomdp.T @ q.mean(axis=1)
    return q


def logged(pomdp, policy, episodes, length, seed=0):
    """Arguments for Trajectories, from policy(last observations) → probabilities [episodes, actions]."""
    rng, simulator = np.random.default_rng(seed), Simulator(pomdp, seed=seed + 1)
    simulator.reset(episodes)
    observation, steps = np.zeros(episodes, dtype=int), []
    for _ in range(length):
        chances = policy(observation)
        action = (chances.cumsum(axis=1) < rng.random((episodes, 1))).sum(axis=1)
        observation, reward, _ = simulator.step(action)
        steps.append((action, observation, reward, chances[np.arange(episodes), action]))
    fields = (np.stack(field, axis=1) for field in zip(*steps, strict=True))
    return dict(zip(("actions", "observations", "rewards", "probabilities"), fields, strict=True)) | {
        "action_names": pomdp.actions,
        "observation_names": pomdp.observations,
    }


def uniformly(pomdp):
    return lambda observation: np.full((len(observation), len(pomdp.actions)), 1 / len(pomdp.actions))


def cue_game(episodes, seed=0):
    """A cue is shown before the first action. Naming it pays 1 and ends the game; a wrong name pays −1."""
    rng = np.random.default_rng(seed)
    cues, lengths = rng.integers(2, size=episodes), rng.geometric(0.5, episodes)
    guesses = rng.integers(2, size=episodes)
    actions = [["wait"] * (n - 1) + [f"say-{guess}"] for n, guess in zip(lengths, guesses, strict=True)]
    rewards = [[0] * (n - 1) + [1 if won else -1] for n, won in zip(lengths, cues == guesses, strict=True)]
    return Trajectories(
        actions,
        [["blank"] * n for n in lengths],
        rewards,
        first_observations=[f"cue-{cue}" for cue in cues],
        terminated=np.ones(episodes),
    )
