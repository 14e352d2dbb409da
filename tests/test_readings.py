"""Real-valued readings and visible rewards, from a log to an agent that acts on them."""

import bisect
import math
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torchwfa
from torchwfa import POMDP, Trajectories
from torchwfa.data.bins import Bins, bin_of

GAMMA, HEAT = 0.9, np.array([60.0, 63.0])
# A machine is sound or worn, and is run or repaired. No observation tells which, but what it earns does.
MACHINE = POMDP(
    [1, 0],
    [[[1, 0], [0.9, 0.1]], [[1, 0], [0, 1]]],
    np.ones((2, 2, 1)),
    [[-3, 2], [-3, -2]],
    discount=GAMMA,
    actions=["repair", "run"],
)


def stepped(state, action, rng):
    """The next states, with noisy readings of their heat, some missing; and noisy rewards."""
    reward = MACHINE.R[state, action] + rng.normal(size=len(state))
    state = (rng.random(len(state)) < MACHINE.T[state, action, 1]).astype(int)
    heat = np.where(rng.random(len(state)) < 0.1, np.nan, HEAT[state] + rng.normal(size=len(state)))
    return state, heat, reward


@pytest.fixture(scope="module")
def log():
    rng, state, parts = np.random.default_rng(0), np.zeros(200, dtype=int), []
    for _ in range(40):
        action = (rng.random(200) < 0.8).astype(int)
        state, heat, reward = stepped(state, action, rng)
        columns = {"episode": range(200), "action": np.array(MACHINE.actions)[action], "reward": reward}
        parts.append(pd.DataFrame(columns | {"heat": heat, "gear": rng.choice([3, 10], 200), "lamp": "on"}))
    return pd.concat(parts)


def quick_fit(data, **options):
    return torchwfa.fit(data, GAMMA, max_epochs=0, estimate=False, **options)


@pytest.fixture(scope="module")
def agent(log, tmp_path_factory):
    path = tmp_path_factory.mktemp("agent") / "agent.pt"
    quick_fit(torchwfa.read_log(log, next_observation="heat")).save(path)
    return torchwfa.load(path)


@pytest.fixture(scope="module")
def seeing(log):
    data = torchwfa.read_log(log, next_observation=["heat", "gear", "lamp"], bins=3, sees_rewards=True)
    return quick_fit(data, num_states=3, search=False)


def true_return(start, act, update):
    rng, state, memory, total = np.random.default_rng(1), np.zeros(2000, dtype=int), start, 0.0
    for t in range(60):
        action = np.asarray(act(memory))
        total += GAMMA**t * MACHINE.R[state, action].mean()
        state, heat, reward = stepped(state, action, rng)
        memory = update(memory, action, heat, reward)
    return total


def test_noisy_readings_and_rewards_give_a_policy_as_good_as_the_exact_filters(agent):
    def bayes(worn, action, heat, _):
        prior = action * (worn + 0.1 * (1 - worn))
        ratio = np.exp(np.nan_to_num((heat - HEAT[0]) ** 2 - (heat - HEAT[1]) ** 2) / 2)
        return prior * ratio / (prior * ratio + 1 - prior)

    best = max(
        true_return(np.zeros(2000), lambda worn, limit=limit: (worn < limit) * 1, bayes)
        for limit in (0.3, 0.5, 0.7)
    )
    earned = true_return(
        agent.reset(2000),
        agent.act,
        lambda state, action, heat, _: agent.update(state, action, torch.tensor(heat)),
    )
    blind = torchwfa.solve(MACHINE).bounds.upper
    assert earned - blind > 0.9 * (best - blind) > 2


