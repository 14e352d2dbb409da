"""The likelihood, and the choice of states."""

import itertools
import math

import numpy as np
import pytest
import torch
from oracles import random_pomdp
from torch.testing import assert_close

import torchwfa
from torchwfa import POMDP, Trajectories
from torchwfa.data.encoding import encode
from torchwfa.learning import corpus
from torchwfa.learning.corpus import Corpus
from torchwfa.learning.likelihood import Likelihood
from torchwfa.learning.merging import merge_losses
from torchwfa.learning.search import Search, climbed
from torchwfa.learning.smoothing import held_out_smoothing, smoothed, with_resets
from torchwfa.models.counts import Counts
from torchwfa.models.emissions.categorical import Categorical
from torchwfa.models.model import Model


def likelihood_of(data):
    return Likelihood(Corpus.of(*encode(data)), Categorical)


def random_model(likelihood, k, contexts=None):
    prior = likelihood.prior(k, contexts or likelihood.alphabet.num_actions + 1)
    return likelihood.m_step(Counts(*(table * (torch.randn(table.shape).exp() + 0.1) for table in prior)), 0)


def every_path(model, actions, seen, rewards):
    k, emission = model.num_states, model.emission.probabilities
    for path in itertools.product(range(k), repeat=len(actions) + 1):
        steps = list(zip(actions, path, rewards, path[1:], seen, strict=False))
        weights = (model.transition[a, s, r * k + t] * emission[0, a, t, o] for a, s, r, t, o in steps)
        yield path, steps, float(model.start[0, path[0]] * math.prod(weights))


def test_expected_counts_against_every_hidden_path():
    steps, k = ([0, 1, 0, 1], [1, 0, 0, 1], [0, 1, 1, 0]), 2
    likelihood = likelihood_of(Trajectories(*steps))
    model = random_model(likelihood, k)
    total, counts = 0.0, torch.zeros_like(model.transition)
    for _, taken, weight in every_path(model, *steps):
        total += weight
        for a, s, r, t, _ in taken:
            counts[a, s, r * k + t] += weight
    expected, log_likelihood = likelihood.e_step(model)
    assert log_likelihood == pytest.approx(math.log(total), abs=1e-5)
    assert_close(expected.transition, counts / total)


def test_paths_are_drawn_from_the_posterior():
    steps, draws = ([0, 1], [1, 0], [0, 0]), 20_000
    likelihood = likelihood_of(Trajectories(*(np.tile(field, (draws, 1)) for field in steps)))
    model = random_model(likelihood, 2)
    exact = np.array([weight for *_, weight in every_path(model, *steps)])
    drawn = likelihood.corpus.sample_path(model, np.random.default_rng(0)).reshape(draws, 3) @ [4, 2, 1]
    assert np.bincount(drawn, minlength=8) / draws == pytest.approx(exact / exact.sum(), abs=0.012)


@pytest.mark.parametrize(("k", "sensors", "contexts"), [(3, 1, 4), (20, 2, 2), (70, 5, 4), (115, 40, 1)])
def test_the_fused_gradient_against_autograd(k, sensors, contexts):
    """With missing readings, first observations, endings, and episodes that are cut in pieces."""
    rng = np.random.default_rng(k)
    action, reward, seen = *rng.integers(3, size=(2, 3000)), rng.integers(-1, 4, size=(3000, sensors))
    ends = {"first_observations": seen[:30], "terminated": rng.random(30) < 0.5}
    alphabet, strings = encode(Trajectories(action, seen, reward, lengths=[2710] + [10] * 29, **ends))
    likelihood = Likelihood(Corpus.of(alphabet, strings), Categorical)
    model = random_model(likelihood, k, contexts)
    leaves = [table.double().requires_grad_() for table in model.probabilities()]
    exact = forward_algorithm(Model(model.names, *leaves[:3], Categorical(leaves[3], ())), alphabet, strings)
    exact.backward()
    counts, log_likelihood = likelihood.e_step(model)
    assert log_likelihood == pytest.approx(exact.item(), rel=1e-5)
    for table, leaf in zip(counts, leaves, strict=True):
        assert (table - leaf * leaf.grad).abs().sum() < 0.01 * table.sum()


def forward_algorithm(model, alphabet, strings):
    opening = model.context[-1].expand(len(strings.lengths))
    first = model.emission.log_prob(*strings.first[:2], opening).exp() * model.termination[-1, :, 0]
    state, total, gains = model.start[strings.midway.long()] * first, 0, model.log_prob(alphabet.events).exp()
    for symbols, running in zip(strings.symbols.T, strings.mask().T, strict=True):
        events = alphabet.events.take(symbols)
        moved = (state @ model.transition).unflatten(2, (-1, model.num_states))
        moved = moved[events.action, torch.arange(len(state)), events.level] * gains[symbols]
        state = moved.where(running[:, None], state)
        total, state = total + state.sum(dim=1).log().sum(), state / state.sum(dim=1, keepdim=True)
    return total


