import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from torchwfa import Trajectories
from torchwfa.data.rewards import reward_levels
from torchwfa.data.strings import encode


@pytest.mark.parametrize(
    "data",
    [
        Trajectories([[0, 1, 1], [1]], [[1, -1, 0], [1]], [[1, 2, 3], [4]]),
        Trajectories([0, 1, 1, 1], [1, -1, 0, 1], [1, 2, 3, 4], lengths=[3, 1]),
        Trajectories(
            torch.tensor([[0, 1, 1], [1, -9, -9]]),
            torch.tensor([[1, -1, 0], [1, 99, 99]]),
            torch.tensor([[1, 2, 3], [4, math.nan, math.nan]]),
            lengths=torch.tensor([3, 1]),
        ),
        Trajectories([["0", "1", "1"], ["1"]], [["1", None, "0"], ["1"]], [[1, 2, 3], [4]]),
    ],
    ids=["ragged", "flat", "padded", "names"],
)
def test_every_layout_gives_the_same_steps(data):
    assert (data.actions, data.observations, data.lengths.tolist()) == (("0", "1"), ("0", "1"), [3, 1])
    assert (data.action.tolist(), data.observation.tolist()) == ([0, 1, 1, 1], [1, -1, 0, 1])
    assert data.reward.tolist() == [1, 2, 3, 4]


def test_names_sort_numbers_by_value():
    assert Trajectories(["b", "10", "2", "a"], [0] * 4, [0] * 4).actions == ("2", "10", "a", "b")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rewards": [[0, 0], [0, math.nan]]}, "episode 1, step 1: the reward is NaN"),
        ({"rewards": [[0, 0]]}, "rewards and actions differ in shape"),
        ({"actions": [[0, -1], [0, 0]]}, "episode 0, step 1: the action is missing"),
        ({"actions": [], "observations": [], "rewards": []}, "no steps to learn from"),
        ({"observations": [[0.5, 0], [0, 0]]}, "into bins"),
        ({"observations": [[0, 10**9], [0, 0]]}, "out of range"),
        ({"observation_names": ["only"]}, "out of range"),
        ({"probabilities": [[1, 1], [0, 1]]}, "episode 1, step 0: the probability"),
        ({"terminated": [True]}, "one per episode"),
        ({"lengths": [2, 3]}, "lengths does not fit"),
        ({"lengths": [2, 0]}, "episode 1 has no steps"),
    ],
)
def test_bad_arrays_are_refused(change, message):
    good = {"actions": [[0, 1], [1, 0]], "observations": [[0, 1], [1, 0]], "rewards": [[0, 0], [0, 0]]}
    with pytest.raises(ValueError, match=message):
        Trajectories(**good | change)


@given(st.lists(st.integers(1, 700), min_size=1, max_size=8), st.integers(0, 99))
def test_strings_hold_every_step_in_order(lengths, seed):
    rng, steps = np.random.default_rng(seed), sum(lengths)
    action = np.arange(steps) % 2
    data = Trajectories(action, rng.integers(3, size=steps), rng.normal(size=steps), lengths=lengths)
    alphabet, strings = encode(data)
    taken, seen, level = (field[strings.symbols[strings.mask()]] for field in alphabet.events)
    assert (taken.tolist(), seen.tolist()) == (data.action.tolist(), data.observation.tolist())
    rewards = alphabet.reward_levels[taken, level] + strings.residuals[strings.mask()]
    assert rewards.numpy() == pytest.approx(data.reward, abs=1e-6)
    assert (strings.starts == alphabet.num_observations).sum() == len(lengths)


def test_a_rare_disaster_gets_a_level_of_its_own():
    reward = np.append(np.random.default_rng(0).normal(size=10_000), [-1000] * 3)
    level, means = reward_levels(np.zeros(len(reward), dtype=int), reward, 1)
    assert (level == level[-1]).sum() == 3
    assert means[0, level[-1]] == pytest.approx(-1000)
