import numpy as np
import pytest
from oracles import bayes, random_pomdp

import torchwfa
from torchwfa import POMDP, Simulator


def test_the_simulator_draws_from_the_model():
    pomdp, episodes = random_pomdp(0, states=4, observations=3), 200_000
    simulator = Simulator(pomdp)
    simulator.reset(episodes)
    first, reward, _ = simulator.step(np.zeros(episodes, dtype=int))
    second, _, _ = simulator.step(np.ones(episodes, dtype=int))
    exact = [bayes(pomdp, bayes(pomdp, pomdp.start, 0, i), 1, j).sum() for i in range(3) for j in range(3)]
    assert np.bincount(3 * first + second) / episodes == pytest.approx(exact, abs=0.005)
    assert reward.mean() == pytest.approx(pomdp.start @ pomdp.R[:, 0], abs=0.03)


def test_a_reward_may_depend_on_the_outcome():
    base = random_pomdp(0)
    pomdp = POMDP(base.start, base.T, base.O, lambda s, a, following, seen: 10.0 * seen)
    data = torchwfa.sample(pomdp, 500)
    assert np.array_equal(data.reward, 10 * data.observation)
    assert pomdp.R == pytest.approx(10 * np.einsum("sat,ta->sa", base.T, base.O[..., 1]))


def test_a_sample_has_exactly_the_steps_asked_for_and_follows_its_seed():
    data, again, other = (torchwfa.sample(torchwfa.tiger(), 250, seed=seed) for seed in (1, 1, 2))
    assert data.lengths.tolist() == [100, 100, 50]
    assert np.array_equal(data.observation, again.observation)
    assert not np.array_equal(data.observation, other.observation)


@pytest.mark.parametrize(("action", "message"), [([3], "out of range"), ([0, 0], "one for each episode")])
def test_bad_actions_are_refused(action, message):
    with pytest.raises(ValueError, match=message):
        Simulator(torchwfa.tiger()).step(action)


def test_too_many_steps_are_refused_before_sampling():
    with pytest.raises(ValueError, match="past the limit"):
        torchwfa.sample(torchwfa.tiger(), 10**12)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"start": [0.5, 0.4]}, "start sums to 0.9"),
        ({"start": [1.5, -0.5]}, "none negative"),
        ({"start": [1.0]}, "must have shapes"),
        ({"R": np.full((2, 3), np.nan)}, "not NaN"),
        ({"R": np.zeros(2)}, r"R must have shape \[2, 3\]"),
        ({"discount": 2}, "between 0 and 1"),
        ({"actions": ["a", "b", "a"]}, "both named 'a'"),
    ],
)
def test_a_bad_model_is_refused(change, message):
    tiger = torchwfa.tiger()
    with pytest.raises(ValueError, match=message):
        POMDP(**{"start": tiger.start, "T": tiger.T, "O": tiger.O, "R": tiger.R} | change)
