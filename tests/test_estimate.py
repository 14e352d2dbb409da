"""What a log says that a policy is worth, against closed forms and simulation."""

import dataclasses
import json
import math
import re

import logged_worlds as worlds
import numpy as np
import pandas as pd
import pytest
import scipy.stats
import torch
from oracles import cue_game, logged, random_pomdp, uniformly

import torchwfa
from torchwfa import POMDP, Estimate, Rule, Trajectories, evaluate
from torchwfa.data.encoding import Encoding, encode
from torchwfa.data.fingerprint import fingerprint, shares_episodes
from torchwfa.data.rewards import RewardLevels
from torchwfa.evaluation.off_policy.doubly_robust import DoublyRobust
from torchwfa.evaluation.off_policy.linearised import Linearised
from torchwfa.evaluation.off_policy.logged import Logged
from torchwfa.evaluation.off_policy.occupancy import occupancies_in
from torchwfa.evaluation.off_policy.steps import Steps
from torchwfa.learning.auxiliary import ActionPrediction
from torchwfa.learning.corpus import Corpus
from torchwfa.learning.likelihood import Likelihood
from torchwfa.learning.splitting import perturbed
from torchwfa.models.emissions.categorical import Categorical
from torchwfa.models.model import Model
from torchwfa.policies.estimate import Interval

TIGER = torchwfa.tiger()


def fit(data, gamma, **options):
    return torchwfa.fit(data, gamma, max_epochs=0, **options)


def world_of(pomdp, survival=1.0):
    model = Model.of(pomdp._operators)
    return dataclasses.replace(model, termination=survival * model.termination)


def holds(interval, truth):
    return interval.low <= truth <= interval.high and interval.low <= interval.value <= interval.high


def hold_in_the_mean(pairs):
    """One 90% interval in ten misses. A mean of several leaves the same room for bias, and less for luck."""
    return holds(Interval(*np.mean([np.subtract(own, truth) for own, truth in pairs], axis=0)), 0)


def test_a_rollout_earns_what_each_world_pays():
    pomdps = [random_pomdp(seed, sharpness=4) for seed in range(3)]
    agent = torchwfa.solve(pomdps[0], planner="greedy")
    found = occupancies_in(
        list(map(world_of, pomdps)), agent, agent.gamma, None, 2000, np.random.default_rng(0)
    )
    for pomdp, occupancy in zip(pomdps, found, strict=True):
        earned = evaluate(agent, pomdp, episodes=500)
        assert occupancy.returns.mean() == pytest.approx(earned.mean, abs=4 * earned.stderr)
        assert occupancy.use.sum() == pytest.approx(1)


@pytest.mark.parametrize(
    ("gamma", "survival"), [(0, 1), (0.95, 1), (0.95, 0.9), (0.9999, 1), (0.9999, 0.999)]
)
def test_a_rollout_pays_the_tail_of_a_cycle(gamma, survival):
    ring = POMDP(
        np.eye(5)[0], np.roll(np.eye(5), 1, axis=1)[:, None], np.ones((5, 1, 1)), np.eye(5)[0][:, None]
    )
    agent = torchwfa.solve(ring, gamma=gamma, planner="greedy")
    (occupancy,) = occupancies_in([world_of(ring, survival)], agent, gamma, None, 2, np.random.default_rng(0))
    assert occupancy.returns.mean() == pytest.approx(1 / (1 - (gamma * survival) ** 5), rel=3e-4)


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
    others = (Trajectories(**logged(pomdp, uniformly(pomdp), episodes, length, seed)) for seed in (1, 2, 3))
    estimates = agent.estimate, *(torchwfa.estimate(agent, other) for other in others)
    assert hold_in_the_mean((estimate.logger, earned.random) for estimate in estimates)
    assert any("starts only 1 time" in warning for warning in agent.estimate.warnings) == (episodes == 1)


def test_a_signed_model_with_a_first_observation_and_an_end():
    estimate = fit(cue_game(1000), 0.9, model="signed").estimate
    assert holds(estimate, 1)
    assert holds(estimate.logger, 0)
    assert estimate.established


