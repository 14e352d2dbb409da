"""What a log says that a policy is worth, against closed forms and simulation."""

import dataclasses
import json
import math

import numpy as np
import pytest
import torch
from oracles import cue_game, logged, random_pomdp, uniform_q, uniformly
from torchwfa.evaluation.maximisation_bias import maximisation_bias
from torchwfa.evaluation.model_based import occupancy_in
from torchwfa.learning.estimate.auxiliary import ActionPrediction

import torchwfa
from torchwfa import POMDP, Trajectories, evaluate
from torchwfa.data.encoding import encode
from torchwfa.learning.corpus import Corpus
from torchwfa.learning.likelihood import Likelihood
from torchwfa.learning.splitting import perturbed
from torchwfa.models.emissions.categorical import Categorical
from torchwfa.models.model import Model
from torchwfa.planning.pessimism import behaviour_penalty, behaviour_values
from torchwfa.planning.solve import make_agent

TIGER = torchwfa.tiger()


def fit(data, gamma, **options):
    return torchwfa.fit(data, gamma, max_epochs=0, **options)


def world_of(pomdp, survival=1.0):
    model = Model.of(pomdp._operators)
    return dataclasses.replace(model, termination=survival * model.termination)


def holds(interval, truth):
    return interval.low <= truth <= interval.high and interval.low <= interval.value <= interval.high


def test_a_rollout_earns_what_each_world_pays():
    pomdps = [random_pomdp(seed, sharpness=4) for seed in range(3)]
    agent = torchwfa.solve(pomdps[0], planner="greedy")
    for pomdp in pomdps:
        occupancy = occupancy_in(world_of(pomdp), agent, 4000, np.random.default_rng(0))
        earned = evaluate(agent, pomdp, episodes=500)
        assert occupancy.value == pytest.approx(earned.mean, abs=4 * earned.stderr)
        assert occupancy.use.sum() == pytest.approx(1)


@pytest.mark.parametrize(
    ("gamma", "survival"), [(0, 1), (0.95, 1), (0.95, 0.9), (0.9999, 1), (0.9999, 0.999)]
)
def test_a_rollout_pays_the_tail_of_a_cycle(gamma, survival):
    ring = POMDP(
        np.eye(5)[0], np.roll(np.eye(5), 1, axis=1)[:, None], np.ones((5, 1, 1)), np.eye(5)[0][:, None]
    )
    agent = torchwfa.solve(ring, gamma=gamma, planner="greedy")
    earned = occupancy_in(world_of(ring, survival), agent, 2, np.random.default_rng(0)).value
    assert earned == pytest.approx(1 / (1 - (gamma * survival) ** 5), rel=3e-4)


def test_maximisation_bias_matches_a_simulation_of_logs_of_equal_actions():
    rng, visits, deviation = np.random.default_rng(0), 100, 2

    def bias(rewards):
        bandit = POMDP([1], np.ones((1, 10, 1)), np.ones((1, 10, 1)), [rewards])
        return maximisation_bias(
            world_of(bandit), np.full((1, 10), visits), np.full((1, 10), deviation**2), 0.5, rng
        )

    # Every action is worth 0, so all that the best one seems to earn is bias. The horizon is 2.
    logged_means = rng.normal(0, deviation, (150, visits, 10)).mean(axis=1)
    assert np.mean(list(map(bias, logged_means))) == pytest.approx(
        2 * logged_means.max(axis=1).mean(), rel=0.1
    )
    assert bias(10 * np.eye(10)[0]) == pytest.approx(0, abs=1e-9)


def test_equal_habits_are_worth_the_uniform_policy_and_cost_nothing():
    pomdp, visits = random_pomdp(0), np.full((3, 2), 50.0)
    values = behaviour_values(pomdp.T.transpose(1, 0, 2), pomdp.R, visits, pomdp.discount)
    assert values == pytest.approx(uniform_q(pomdp).mean(axis=1))
    assert behaviour_penalty(pomdp._operators, visits, 0.9) is None


def corridor(length, wrong_turn):
    """Walking right reaches a payment and then the start. The other action steps this far."""
    steps = np.stack([np.arange(length) + wrong_turn, np.arange(1, length + 1)], axis=1).clip(min=0) % length
    return POMDP(
        np.eye(length)[0], np.eye(length)[steps], np.eye(length)[:, None].repeat(2, axis=1),
        np.outer(np.eye(length)[-1], [wrong_turn == 1, 1]), discount=0.95,
    )  # fmt: skip


