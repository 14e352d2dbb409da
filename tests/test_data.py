import math

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from torchwfa import Trajectories
from torchwfa.data.encoding import distinct_rows, encode, joined
from torchwfa.data.rewards import RewardLevels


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
    assert (taken.tolist(), seen[:, 0].tolist()) == (data.action.tolist(), data.observation.tolist())
    rewards = alphabet.reward_levels[taken, level] + strings.residuals[strings.mask()]
    assert rewards.numpy() == pytest.approx(data.reward, abs=1e-6)
    assert (strings.first != alphabet.boundary).sum() == len(lengths)


def test_a_rare_disaster_gets_a_level_of_its_own():
    reward = np.append(np.random.default_rng(0).normal(size=10_000), [-1000] * 3)
    action = np.zeros(len(reward), dtype=int)
    levels = RewardLevels.fit(action, reward, 1)
    level = levels.of(action, reward)
    assert (level == level[-1]).sum() == 3
    assert levels.means[0, level[-1]] == pytest.approx(-1000)


SEEN = [[0, 2], [1, -1], [1, 0]]


@pytest.mark.parametrize(
    "data",
    [
        Trajectories([[0, 0], [0]], [SEEN[:2], SEEN[2:]], [[0, 0], [0]]),
        Trajectories([0, 0, 0], SEEN, [0, 0, 0], lengths=[2, 1]),
        Trajectories(
            np.zeros((2, 2)), np.reshape([*SEEN, [9, 9]], (2, 2, 2)), np.zeros((2, 2)), lengths=[2, 1]
        ),
    ],
    ids=["ragged", "flat", "padded"],
)
def test_several_sensors_in_every_layout(data):
    assert (data.sensors, data.observations) == (("0", "1"), (("0", "1"), ("0", "1", "2")))
    assert (data.observation.tolist(), data.first_observation.tolist()) == (SEEN, [[-1, -1]] * 2)


def test_joined_readings_are_digits_and_keep_their_marks():
    data = Trajectories([0] * 4, [*SEEN, [0, 0]], [0] * 4, terminated=[True], first_observations=[[1, 2]])
    with pytest.warns(UserWarning, match="only some of their readings"):
        alphabet, strings = joined(*encode(data))
    assert alphabet.events.observation[strings.symbols[0], 0].tolist() == [
        2,
        7,
        3,
        6,
    ]  # 7: missing; 6: the end
    assert strings.first.tolist() == [[5]]


@pytest.mark.parametrize(("columns", "values"), [(2, 3), (3, 1000), (100, 2)])
def test_distinct_rows_against_numpy(columns, values):
    rows = np.random.default_rng(0).integers(values, size=(200, columns))[np.arange(500) % 200]
    (numbers, examples), (found, inverse) = (
        distinct_rows(rows.T),
        np.unique(rows, axis=0, return_inverse=True),
    )
    assert (numbers.tolist(), rows[examples].tolist()) == (inverse.tolist(), found.tolist())


@pytest.mark.parametrize(
    "seen",
    [["0", -1, "1"], ["0", math.nan, "1"], [0, math.nan, 1], [False, None, True], pd.array(["0", None, "1"])],
)
def test_every_mark_of_a_missing_reading(seen):
    data = Trajectories([0] * 3, seen, [0] * 3, first_observations=[-1])
    assert (data.observations, data.observation.tolist(), *data.first_observation) == (
        ("0", "1"),
        [0, -1, 1],
        -1,
    )


def test_codes_taken_for_indices_are_pointed_out():
    with pytest.warns(UserWarning, match="only 2 of the 90,003 observations occur"):
        Trajectories([0, 0], [10001, 90002], [0, 0])