def test_sensors_with_gaps_and_a_step_that_is_hardly_logged():
    rng, shape = np.random.default_rng(0), (30, 60)
    hot = rng.random((shape[0], shape[1] + 1)) < 0.5
    hot[:, 0] = np.arange(len(hot)) % 2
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
    assert np.sum(agent.estimate.coverage.supported) == 3

    bold = fit(data, 0.8, planner="greedy", shield=False)
    assert bold.episode({"heat": "hot"}).act() == "vent"
    assert bold.estimate.low < 0  # what it would earn if venting when hot cost as much as running does
    assert not bold.estimate.established
    assert any("'vent' after heat 'hot'" in warning for warning in bold.estimate.warnings)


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
    agent = fit(data, 0.8, num_states=1, shield=False)
    assert agent.episode("alarm").act() == "run"
    assert agent.estimate.low < 0.8 / 0.2  # what it earns if ignoring an alarm pays nothing
    assert not agent.estimate.established
    assert any("'run' after observation 'alarm'" in own for own in agent.estimate.warnings)


def test_beliefs_are_the_models_own():
    pomdp = random_pomdp(0, sharpness=4)
    model, data = world_of(pomdp), torchwfa.sample(pomdp, 20, episode_length=20)
    seen, agent = data.observation[:, None], torchwfa.solve(pomdp, planner="greedy")
    steps = Steps(
        model, data.lengths, np.array([[-1]]), np.array([False]), data.action, 0 * data.action, seen
    )
    state = agent.reset()
    for belief, action, observation in zip(steps.belief, data.action, data.observation, strict=True):
        assert belief == pytest.approx(np.tile(state, (2, 1)), abs=1e-6)
        state = agent.update(state, torch.tensor([action]), torch.tensor([observation]))


def test_the_residuals_mend_a_wrong_model():
    pomdp = random_pomdp(1, sharpness=4)
    data, agent = (
        Trajectories(**logged(pomdp, uniformly(pomdp), 400, 50)),
        torchwfa.solve(pomdp, planner="greedy"),
    )
    encoding = Encoding.fit(data)._replace(levels=RewardLevels.single(data.action, data.reward))
    wrong = dataclasses.replace(world_of(pomdp), rewards=pomdp.R + np.array([[3, -1], [0, 2], [1, 1]]))
    log, rng = Logged(data, encoding, agent.gamma), np.random.default_rng(0)
    (occupancy,) = occupancies_in([wrong], agent, agent.gamma, None, 500, rng)
    mended, truth = (
        DoublyRobust(log, log.steps(wrong), occupancy, rng).estimate(),
        evaluate(agent, pomdp).mean,
    )
    assert abs(mended.value - truth) < min(mended.margins[0], 0.2 * abs(occupancy.returns.mean() - truth))


def test_an_interval_of_many_equal_units_is_students():
    influence = np.tile([0.1, -0.1], 10)
    interval = Linearised(1, influence, 0, np.zeros(2), np.zeros(2)).interval(-9, 9, 0)
    assert interval[1:] == pytest.approx(scipy.stats.t.interval(0.9, 19, 1, np.linalg.norm(influence)))


def test_a_time_limit_is_no_hazard_and_no_gain():
    estimate = fit(worlds.log_of(worlds.Year(), 0), 0.95).estimate
    assert holds(estimate, -(1 - 0.95**52) / 0.05)
    assert estimate.high - estimate.low < 2
    assert not estimate.established
    assert re.search(
        r"log about [\d,]+ more steps.*after observation.*Keep current practice", estimate.warnings[0]
    )


def test_a_disaster_that_one_action_was_spared_is_no_gain():
    rng, shape = np.random.default_rng(0), (40, 50)
    action = rng.integers(3, size=shape)
    reward = 1 + 0.1 * rng.normal(size=shape)
    reward.flat[rng.choice(np.flatnonzero(action), 3)] = -1000
    estimate = fit(Trajectories(action, 0 * action, reward), 0.9).estimate
    assert holds(estimate, (1 - 1000 * 3 / 2000) / 0.1)
    assert not estimate.established


@pytest.mark.parametrize(
    ("world", "cause"),
    [
        (worlds.Ageing, "depend on the episode's age"),
        (worlds.Seasons, "depend on the episode's age"),
        (worlds.Drift, "The process drifts"),
        (worlds.Quitting, "stop after '2'.*no end flag"),
    ],
)
def test_a_failed_check_withholds_the_verdict(world, cause):
    estimate = torchwfa.estimate(Rule(0), worlds.log_of(world(), 0))
    assert (estimate.usable, estimate.established, estimate.gain.value) == (False, False, 0)
    assert re.search(cause, " ".join(estimate.warnings))
    assert estimate.warnings[-1] == "Keep current practice meanwhile."
    assert not Estimate.from_stored(estimate.to_stored()).usable