def test_a_habit_wins_against_a_slight_gain_but_not_a_large_one():
    def first_action(pomdp):
        visits = np.tile([9000.0, 1000.0, 1000.0][: len(pomdp.actions)], (len(pomdp.states), 1))
        agents = (
            make_agent(pomdp._operators, 0.95, "point_based", None, 0, visits=visits, regularised=wary)
            for wary in (False, True)
        )
        return [agent.episode().act() for agent in agents]

    level = corridor(6, 1)
    slightly_better = POMDP(
        level.start, level.T[:, [0] * 3], level.O[:, [0] * 3], level.R[:, :1] + [0, 0.005, -1]
    )
    assert first_action(slightly_better) == ["1", "0"]
    assert first_action(corridor(20, -1)) == ["1", "1"]


def test_pessimism_chooses_the_plan_but_is_left_out_of_its_value(tmp_path):
    pomdp = corridor(6, -1)
    make_agent(pomdp._operators, 0.95, "point_based", None, 0, visits=np.full((6, 2), 20)).save(
        tmp_path / "a"
    )
    assert torchwfa.load(tmp_path / "a").episode().value() == pytest.approx(0.95**5 / (1 - 0.95**6), rel=0.01)


def test_action_prediction_adds_only_the_chances_of_the_actions():
    alphabet, strings = encode(cue_game(300))
    plain, auxiliary = (
        Likelihood(Corpus.of(alphabet, strings), Categorical),
        ActionPrediction(alphabet, strings),
    )
    model = perturbed(plain, plain.m_step(plain.prior(3, 2)), 0.0, 1.0, torch.Generator().manual_seed(0))
    wide = auxiliary.widened(model)
    assert all(map(torch.equal, auxiliary.narrowed(wide).probabilities(), model.probabilities()))
    wide.emission.weights[-1] = 1 / 3
    extra = auxiliary.likelihood.e_step(wide)[1] - plain.e_step(model)[1]
    assert extra == pytest.approx(-strings.num_steps * math.log(3), rel=1e-4)


def test_tiger(tiger_data, tmp_path):
    agent, bare = fit(tiger_data, 0.95), fit(tiger_data, 0.95, estimate=False)
    estimate, earned = agent.estimate, evaluate(agent, TIGER, episodes=300)
    assert holds(estimate, earned.mean)
    assert holds(estimate.logger, earned.random)
    assert holds(estimate.gain, earned.mean - earned.random)
    assert estimate.high - estimate.low < 40
    assert estimate.established
    assert not estimate.warnings
    assert "hidden state" in estimate.assumptions[0]
    assert np.sum(estimate.coverage.visits) == pytest.approx(tiger_data.num_steps)
    assert np.sum(estimate.coverage.use, axis=0)[0] == pytest.approx(0.75, abs=0.05)  # it mostly listens
    assert bare.estimate is None
    assert torch.equal(bare._vectors, agent._vectors)
    json.dumps(estimate.to_stored(), allow_nan=False)
    agent.save(tmp_path / "agent.pt")
    assert torchwfa.load(tmp_path / "agent.pt").estimate == estimate


def test_noise_is_no_gain():
    rng, shape = np.random.default_rng(0), (40, 50)
    agent = fit(
        Trajectories(rng.integers(12, size=shape), np.zeros(shape, int), rng.normal(size=shape)),
        0.5,
        num_states=1,
    )
    assert agent.estimate.value < agent.episode().value() - 0.1
    assert holds(agent.estimate, 0)
    assert not agent.estimate.established


def test_equal_rewards_are_no_gain():
    actions = np.random.default_rng(0).integers(2, size=(10, 30))
    estimate = fit(Trajectories(actions, actions, np.full(actions.shape, 0.3)), 0.9, num_states=1).estimate
    assert estimate[:3] == pytest.approx([3] * 3)
    assert not estimate.established


@pytest.mark.parametrize(("episodes", "length"), [(1, 4000), (1000, 4)])
def test_the_loggers_return_reaches_past_the_end_of_its_episodes(episodes, length):
    pomdp = random_pomdp(1, sharpness=4)
    data = Trajectories(**logged(pomdp, uniformly(pomdp), episodes, length))
    agent = fit(data, pomdp.discount, planner="greedy")
    earned = evaluate(agent, pomdp, episodes=300)
    assert holds(agent.estimate, earned.mean)
    assert holds(agent.estimate.logger, earned.random)
    assert any("starts only 1 time" in warning for warning in agent.estimate.warnings) == (episodes == 1)