def test_raw_readings_names_and_indices_agree(agent):
    edges, run = agent.bins["observation"], torch.ones(1, dtype=torch.int64)
    for heat in (45.0, 61, edges[2], 80, math.nan):  # one that is wild would be missing
        index = -1 if math.isnan(heat) else bisect.bisect_right(edges, heat)
        expected = agent.update(agent.reset(), run, torch.tensor([index]))
        for dtype in (torch.float32, torch.float64):
            assert torch.equal(agent.update(agent.reset(), run, torch.tensor([heat], dtype=dtype)), expected)
        assert torch.equal(agent.reset(1, torch.tensor([float(heat)])), agent.reset(1, torch.tensor([index])))
        for reading in (heat, (*agent.observations, None)[index]):
            episode = agent.episode()
            episode.update("run", reading)
            assert episode.value() == float(agent.value(expected))


def test_bad_raw_readings_are_refused(agent):
    with pytest.raises(ValueError, match="give raw readings as floats"):
        agent.reset(1, torch.tensor([61]))
    with pytest.raises(ValueError, match="infinity"):
        agent.reset(1, torch.tensor([math.inf]))
    with pytest.raises(ValueError, match="takes a finite number"):
        agent.episode("hot")


def test_among_raw_readings_a_number_is_its_name_and_a_word_its_index(seeing):
    assert (seeing.sensors, list(seeing.bins)) == (("heat", "gear", "lamp"), ["heat", "reward"])
    start, run, paid = seeing.reset(), torch.tensor([1]), torch.tensor([2.0])
    expected = seeing.update(start, run, torch.tensor([[2, 1, 0]]), paid)
    assert torch.equal(seeing.update(start, run, torch.tensor([[99.0, 10, 0]]), paid), expected)
    episode = seeing.episode()
    episode.update("run", {"heat": 99, "gear": 10, "lamp": "on"}, 2)
    assert episode.value() == float(seeing.value(expected))
    with pytest.warns(UserWarning, match="unknown observation 1.0"):
        seeing.update(start, run, torch.tensor([[99.0, 1, 0]]), paid)


def test_a_reward_that_is_planned_on_must_be_given(seeing):
    with pytest.raises(ValueError, match="pass reward too"):
        seeing.episode().update("run", None)
    with pytest.raises(ValueError, match="must hold numbers"):
        seeing.episode().update("run", None, "plenty")
    episode = seeing.episode()
    episode.update("run", None, math.nan)
    assert math.isfinite(episode.value())


def test_visible_rewards_pay_where_nothing_else_is_informative(log):
    agent = quick_fit(torchwfa.read_log(log.assign(observation=0)), sees_rewards=True)
    assert (agent.sees_rewards, agent.sensors, agent.observations) == (True, (), ("0",))
    # Here the reward shows the state one step late, so it is best to repair after each loss. Then
    # sound = 2 + γ (0.9 sound + 0.1 worn), and worn = −2 + γ (−3 + γ sound).
    best = (2 + 0.1 * GAMMA * (-2 - 3 * GAMMA)) / (1 - 0.9 * GAMMA - 0.1 * GAMMA**3)
    assert torchwfa.evaluate(agent, MACHINE, episodes=5000).mean == pytest.approx(best, abs=0.25)
    assert best > torchwfa.solve(MACHINE).bounds.upper + 2


@given(
    st.lists(st.floats(-1e12, 1e12, allow_subnormal=False), min_size=1, max_size=200),
    st.sampled_from([True, 2, 5, 30]),
)
def test_bins_increase_have_their_own_names_and_none_is_empty(readings, rule):
    edges, names = Bins.fit(np.array(readings), rule)
    assert (np.diff(edges) > 0).all()
    assert len(set(names)) == len(edges) + 1 <= (12 if rule is True else rule)
    found = [bisect.bisect_right(edges, reading) for reading in readings]
    assert bin_of(np.array(readings), edges).tolist() == found
    assert set(found) == set(range(len(names)))


def test_a_rare_fault_gets_a_bin_and_a_wild_reading_spoils_none():
    rng = np.random.default_rng(0)
    readings = np.concatenate([rng.normal(size=9800), rng.normal(10, 1, 199), [1e9]])
    bins = bin_of(readings, Bins.fit(readings, True).edges)
    assert bins[:9800].max() < bins[9800:].min()
    assert np.bincount(bins).max() < 2500