@pytest.mark.parametrize("seed", [0, 7])
def test_a_drift_has_its_true_size_even_where_the_model_takes_it_for_a_state(seed):
    logger = torchwfa.estimate(Rule(0), worlds.log_of(worlds.Drift(), seed)).logger
    # Late episodes earn 1 a step more than those in the middle, and 20 more in all.
    assert logger.value - logger.low == pytest.approx(20, rel=0.25)


def test_a_logger_that_improves_is_named():
    rng, shape = np.random.default_rng(0), (60, 30)
    action = (rng.random(shape) < np.linspace(0.1, 0.9, 60)[:, None]) * 1
    estimate = torchwfa.estimate(
        Rule(1), Trajectories(action, 0 * action, action + rng.normal(0, 0.3, shape)), 0.8
    )
    assert "logged decisions drift" in estimate.warnings[0]


def test_an_interval_keeps_to_what_the_endings_allow():
    rng = np.random.default_rng(0)
    lengths, lived = rng.integers(1, 6, 40), rng.random(40) < 0.8
    reward = np.zeros(lengths.sum())
    reward[lengths.cumsum() - 1] = lived
    action = rng.integers(2, size=len(reward))
    data = Trajectories(action, 0 * action, reward, lengths=lengths, terminated=np.ones(40))
    assert torchwfa.estimate(Rule(0), data, 0.999)[1:3] == (0, 1)


def above(level):
    return Rule(lambda reading: int((reading["observation"] or 0) > level))


def test_one_threshold_against_another():
    world = worlds.ExploredWear()
    estimate = torchwfa.estimate(above(3.8), worlds.log_of(world, 0), against=above(5.5))
    low, high = (worlds.worth(world, lambda seen, *_, at=at: (seen > at) * 1, 4000)[0] for at in (3.8, 5.5))
    assert holds(estimate, low)
    assert holds(estimate.baseline, high)
    assert holds(estimate.gain, low - high)
    assert estimate.established


@pytest.mark.parametrize(
    ("world", "level", "cause"),
    [
        (worlds.Wear, 99, r"never shows.*'0' after observation \d"),
        (worlds.Odometer, 999, "past the logged range|goes without '1' for longer"),
    ],
)
def test_a_rule_that_goes_where_the_log_never_did_is_not_judged(world, level, cause):
    world = world()
    world.steps = 3000
    estimate = torchwfa.estimate(above(level), worlds.log_of(world, 0), world.gamma)
    assert not estimate.usable
    assert re.search(cause, " ".join(estimate.warnings))


def test_an_agent_on_a_new_log_with_other_bins_and_a_policy_of_ones_own():
    class TopBin:
        def reset(self, batch_size, observation=None):
            return observation

        def act(self, state):
            return (state == len(new.observations) - 1).long()

        def update(self, state, action, observation, reward=None):
            return observation

    world = worlds.ExploredWear()
    world.steps = 3000
    agent, estimates, baselines = fit(worlds.log_of(world, 0), 0.95, estimate=False), [], []
    for seed in (1, 2, 3):
        new = worlds.log_of(world, seed)
        assert agent.bins != new.bins
        estimate, edge = torchwfa.estimate(agent, new, against=TopBin()), new.bins["observation"][-1]
        truth, _ = worlds.worth(world, lambda seen, *_, edge=edge: (seen >= edge) * 1)
        estimates.append(estimate)
        baselines.append((estimate.baseline, truth))
    assert holds(estimates[0], worlds.worth(world, worlds.driven(agent))[0])
    assert hold_in_the_mean(baselines)


@pytest.mark.usefixtures("hasty")
def test_an_agent_knows_the_log_that_it_learned_from(tmp_path):
    rng, shape = np.random.default_rng(0), (40, 50)
    action, reward = rng.integers(12, size=shape), rng.normal(size=shape)
    fit(Trajectories(action, 0 * action, reward), 0.5, estimate=False).save(tmp_path / "agent.pt")
    agent = torchwfa.load(tmp_path / "agent.pt")
    known, disguised = (
        torchwfa.estimate(agent, Trajectories(action[::-1], 0 * action, reward[::-1] + nudge))
        for nudge in (0, 1e-3)
    )
    assert holds(known, 0)
    assert known.value < disguised.value - 0.1


