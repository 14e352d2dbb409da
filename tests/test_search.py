"""The likelihood, and the choice of states."""

import itertools
import math

import numpy as np
import pytest
import torch
from oracles import random_pomdp
from torch.testing import assert_close

import torchwfa
from torchwfa import POMDP, StochasticWFA, Trajectories
from torchwfa.automata.tables import Tables
from torchwfa.data.encoding import encode
from torchwfa.training.likelihood import Likelihood, free_weights
from torchwfa.training.merging import merge, merge_losses


def random_tables(alphabet, k):
    wfa = StochasticWFA.blank(alphabet.factor_sizes, k, alphabet.reward_levels)
    return Tables(*(table.detach() for table in wfa.tables()))


def test_expected_counts_against_every_hidden_path():
    actions, seen, rewards, k = [0, 1, 0, 1], [1, 0, 0, 1], [0, 1, 1, 0], 2
    alphabet, strings = encode(Trajectories(actions, seen, rewards))
    tables = random_tables(alphabet, k)
    total, counts = 0.0, torch.zeros_like(tables.transition)
    for path in itertools.product(range(k), repeat=5):
        steps = list(zip(actions, path, rewards, path[1:], seen, strict=False))
        weight = tables.start[0, path[0]] * math.prod(
            tables.transition[a, s, r * k + t] * tables.emission[0, a, t, o] for a, s, r, t, o in steps
        )
        total += weight
        for a, s, r, t, _ in steps:
            counts[a, s, r * k + t] += weight
    expected, log_likelihood = Likelihood(alphabet, strings).expected_counts(tables)
    assert log_likelihood == pytest.approx(math.log(total), abs=1e-5)
    assert_close(expected.transition, counts / total)


@pytest.mark.parametrize(
    ("k", "sensors", "tied"), [(3, 1, False), (20, 2, True), (70, 5, False), (115, 40, True)]
)
def test_the_fused_counts_against_autograd(k, sensors, tied):
    """With missing readings, first observations, endings, and episodes that are cut in pieces."""
    rng = np.random.default_rng(k)
    action, reward, seen = *rng.integers(3, size=(2, 3000)), rng.integers(-1, 4, size=(3000, sensors))
    ends = {"first_observations": seen[:30], "terminated": rng.random(30) < 0.5}
    alphabet, strings = encode(Trajectories(action, seen, reward, lengths=[2710] + [10] * 29, **ends))
    tables = Tables(*(table + 0.01 for table in random_tables(alphabet, k))).normalised()
    tables = tables._replace(emission=tables.emission[:, :1]) if tied else tables
    leaves = Tables(*(table.double().requires_grad_() for table in tables))
    exact = leaves.scan(alphabet.events, strings.first, strings.symbols, strings.lengths, every_step=False)[
        1
    ].sum()
    exact.backward()
    counts, log_likelihood = Likelihood(alphabet, strings).expected_counts(tables)
    assert log_likelihood == pytest.approx(exact.item(), rel=1e-5)
    for own, leaf in zip(counts, leaves, strict=True):
        assert (own - leaf * leaf.grad).abs().sum() < 0.01 * own.sum()


@pytest.mark.parametrize(("env", "tied"), [(torchwfa.tiger(), False), (torchwfa.gridworld("S..G"), True)])
def test_emissions_are_tied_where_the_action_does_not_change_them(env, tied):
    emission = torchwfa.fit(torchwfa.sample(env, 10_000), max_epochs=0)._dynamics.emission[0, :-1]
    assert np.allclose(emission, emission[0]) == tied


def test_each_em_step_raises_the_likelihood():
    likelihood = Likelihood(*encode(torchwfa.sample(random_pomdp(0), 3000)))
    tables, values = random_tables(likelihood.alphabet, 3), []
    for _ in range(10):
        counts, value = likelihood.expected_counts(tables)
        tables, values = likelihood.estimate(counts), [*values, value]
    assert (np.diff(values) > 0).all()


def test_a_distribution_has_one_weight_fewer_than_outcomes():
    rng = np.random.default_rng(0)
    likelihood = Likelihood(*encode(Trajectories([0] * 9000, rng.integers(11, size=9000), [0] * 9000)))
    counts, _ = likelihood.expected_counts(likelihood.uninformed(1))
    assert free_weights(counts) == pytest.approx(10, abs=0.1)


def test_only_a_states_copy_merges_for_free():
    likelihood = Likelihood(*encode(torchwfa.sample(random_pomdp(0, sharpness=3), 5000)))
    tables = likelihood.ascend(random_tables(likelihood.alphabet, 3))
    members = torch.eye(3)[:, [0, 1, 2, 1]]
    split = tables.mapped(rows=members, columns=members / members.sum(dim=1, keepdim=True))
    counts, _ = likelihood.expected_counts(split)
    losses = merge_losses(split, counts.transition.sum(dim=(0, 2)), likelihood.alphabet, likelihood.strings)
    assert losses[1, 3].item() == pytest.approx(0, abs=0.01)
    assert min(losses[0, 1], losses[0, 2], losses[2, 3]) > 50
    assert_close(merge(counts, [(1, 3)]), likelihood.expected_counts(tables)[0], rtol=1e-3, atol=1e-2)


def test_growing_finds_a_cue_that_no_window_reaches():
    """A side is shown once, and must be named after six blank steps."""
    length = 8
    T, O, R = np.zeros((2 * length, 2, 2 * length)), np.zeros((2 * length, 2, 4)), np.zeros((2 * length, 2))
    for side, place in itertools.product(range(2), range(length)):
        state, last = side * length + place, place == length - 1
        O[state, :, side if place == 1 else 2 + last] = 1
        T[state, :, [0, length] if last else [state + 1]] = 0.5 if last else 1
        R[state, side] = last
    pomdp = POMDP(T[-1, 0], T, O, R, discount=0.95)
    agent = torchwfa.fit(torchwfa.sample(pomdp, 30_000, episode_length=40))
    assert torchwfa.evaluate(agent, pomdp).mean == pytest.approx(0.95**7 / (1 - 0.95**8), rel=0.01)


def test_pure_noise_gets_one_state():
    actions, observations, rewards = np.random.default_rng(0).integers(3, size=(3, 100, 50))
    assert torchwfa.fit(Trajectories(actions, observations, rewards)).num_states == 1


def test_a_visible_cue_among_many_actions():
    rng, cues = np.random.default_rng(0), 4
    cue, action = rng.integers(cues, size=(400, 51)), rng.integers(50, size=(400, 50))
    data = Trajectories(action, cue[:, 1:], action == cue[:, :-1], first_observations=cue[:, 0])
    agent = torchwfa.fit(data, max_epochs=0, planner="greedy")
    assert agent.act(agent.reset(cues, torch.arange(cues))).tolist() == list(range(cues))
