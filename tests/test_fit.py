"""The whole pipeline, judged by what its policy earns."""

import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch
from oracles import TIGER_OPTIMUM, cue_game, logged, random_pomdp, uniformly

import torchwfa
from torchwfa import Trajectories, evaluate

TIGER = torchwfa.tiger()
fit = partial(torchwfa.fit, estimate=False)  # which has tests of its own


def earns(agent, pomdp=TIGER):
    return evaluate(agent, pomdp).mean


def test_tiger_with_default_settings(tiger_data):
    agent = fit(tiger_data, gamma=0.95, seed=0)
    assert earns(agent) > 19
    assert (agent.num_states, agent.actions, agent.observations) == (2, TIGER.actions, TIGER.observations)
    assert agent.episode().value() == pytest.approx(TIGER_OPTIMUM, abs=5)


@pytest.mark.parametrize(
    "options",
    [
        {"model": "signed"},
        {"model": "signed", "max_epochs": 0},
        {"model": "signed", "num_states": 10},
        {"init": "random"},
        {"init": "sketch"},
        {"init": "sketch", "model": "signed", "sketch_size": 64},
        {"num_states": 24},
        {"num_states": 2, "search": False},
    ],
    ids=str,
)
def test_every_route_solves_tiger(tiger_data, options):
    agent = fit(tiger_data, **options)
    assert earns(agent) > 15.5  # listening once too often earns 16.3
    assert agent.num_states in ([options["num_states"]] if "num_states" in options else [2, 3])


def test_too_few_states_give_the_best_blind_policy(tiger_data):
    assert earns(fit(tiger_data, num_states=1)) == pytest.approx(-20, abs=0.01)


def test_the_bare_method_is_greedy_on_the_uniform_policys_q(tiger_data):
    agent = fit(tiger_data, model="signed", max_epochs=0, planner="greedy")
    exact = torchwfa.solve(TIGER, planner="greedy")
    assert earns(agent) > 0
    assert agent.episode().value() == pytest.approx(exact.episode().value(), rel=0.05)


@pytest.mark.parametrize("seed", [1, 2])
def test_a_random_process_is_planned_as_well_as_with_its_model(seed):
    pomdp = random_pomdp(seed, states=5, actions=3, observations=4, sharpness=4)
    best = evaluate(torchwfa.solve(pomdp, seconds=2), pomdp)
    learned = earns(fit(torchwfa.sample(pomdp, 20_000), gamma=0.9), pomdp)
    assert (learned - best.random) / (best.mean - best.random) > 0.97


def one_stream(steps):
    return {name: values.ravel() if hasattr(values, "ravel") else values for name, values in steps.items()}


def noisy_rewards(steps):
    return steps | {
        "rewards": steps["rewards"] + np.random.default_rng(3).normal(0, 5, steps["rewards"].shape)
    }


def missing_readings(steps):
    lost = np.random.default_rng(3).random(steps["rewards"].shape) < 0.3
    return steps | {"observations": np.where(lost, -1, steps["observations"])}


@pytest.mark.parametrize("spoil", [one_stream, noisy_rewards, missing_readings])
def test_logs_that_are_less_than_ideal(spoil):
    assert earns(fit(Trajectories(**spoil(logged(TIGER, uniformly(TIGER), 100, 400))))) > 19


def test_a_logger_that_follows_the_history_needs_no_probabilities():
    steps = logged(
        TIGER, lambda heard: np.where(heard[:, None], [0.6, 0.35, 0.05], [0.6, 0.05, 0.35]), 300, 100
    )
    assert earns(fit(Trajectories(**steps | {"probabilities": None}))) > 19


@pytest.mark.parametrize("scale", [1e-9, 1e9])
def test_the_unit_of_reward_makes_no_difference(scale):
    steps = logged(TIGER, uniformly(TIGER), 200, 100)
    assert earns(fit(Trajectories(**steps | {"rewards": scale * steps["rewards"]}))) > 19


@pytest.mark.parametrize("model", ["stochastic", "signed"])
def test_a_first_observation_and_an_end(model):
    agent = fit(cue_game(3000), gamma=0.9, model=model)
    for cue in "01":
        episode = agent.episode(f"cue-{cue}")
        episode.update("wait", "blank")
        assert episode.act() == f"say-{cue}"
        assert episode.value() == pytest.approx(1, abs=0.1)  # 10, if the game were thought to go on
    assert agent.episode().value() == pytest.approx(0, abs=0.1)