def test_a_log_that_has_rolled_on_is_still_known():
    rng = np.random.default_rng(0)
    action, reward = rng.integers(2, size=(2, 3000)), rng.normal(size=(2, 3000))
    first, later, other = (
        Trajectories(action[:, window], 0 * action[:, window], reward[:, window])
        for window in (slice(1000), slice(300, 1300), slice(1000, 2000))
    )
    assert shares_episodes(fingerprint(first), later)
    assert not shares_episodes(fingerprint(first), other)


def two_gauges(choose, pay, bins):
    """Nothing is hidden, and nothing lasts. choose and pay take the readings [steps, 2]."""
    rng = np.random.default_rng(0)
    seen = rng.normal(size=(6000, 1)) + 0.2 * rng.normal(size=(6000, 2))
    action = choose(seen, rng) * 1
    reward = pay(seen, action) + 0.1 * rng.normal(size=6000)
    table = {"episode": np.arange(6000) // 30, "a": seen[:, 0], "b": seen[:, 1]}
    frame = pd.DataFrame(table | {"action": action, "reward": reward})
    return torchwfa.read_log(frame, observation=["a", "b"], bins=dict.fromkeys("ab", bins))


def test_what_the_bins_round_off_is_no_gain():
    data = two_gauges(
        lambda seen, rng: (seen[:, 0] > seen[:, 1]) ^ (rng.random(len(seen)) < 0.1),
        lambda seen, _: seen[:, 0] - seen[:, 1],
        [-1, 0, 1],
    )
    estimate = torchwfa.estimate(Rule(1), data, 0.5)
    assert not estimate.established
    assert "finer differences than the bins" in estimate.warnings[0]


def test_a_rule_that_compares_sensors():
    data = two_gauges(
        lambda seen, rng: rng.integers(2, size=len(seen)),
        lambda seen, action: action * np.sign(seen[:, 0] - seen[:, 1]),
        [-1, 0, 1],
    )
    rule = Rule(lambda reading: int((reading["a"] or 0) > (reading["b"] or 0)))
    estimate = torchwfa.estimate(rule, data, 0.5)
    assert holds(estimate, 0.5 / (1 - 0.5))
    assert estimate.high - estimate.low < 0.4


def test_an_episode_without_its_last_reading_is_worth_the_same():
    """Readings alternate, and one pays 1, so the return is 1 / (1 − γ²)."""
    seen = np.tile([1, 0], 600)
    action = np.random.default_rng(0).integers(2, size=len(seen))
    frame = pd.DataFrame(
        {"episode": np.arange(len(seen)) // 4, "observation": seen, "action": action, "reward": seen}
    )
    estimate = torchwfa.estimate(Rule(0), torchwfa.read_log(frame), 0.9)
    assert estimate.logger.value == pytest.approx(1 / (1 - 0.9**2), rel=0.02)


def test_a_sensor_whose_readings_were_all_renamed_is_named():
    def log(sounds):
        rng = np.random.default_rng(0)
        seen = np.column_stack([rng.choice(sounds, 300), rng.choice(["on", "off"], 300)])
        return Trajectories(rng.integers(2, size=300), seen, rng.random(300), sensor_names=["sound", "lamp"])

    agent = fit(log(["hum", "knock"]), 0.5, estimate=False)
    with pytest.warns(UserWarning, match="none of this log's readings of sound"):
        torchwfa.estimate(agent, log(["Hum", "Knock"]))


class OneForAll:
    def reset(self, batch_size, observation=None):
        return None

    def act(self, state):
        return 0

    def update(self, state, action, observation, reward=None):
        return None


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (Rule(lambda reading: reading["heat"]), "no sensor heat, only observation"),
        (Rule(lambda reading: reading.get("heat")), "no sensor heat"),
        (Rule(lambda reading: reading["observation"][9]), r"failed on {'observation': None}: TypeError"),
        (Rule("wait"), "on {'observation': None} the rule chose 'wait', but the actions are listen"),
        (torchwfa.solve(random_pomdp(0), planner="greedy"), "action '0' that this log lacks"),
        (lambda reading: "listen", "wrap a function"),
        (OneForAll, r"an instance, such as OneForAll\(\)"),
        (OneForAll(), r"index for each episode.*of shape \[\]"),
    ],
)
def test_a_policy_that_does_not_fit_is_told_why(policy, message):
    with pytest.raises(ValueError, match=message):
        torchwfa.estimate(policy, torchwfa.sample(TIGER, 300))