def test_a_signed_model_with_a_first_observation_and_an_end():
    estimate = fit(cue_game(1000), 0.9, model="signed").estimate
    assert holds(estimate, 1)
    assert holds(estimate.logger, 0)
    assert estimate.established


def test_sensors_with_gaps_and_a_step_that_is_hardly_logged():
    rng, shape = np.random.default_rng(0), (30, 60)
    hot = rng.random((shape[0], shape[1] + 1)) < 0.5
    # The logger vents only when it is cold, and so the log cannot say what venting does when it is hot.
    vent = (rng.random(shape) < 0.5) & ~hot[:, :-1]
    readings = np.stack([np.where(hot, "hot", "cold"), rng.choice(["on", "off", ""], hot.shape)], axis=2)
    data = Trajectories(
        np.where(vent, "vent", "run"), readings[:, 1:], vent - 1.0 * hot[:, :-1],
        first_observations=readings[:, 0], sensor_names=["heat", "lamp"],
    )  # fmt: skip
    agent = fit(data, 0.8)
    assert agent.episode({"heat": "hot"}).act() == "run"
    assert agent.episode({"heat": "cold"}).act() == "vent"
    assert holds(agent.estimate, 0)
    assert holds(agent.estimate.logger, -0.25 / 0.2)
    (warning,) = agent.estimate.warnings
    assert "'vent' in state" in warning
    assert "heat 'hot'" in warning
    assert np.sum(agent.estimate.coverage.supported) == 3

    bold = fit(data, 0.8, planner="greedy")
    assert bold.episode({"heat": "hot"}).act() == "vent"
    assert bold.estimate.low < 0  # what it would earn if venting when hot cost as much as running does
    assert not bold.estimate.established
    assert any("before relying on it: 'vent' in state" in warning for warning in bold.estimate.warnings)


def test_a_log_that_is_too_small_claims_nothing():
    with pytest.warns(UserWarning, match="too small.*100 steps"):
        estimate = fit(torchwfa.sample(TIGER, 100), 0.9).estimate
    assert (estimate.low, estimate.high) == pytest.approx((-1000, 100))
    assert not estimate.established
    assert "too small" in estimate.warnings[0]


def test_a_log_of_one_action_claims_no_gain():
    rewards = np.random.default_rng(0).normal(1, 1, (20, 30))
    with pytest.warns(UserWarning, match="only one action, 'wait'"):
        estimate = fit(
            Trajectories(np.full((20, 30), "wait"), 0 * rewards, rewards), 0.5, num_states=1
        ).estimate
    assert holds(estimate, 2)
    assert estimate.gain == (0, 0, 0)


@pytest.mark.parametrize("with_probabilities", [True, False])
def test_a_logger_that_goes_by_its_readings(with_probabilities):
    pomdp = random_pomdp(2, sharpness=4)

    def habit(observation):
        return 0.1 + 0.8 * np.eye(2)[observation % 2]

    data = Trajectories(**logged(pomdp, habit, 60, 50))
    data.probability = data.probability if with_probabilities else None
    agent = fit(data, pomdp.discount, planner="greedy")
    earned = logged(pomdp, habit, 2000, 80, seed=1)["rewards"] @ pomdp.discount ** np.arange(80)
    assert holds(agent.estimate, evaluate(agent, pomdp, episodes=300).mean)
    assert holds(agent.estimate.logger, earned.mean())


def test_an_answer_to_a_reading_that_the_logger_never_gave():
    rng, shape = np.random.default_rng(0), (30, 60)
    alarm = rng.random((shape[0], shape[1] + 1)) < 0.2
    # The logger stops at every alarm. A model of one state sees only that running pays.
    readings, actions = np.where(alarm, "alarm", "quiet"), np.where(alarm[:, :-1], "stop", "run")
    data = Trajectories(actions, readings[:, 1:], 1.0 * (actions == "run"), first_observations=readings[:, 0])
    agent = fit(data, 0.8, num_states=1)
    assert agent.episode("alarm").act() == "run"
    assert agent.estimate.low < 0.8 / 0.2  # what it earns if ignoring an alarm pays nothing
    assert not agent.estimate.established
    assert any("'run' after observation 'alarm', logged 0 times" in own for own in agent.estimate.warnings)
