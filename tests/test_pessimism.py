"""Plans that keep away from what a log says little about."""

import numpy as np
import pytest
from oracles import random_pomdp, uniform_q

import torchwfa
from torchwfa import POMDP
from torchwfa.planning.pessimism import behaviour_penalty, behaviour_values
from torchwfa.planning.solve import make_agent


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
