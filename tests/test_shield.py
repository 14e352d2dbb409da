"""A fitted agent keeps to what its log supports, wherever it goes."""

import itertools

import logged_worlds as worlds
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from test_exports import runner

import torchwfa
from torchwfa.data.series import streaks
from torchwfa.data.support import deadlines, ranges, shunned


def fit(world, **options):
    return torchwfa.fit(worlds.log_of(world, 0), world.gamma, max_epochs=0, estimate=False, **options)


@pytest.fixture(scope="module")
def timed():
    return fit(worlds.Fatigue())


@pytest.fixture(scope="module")
def barred():
    return fit(worlds.Rulebook())


@given(st.lists(st.lists(st.booleans(), min_size=1), min_size=1))
def test_streaks_begin_again_with_each_episode(episodes):
    counted = [itertools.accumulate(flags, lambda run, flag: (run + 1) * flag) for flags in episodes]
    found = streaks(np.concatenate(episodes), np.array(list(map(len, episodes))))
    assert found.tolist() == list(itertools.chain(*counted))


@pytest.mark.parametrize("seed", range(5))
def test_chance_alone_rules_nothing_out(seed):
    rng = np.random.default_rng(seed)
    action, raw = rng.choice(3, 2000, p=[0.6, 0.39, 0.01]), rng.normal(size=2000)
    assert not shunned(rng.integers(200, size=2000), 200, action, 3).any()
    assert np.isinf(ranges(raw, action, 3)).all()
    assert not deadlines(torchwfa.Trajectories(action, 0 * action, raw), 0.95)


def test_a_threshold_is_found_between_the_readings_on_either_side():
    raw = np.arange(100.0)
    assert ranges(raw, (raw > 89) * 1, 2).tolist() == [[-np.inf, 89.5], [89.5, np.inf]]


def test_an_answer_that_was_never_given_is_not_tried(barred):
    assert [barred.episode(reading).act() for reading in "012"] == ["0", "1", "2"]
    bold = fit(worlds.Rulebook(), shield=False)
    assert [bold.episode(reading).act() for reading in "012"] != ["0", "1", "2"]


def test_a_short_log_gives_a_policy_that_repairs():
    world = worlds.LittleWear()
    assert worlds.worth(world, worlds.driven(fit(world)))[0] > 1.1 * worlds.worth(world, world.behaviour)[0]


def test_what_the_crew_does_now_and_then_is_done(timed):
    world = worlds.Fatigue()
    assert worlds.worth(world, worlds.driven(timed))[0] > worlds.worth(world, world.behaviour)[0]


def test_a_uniform_log_needs_no_shield(tiger_agent):
    assert type(tiger_agent) is torchwfa.Agent


@pytest.mark.parametrize("name", ["barred", "timed"])
def test_it_survives_saving_and_both_json_files(name, request, tmp_path):
    request.getfixturevalue(name).save(tmp_path / "agent.pt")
    agent, rng = torchwfa.load(tmp_path / "agent.pt"), np.random.default_rng(0)
    torchwfa.export(agent, tmp_path, files=["controller.json", "tracker.json"])
    first, *later = rng.choice(agent.observations, 150).tolist()
    episode, policies = agent.episode(first), [runner(kind)(tmp_path) for kind in ("controller", "tracker")]
    advised, taken = [policy.begin([first]) for policy in policies], []
    for reading in later:
        taken.append(episode.act())
        assert advised == taken[-1:] * 2
        episode.update(taken[-1], reading)
        advised = [policy.step([reading]) for policy in policies]
    assert set(taken) == set(agent.actions)


def test_the_page_lists_the_limits(timed, barred, tmp_path):
    for agent, limit in ((timed, "steps without it, at the latest"), (barred, "Never “action 1” if")):
        torchwfa.write_report(agent, tmp_path / "page.html")
        text = (tmp_path / "page.html").read_text("utf-8")
        assert limit in text
        assert "Always “" not in text


def test_a_small_controller_says_that_it_has_none(barred):
    with pytest.warns(UserWarning, match="no shield"):
        torchwfa.fit_controller(barred, 2)