def test_repeated_strings_are_read_once_and_count_in_full():
    corpus = likelihood_of(torchwfa.sample(torchwfa.tiger(), 3000, episode_length=2)).corpus
    model = random_model(Likelihood(corpus, Categorical), 3)
    assert len(corpus.distinct()) < len(corpus) / 10
    assert_close(corpus.distinct().sweep(model)[:2], corpus.sweep(model)[:2], rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize(("env", "tied"), [(torchwfa.tiger(), False), (torchwfa.gridworld("S..G"), True)])
def test_emissions_are_tied_where_the_action_does_not_change_them(env, tied):
    agent = torchwfa.fit(torchwfa.sample(env, 10_000), max_epochs=0, estimate=False)
    emission = agent._model.emissions[0, :-1]
    assert np.allclose(emission, emission[0]) == tied


def test_each_em_step_raises_the_likelihood():
    likelihood = likelihood_of(torchwfa.sample(random_pomdp(0), 3000))
    model, values = random_model(likelihood, 3), []
    for _ in range(10):
        counts, value = likelihood.e_step(model)
        model, values = likelihood.m_step(counts), [*values, value]
    assert (np.diff(values) > 0).all()


def test_a_distribution_has_one_weight_fewer_than_outcomes():
    rng = np.random.default_rng(0)
    likelihood = likelihood_of(Trajectories([0] * 9000, rng.integers(11, size=9000), [0] * 9000))
    model = random_model(likelihood, 1)
    assert model.free_parameters(likelihood.e_step(model)[0]) == pytest.approx(10, abs=0.1)


def test_smoothing_pools_states_that_are_alike_and_keeps_apart_those_that_are_not():
    likelihood = likelihood_of(Trajectories([0] * 4, [0, 1, 2, 3], [0] * 4))
    alike = torch.from_numpy(np.random.default_rng(0).multinomial(12, [0.25] * 4, size=(1, 1, 30))).float()
    counts = likelihood.prior(30, 1)._replace(transition=50 * torch.eye(30)[None], emission=alike)
    model = smoothed(likelihood, counts)
    assert (model.emission.probabilities - 0.25).abs().max() < 0.1 < (alike / 12 - 0.25).abs().max() / 2
    assert model.transition[0].diagonal().min() > 0.999


def test_only_a_states_copy_merges_for_free():
    likelihood = likelihood_of(torchwfa.sample(random_pomdp(0, sharpness=3), 5000))
    model, source = likelihood.ascend(random_model(likelihood, 3), 200), torch.tensor([0, 1, 2, 1])
    split = model.remap(source)
    counts, _ = likelihood.e_step(split)
    losses = merge_losses(split, counts.occupancy.numpy(), likelihood.corpus)
    assert losses[1, 3] == pytest.approx(0, abs=0.01)
    assert min(losses[0, 1], losses[0, 2], losses[2, 3]) > 50
    assert_close(counts.merged(source), likelihood.e_step(model)[0], rtol=1e-3, atol=1e-2)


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


def test_messages_read_nothing_past_the_moves_of_a_model_with_several_sensors(monkeypatch):
    likelihood = likelihood_of(
        torchwfa.sample(torchwfa.with_noise(torchwfa.tiger(), 2), 3000, episode_length=5)
    )
    model = random_model(likelihood, 35)
    layout = corpus._laid_out(model)
    fenced = np.concatenate([layout.moves_back, np.full((8, 35, 48), np.nan, np.float32)])
    monkeypatch.setattr(corpus, "_laid_out", lambda _: layout._replace(moves_back=fenced[:-8]))
    _, backward = likelihood.corpus.messages(model)
    assert (backward[:, :35].sum(axis=1) > 0.99).all()


@pytest.mark.parametrize("resets", [True, False])
def test_a_rare_action_is_tied_only_if_it_forgets_the_state(resets):
    rng, state, steps = np.random.default_rng(0), 0, []
    for action in (rng.random(3000) < 0.008).astype(int):
        state = rng.integers(2) if action and resets else (state + (rng.random() < 0.2)) % 6
        steps.append((action, state, 0.0))
    likelihood = likelihood_of(Trajectories(*zip(*steps, strict=True)))
    counts = likelihood.corpus.counts_along(likelihood.corpus.positions()[1][:, 0].clip(max=5), 6, 2)
    model = with_resets(likelihood, smoothed(likelihood, counts), counts)
    assert (model.transition[1].std(dim=0).max() < 1e-6) == resets
    assert model.transition[0].diagonal().min() > 0.7


def sticky_search(steps=2000, seed=0):
    """Two states that seldom change, each with a leaning among ten readings."""
    rng = np.random.default_rng(seed)
    state = (rng.random(2 * steps) < 0.05).cumsum() % 2
    seen = rng.integers(5, size=2 * steps) + 5 * (state ^ (rng.random(2 * steps) < 0.2))
    nothing = np.zeros((2 * steps // 50, 50), int)
    whole = Corpus.of(*encode(Trajectories(nothing, seen.reshape(-1, 50), nothing)))
    train, held_out = map(whole.take, np.array_split(np.arange(len(whole)), 2))
    return Search(train, held_out, Categorical, None, torch.Generator().manual_seed(seed), 64), held_out


def test_states_that_memorise_are_smoothed_more_than_leaving_one_out_would():
    search, held_out = sticky_search()
    likelihood = search.likelihood
    gains = {}
    for k in (2, 32):
        counts = climbed(likelihood, random_model(likelihood, k, 1)).counts
        imagined, value = held_out_smoothing(likelihood, counts, held_out)
        assert value == pytest.approx(
            held_out.sweep(likelihood.m_step(counts.plus(imagined), 0)).log_likelihood
        )
        gains[k] = value - held_out.sweep(smoothed(likelihood, counts)).log_likelihood
    assert -0.01 < gains[2] < 5 < 50 < gains[32]


def test_a_try_that_overfits_is_merged_back_to_the_states_that_it_found():
    search, _ = sticky_search()
    one, many = (climbed(search.likelihood, random_model(search.likelihood, k, 1)) for k in (1, 32))
    assert many.score > one.score
    assert search.held_out(many) < search.held_out(one)
    assert 2 <= search._improvement(many, one).k <= 3
