import numpy as np
import pytest
import torch
from oracles import TIGER_OPTIMUM, bayes, expectimax, random_pomdp, uniform_q

import torchwfa
from torchwfa import POMDP, Simulator, evaluate, solve


def start_value(agent):
    return agent.value(agent.reset(1)).item()


def test_tiger_reaches_its_known_optimum(tiger_agent):
    assert start_value(tiger_agent) == pytest.approx(TIGER_OPTIMUM, abs=2e-3)


@pytest.mark.parametrize("seed", range(5))
def test_point_based_values_against_expectimax(seed):
    pomdp, depth = random_pomdp(seed, discount=0.3, sharpness=3), 7
    tail = np.abs(pomdp.R).max() * 0.3**depth / (1 - 0.3)
    assert start_value(solve(pomdp, 1)) == pytest.approx(
        expectimax(pomdp, pomdp.start, depth), abs=tail + 1e-4
    )


@pytest.mark.parametrize("seed", range(3))
def test_a_visible_state_gives_the_mdps_value(seed):
    base = random_pomdp(seed, states=5, actions=3, sharpness=3)
    pomdp = POMDP(np.eye(5)[0], base.T, np.repeat(np.eye(5)[:, None], 3, axis=1), base.R, discount=0.9)
    values = np.zeros(5)
    for _ in range(500):
        values = (pomdp.R + 0.9 * pomdp.T @ values).max(axis=1)
    assert start_value(solve(pomdp, 1)) == pytest.approx(values[0], abs=1e-3)


@pytest.mark.parametrize("seed", range(3))
def test_greedy_acts_on_the_uniform_policys_q(seed):
    pomdp, rng = random_pomdp(seed, states=4, actions=3, sharpness=3), np.random.default_rng(seed)
    agent, q = solve(pomdp, planner="greedy"), uniform_q(pomdp)
    state, belief = agent.reset(1), pomdp.start
    for action, observation in rng.integers((3, 2), size=(20, 2)):
        assert agent.act(state).item() == (belief @ q).argmax()
        assert agent.value(state).item() == pytest.approx((belief @ q).max())
        state = agent.update(state, torch.tensor([action]), torch.tensor([observation]))
        belief = bayes(pomdp, belief, action, observation)
        belief /= belief.sum()


def test_evaluate_agrees_with_the_rewards_that_a_simulation_pays():
    pomdp = random_pomdp(1, states=4, sharpness=3)
    agent, simulator, episodes = solve(pomdp, 1), Simulator(pomdp, seed=7), 20_000
    simulator.reset(episodes)
    state, returns = agent.reset(episodes), np.zeros(episodes)
    for t in range(100):
        action = agent.act(state)
        observation, reward, _ = simulator.step(action)
        returns += 0.9**t * reward
        state = agent.update(state, action, torch.from_numpy(observation))
    result = evaluate(agent, pomdp, episodes=episodes)
    assert result.mean == pytest.approx(returns.mean(), abs=5 * returns.std() / episodes**0.5)
    assert result.mean == pytest.approx(start_value(agent), abs=4 * result.stderr + 0.01)
    assert result.random == pytest.approx(pomdp.start @ uniform_q(pomdp).mean(axis=1))


def test_the_standard_error_matches_the_spread_between_seeds(tiger_agent):
    results = [evaluate(tiger_agent, torchwfa.tiger(), episodes=100, seed=seed) for seed in range(30)]
    means, errors, _ = np.array(results).T
    assert means.std(ddof=1) == pytest.approx(errors.mean(), rel=0.35)


def test_evaluate_matches_names_not_indices(tiger_agent):
    tiger = torchwfa.tiger()
    reordered = POMDP(
        tiger.start, tiger.T[:, ::-1], tiger.O[:, ::-1, ::-1], tiger.R[:, ::-1],
        actions=tiger.actions[::-1], observations=tiger.observations[::-1],
    )  # fmt: skip
    assert evaluate(tiger_agent, reordered).mean == pytest.approx(TIGER_OPTIMUM, abs=0.4)
    with pytest.raises(ValueError, match="action 'listen' that this environment lacks"):
        evaluate(tiger_agent, random_pomdp(0))


def test_with_no_time_the_plan_is_still_the_greedy_one():
    pomdp = random_pomdp(0, states=20, actions=4, observations=5)
    assert start_value(solve(pomdp, seconds=1e-9)) >= (pomdp.start @ uniform_q(pomdp)).max() - 1e-9


def test_a_discount_of_zero_takes_the_best_reward():
    assert start_value(solve(torchwfa.tiger(), gamma=0)) == pytest.approx(-1)


@pytest.mark.parametrize(
    ("discount", "options", "message"),
    [
        (None, {}, "no discount; pass gamma"),
        (1.0, {}, "discount below 1"),
        (0.9, {"seconds": 0}, "above 0"),
        (0.9, {"planner": "sarsop"}, "one of point_based, greedy"),
    ],
)
def test_bad_options_are_refused(discount, options, message):
    with pytest.raises(ValueError, match=message):
        solve(random_pomdp(0, discount=discount), **options)
