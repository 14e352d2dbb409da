import math

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from torchwfa import Trajectories, read_log
from torchwfa.data.encoding import distinct_rows, encode, joined
from torchwfa.data.rewards import RewardLevels
from torchwfa.data.selection import concatenated, selected
from torchwfa.data.series import discounted_sums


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
    taken, level, seen, *_ = (field[strings.symbols[strings.mask()]] for field in alphabet.events)
    assert (taken.tolist(), seen[:, 0].tolist()) == (data.action.tolist(), data.observation.tolist())
    rewards = alphabet.reward_levels[taken, level] + strings.residuals[strings.mask()]
    assert rewards.numpy() == pytest.approx(data.reward, abs=1e-6)
    assert (~strings.midway).sum() == len(lengths)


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
    events = alphabet.events.take(strings.symbols[0])
    assert events.readings[~events.missing].tolist() == [2, 3]
    assert events.missing[:, 0].tolist() == [False, True, False, True]
    assert events.ends.tolist() == [False, False, False, True]
    assert [field.tolist() for field in strings.first] == [[[5]], [[False]], [False]]


def test_raw_readings_stay_beside_their_bins():
    heat, before = [1.25, math.nan, 3.5, 0.75], [2.5, math.nan]
    seen, first = (np.column_stack([numbers, np.ones(len(numbers))]) for numbers in (heat, before))
    data = Trajectories(
        [0] * 4,
        seen,
        [0] * 4,
        lengths=[3, 1],
        first_observations=first,
        sensor_names=["heat", "lamp"],
        bins=[2],
    )
    assert data.observation[:, 0].tolist() == [0, -1, 1, 0]
    np.testing.assert_equal((data.raw, data.first_raw), ({"heat": heat}, {"heat": before}))
    again = concatenated([selected(data, np.arange(4) == 3), selected(data, np.arange(4) < 3)])
    np.testing.assert_equal(
        (again.raw, again.first_raw), ({"heat": np.roll(heat, 1)}, {"heat": before[::-1]})
    )


def test_a_logs_raw_readings_follow_its_steps():
    rows = {"episode": [1, 0, 0, 0, 1], "step": [1, 2, 0, 1, 0], "observation": [0.5, 1.5, 2.5, 0.25, 4.5]}
    data = read_log(pd.DataFrame(rows).assign(action="run", reward=0))
    np.testing.assert_equal(data.first_raw, {"observation": [2.5, 4.5]})
    np.testing.assert_equal(data.raw, {"observation": [0.25, 1.5, math.nan, 0.5, math.nan]})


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


@pytest.mark.parametrize("discount", [0, 0.9, 1])
def test_discounted_sums_against_their_definition(discount):
    values, stop = np.random.default_rng(0).normal(size=(37, 2)), np.repeat([5, 6, 37], [5, 1, 31])
    for stops, ends in (None, np.full(37, 37)), (stop, stop):
        exact = [discount ** np.arange(end - t) @ values[t:end] for t, end in enumerate(ends)]
        assert discounted_sums(values, discount, stops) == pytest.approx(np.array(exact))