def test_which_columns_are_binned():
    rows = np.arange(120)
    frame = pd.DataFrame(
        {"episode": 0, "action": "a", "reward": 0, "real": rows * 37 % 40 / 8, "whole": rows * 7 % 20}
    )
    frame["few"] = rows % 3 / 2

    def read(bins):
        return torchwfa.read_log(frame, next_observation=["real", "whole", "few"], bins=bins)

    assert list(read(None).bins) == ["real", "few"]
    assert (read(None).bins["few"], read(None).observations[2]) == ((0.25, 0.75), ("0", "0.5", "1"))
    assert list(read(["Whole"]).bins) == ["real", "whole", "few"]
    chosen = read({"real": [1, 2.5], "whole": 2, "few": False})
    assert chosen.bins == {"real": (1, 2.5), "whole": (9.5,)}
    assert chosen.observations[0] == ("below 1", "1 to 2.5", "2.5 or more")
    assert read(chosen.bins).bins.items() >= chosen.bins.items()


def test_arrays_are_binned_on_request():
    seen = [[[0.5, "x"], [None, "y"], [2.5, "x"]]]
    data = Trajectories([[0, 0, 0]], seen, [[0, 1, 0]], bins=[1], sees_rewards=True)
    assert (data.observation.tolist(), data.bins) == (
        [[0, 0], [-1, 1], [1, 0]],
        {"0": (1,), "reward": (0.5,)},
    )


def test_parts_of_a_stream_must_share_their_bins(log):
    sample, other = (torchwfa.read_log(part, next_observation="heat") for part in (log[:2000], log[2000:]))
    sketch = torchwfa.HankelSketch(sample)
    with pytest.raises(ValueError, match=r"bins=sample\.bins"):
        sketch.update(other)
    sketch.update(torchwfa.read_log(log[2000:], next_observation="heat", bins=sample.bins))


def test_the_agent_remembers_what_stands_for_no_reading(tmp_path):
    rng = np.random.default_rng(0)
    heat = np.where(rng.random(600) < 0.1, -999, np.repeat(rng.choice([1.5, 7.5], 60), 10))
    log = pd.DataFrame({"action": rng.integers(2, size=600), "reward": heat > 5, "observation": heat})
    quick_fit(torchwfa.read_log(log, missing=-999)).save(tmp_path / "agent.pt")
    agent = torchwfa.load(tmp_path / "agent.pt")
    gap, unread, low = agent.reset(3, torch.tensor([-999, math.nan, 1.5]))
    assert gap.equal(unread)
    assert not gap.equal(low)
    assert agent.episode(-999).value() == agent.episode(None).value()


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ([f"{n * 37 % 100}.5 C" for n in range(400)], "Remove any unit"),
        ([str(n * 7 % 20) for n in range(399)] + ["1o"], "but also '1o'"),
    ],
)
def test_readings_that_were_hardly_meant_as_categories(cells, message):
    with pytest.warns(UserWarning, match=message):
        torchwfa.read_log(pd.DataFrame({"action": 0, "reward": 0, "observation": cells}))


def test_a_time_that_falls_is_no_reading():
    with pytest.raises(ValueError, match="falls at every step"):
        torchwfa.read_log(pd.DataFrame({"action": 0, "reward": 0, "observation": np.arange(99.5, 0, -1)}))


@pytest.mark.parametrize("word", ["n/a", "None", " NA"])
def test_a_gap_among_numbers_is_typed_as_it_was_logged(word):
    agent = torchwfa.load(Path(__file__).parent / "data" / "format-3" / "binned.pt")
    typed, missing = ({next(iter(agent.bins)): reading} for reading in (word, None))
    first = (own if agent.sensors else next(iter(own.values())) for own in (typed, missing))
    assert np.array_equal(*(agent.episode(own).belief() for own in first))
