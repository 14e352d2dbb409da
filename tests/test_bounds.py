"""The planner's bounds, and its pessimism."""

import numpy as np
import pytest
from oracles import TIGER_OPTIMUM, expectimax, random_pomdp

import torchwfa
from torchwfa import POMDP, solve
from torchwfa.planning.bounds import LowerBound, UpperBound
from torchwfa.planning.informed import informed_values, qmdp
from torchwfa.planning.pessimism import pessimism_penalty


def test_tigers_bounds_meet_at_its_optimum_and_are_stored(tiger_agent, tmp_path):
    assert tiger_agent.bounds == pytest.approx([TIGER_OPTIMUM] * 2, abs=3e-3)
    tiger_agent.save(tmp_path / "agent.pt")
    assert torchwfa.load(tmp_path / "agent.pt").bounds == tiger_agent.bounds


@pytest.mark.parametrize("seed", range(6))
def test_at_every_moment_the_bounds_enclose_the_optimum_everywhere(seed):
    pomdp, depth = random_pomdp(seed, discount=0.3, sharpness=3), 6
    tail, rng = np.abs(pomdp.R).max() * 0.3**depth / 0.7, np.random.default_rng(seed)
    beliefs = [pomdp.start, *np.eye(3)[:1], *rng.dirichlet([0.5] * 3, size=2)]
    optima = [expectimax(pomdp, belief, depth) for belief in beliefs]
    lower = LowerBound(pomdp._operators, 0.3)
    upper = UpperBound(pomdp._operators, lower)
    for _ in range(100):
        for belief, optimum in zip(beliefs, optima, strict=True):
            assert lower.at(belief) - tail <= optimum <= upper.at(belief) + tail
        upper.tighten(pomdp.start, 0.0)
    assert upper.at(pomdp.start) - lower.at(pomdp.start) < 1e-4


@pytest.mark.parametrize("seed", range(4))
def test_the_upper_bound_stays_above_good_plans_over_a_long_horizon(seed):
    operators = (pomdp := random_pomdp(seed, states=4, actions=3, sharpness=3, discount=0.95))._operators
    upper = UpperBound(operators, LowerBound(operators, 0.95))
    for _ in range(400):
        upper.tighten(pomdp.start, 0.0)
    for belief in [pomdp.start, *np.eye(4)]:
        assert (
            upper.at(belief)
            >= solve(POMDP(belief, pomdp.T, pomdp.O, pomdp.R), 0.05, gamma=0.95).bounds.lower - 1e-9
        )


def test_tigers_informed_values_in_closed_form():
    tiger = torchwfa.tiger()._operators
    assert qmdp(tiger, 0.95)[:, 0] == pytest.approx([189, 90, 200])
    # Told the state one step late, an agent listens and opens by turns.
    *_, informed = informed_values(tiger, 0.95)
    assert informed[0] == pytest.approx([(-1 + 0.95 * 10) / (1 - 0.95**2)] * 2, abs=0.05)


def test_a_large_offset_in_the_rewards_only_shifts_the_value():
    tiger = torchwfa.tiger()
    agent = solve(POMDP(tiger.start, tiger.T, tiger.O, tiger.R + 1e7, discount=0.95))
    assert agent.bounds == pytest.approx([TIGER_OPTIMUM + 2e8] * 2, abs=0.02)


def test_pessimism_costs_most_where_the_data_is_thinnest():
    operators = random_pomdp(0)._operators
    cuts = [pessimism_penalty(operators, np.full((3, 2), n), 0.9) for n in (0, 10, 1000, 1e12)]
    assert (np.diff(cuts, axis=0) < 0).all()
    assert cuts[-1] == pytest.approx(0, abs=1e-5)


def test_one_lucky_try_does_not_outweigh_a_sure_thing():
    action, reward = np.zeros(2000, dtype=int), np.ones(2000)
    action[1000:1100], reward[1000:1100] = 1, -1
    action[500], reward[500] = 2, 1.2
    data = torchwfa.Trajectories(action, [0] * 2000, reward, lengths=np.full(200, 10))
    assert torchwfa.fit(data, num_states=1, max_epochs=0).episode().act() == "0"