@pytest.mark.parametrize("model", ["stochastic", "signed"])
@pytest.mark.parametrize("terminated", [False, True])
def test_single_steps_are_a_bandit(model, terminated):
    actions = np.arange(400)[:, None] % 2
    agent = fit(
        Trajectories(actions, 0 * actions, actions, terminated=[terminated] * 400),
        0.5,
        model=model,
        max_epochs=2,
    )
    assert agent.episode().act() == "1"
    assert agent.episode().value() == pytest.approx(1 if terminated else 2, abs=0.05)


@pytest.mark.parametrize("model", ["stochastic", "signed"])
@pytest.mark.parametrize("observations", [[0], [-1] * 7, [2, 0, -1, 1, 1]], ids=str)
def test_the_smallest_logs(model, observations):
    n = len(observations)
    with pytest.warns(UserWarning, match="too small"), pytest.warns(UserWarning, match="only one action"):
        agent = torchwfa.fit(
            Trajectories([0] * n, observations, [3] * n), gamma=0.5, model=model, max_epochs=1
        )
    assert not agent.estimate.established
    assert agent.episode().value() == pytest.approx(6, rel=0.01)


@pytest.mark.usefixtures("hasty")
def test_a_seed_gives_one_agent_whatever_the_callers_state(tiger_data):
    first, before = fit(tiger_data, seed=3, max_epochs=2), torch.manual_seed(77).get_state()
    with torch.no_grad():
        second = fit(tiger_data, seed=3, max_epochs=2)
    assert torch.equal(first.wfa.B, second.wfa.B)
    assert first.episode().value() == second.episode().value()
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize("model", ["stochastic", "signed"])
def test_a_default_dtype_of_float64(tiger_data, model):
    torch.set_default_dtype(torch.float64)
    try:
        assert earns(fit(tiger_data, model=model, max_epochs=1)) > 15.5
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gamma": 1.0}, "discount below 1"),
        ({"num_states": 10_000}, "past the limit of 512"),
        ({"model": "lstm"}, "one of auto, stochastic, tt, signed"),
        ({"sketch_size": 10**6}, "past the limit"),
        ({"learning_rate": -1}, "at least 0"),
        ({"estimate": "no"}, "estimate must be true or false"),
        ({"seed": -1}, "seed must be"),
        ({"planner_seconds": 0}, "above 0"),
    ],
)
def test_bad_options_are_refused(tiger_data, options, message):
    with pytest.raises(ValueError, match=message):
        fit(tiger_data, **options)


def test_an_action_that_was_never_taken_is_named():
    with pytest.raises(ValueError, match="'jump' is never taken"):
        fit(Trajectories([0, 0], [0, 0], [1, 1], action_names=["walk", "jump"]))


def test_the_plan_expects_the_gaps_that_the_log_has():
    logs = (missing_readings(logged(TIGER, uniformly(TIGER), 1000, 100, seed)) for seed in range(3))
    values = [fit(Trajectories(**steps), max_epochs=0).episode().value() for steps in logs]
    shown = np.concatenate([0.7 * TIGER.O, np.full((2, 3, 1), 0.3)], axis=2)
    exact = torchwfa.solve(torchwfa.POMDP(TIGER.start, TIGER.T, shown, TIGER.R, discount=0.95), 1)
    # With no gaps it would be 19.4. One log's figure has a standard deviation of 1.
    assert np.mean(values) == pytest.approx(exact.episode().value(), abs=2)


def test_an_action_that_is_logged_only_once_can_be_judged():
    data = torchwfa.sample(torchwfa.tiger(), 1000)
    action = [3, *data.action[1:]]
    rare = torchwfa.Trajectories(action, data.observation, data.reward, lengths=data.lengths)
    estimate = torchwfa.fit(rare, max_epochs=0).estimate
    assert estimate.low < estimate.high
    assert sum(row[3] for row in estimate.coverage.visits) == pytest.approx(1)


def test_a_model_that_wins_the_contest_gets_the_states_that_it_was_denied(monkeypatch, caplog):
    data = torchwfa.sample(torchwfa.gridworld("rooms"), 30_000)
    monkeypatch.setattr("torchwfa.learning.pipeline._STATES_BEFORE_A_CONTEST", 8)
    monkeypatch.setattr("torchwfa.learning.values.from_a_log.model_falls_short", lambda *_: False)
    with caplog.at_level("INFO"):
        agent = torchwfa.fit(data)
    first, second = (record.args[0] for record in caplog.records if record.msg.startswith("Planning on"))
    assert first < second == agent.num_states
    assert agent.choice.winner == "model"
    assert len(agent.estimate.coverage.visits) == agent.num_states


def test_lightning_is_not_imported_where_it_would_not_run():
    code = "import sys, torchwfa as t; t.fit(t.sample(t.tiger(), 1000)); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "torchwfa.learning.judge" in loaded.split()
    assert not {"pytorch_lightning", "pandas", "scipy.stats", "scipy.signal"} & set(loaded.split())
