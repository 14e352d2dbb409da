"""Each export, read back by code that shares nothing with its writer."""

import json
import re
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from oracles import TIGER_OPTIMUM, random_pomdp
from toys import Echo

import torchwfa
from torchwfa import export
from torchwfa.planning.graphs.rollouts import Rollouts
from torchwfa.report import exports

RUNNERS = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "runners.py"))
NASTY = ["<script>", 'a"b', "=1+1", "a b", "a_b", "start", "#: *", "größe\n", "7"]


def runner(name, file=None):
    """The examples' own lines for running this file."""
    return lambda folder: RUNNERS[name[0].upper() + name[1:]](
        json.loads((folder / f"{file or name}.json").read_text())
    )


def read_policy(folder):
    """vectors [n, states], and the rows of the .pg file."""
    lines = (folder / "policy.alpha").read_text().split("\n")
    rows = [line.split() for line in (folder / "policy.pg").read_text().splitlines()]
    assert [row[:2] for row in rows] == [[str(n), action] for n, action in enumerate(lines[:-1:3])]
    return np.array([line.split() for line in lines[1::3]], dtype=float), rows


def graph_return(pomdp, folder):
    """Exactly, by the Bellman equation."""
    vectors, rows = read_policy(folder)
    start, table = int((vectors @ pomdp.start).argmax()), np.array(rows, dtype=int)  # so no successor is "-"
    values = np.full(vectors.shape, np.nan)
    nodes, actions, successors = table[:, 0], table[:, 1], table[:, 2:]
    values[nodes] = 0
    for _ in range(250):
        ahead = np.einsum("tno,not->nt", pomdp.O[:, actions], values[successors])
        values[nodes] = pomdp.R.T[actions] + pomdp.discount * np.einsum(
            "snt,nt->ns", pomdp.T[:, actions], ahead
        )
    return values[start] @ pomdp.start


def quick_fit(data, **options):
    return torchwfa.fit(data, **{"max_epochs": 0, "estimate": False} | options)


@pytest.fixture(scope="module")
def gauges():
    """An agent for two sensors, one real-valued and often missing, and one that reads odd words."""
    rng, shape = np.random.default_rng(0), (100, 30)
    hidden = (rng.random((100, 31)) < 0.1).cumsum(axis=1) % 2
    heat = np.where(rng.random(hidden.shape) < 0.2, np.nan, rng.normal(hidden, 0.7))
    word = np.where(rng.random(hidden.shape) < 0.7, hidden, rng.integers(3, size=hidden.shape))
    seen, action = np.stack([heat.astype(object), np.array(NASTY)[word]], axis=2), rng.integers(2, size=shape)
    data = torchwfa.Trajectories(
        np.array(NASTY)[action], seen[:, 1:], (action == hidden[:, :-1]) * 1.0, first_observations=seen[:, 0],
        sensor_names=NASTY[1:3], bins="auto",
    )  # fmt: skip
    return data, seen


def test_a_greedy_policy_is_judged_by_its_return_and_not_its_vectors(tmp_path):
    """They value random play, at about −600. Acting on them is optimal all the same."""
    export(torchwfa.solve(torchwfa.tiger(), planner="greedy"), tmp_path, files=["policy.pg"])
    assert graph_return(torchwfa.tiger(), tmp_path) == pytest.approx(TIGER_OPTIMUM, abs=1e-3)


def test_tigers_files_are_tiger_and_its_optimal_policy(tiger_agent, tmp_path):
    assert export(tiger_agent, tmp_path) == (tuple(exports.FILES), {})
    pomdp, tiger = torchwfa.read_pomdp(tmp_path / "model.pomdp"), torchwfa.tiger()
    for field in ("start", "T", "O", "R", "discount"):
        assert getattr(pomdp, field) == pytest.approx(getattr(tiger, field), rel=1e-15)
    assert (pomdp.actions, pomdp.observations) == (tiger.actions, tiger.observations)
    assert graph_return(tiger, tmp_path) == pytest.approx(TIGER_OPTIMUM, abs=1e-3)


@pytest.mark.parametrize(("seed", "planner"), [(0, "point_based"), (1, "point_based"), (2, "greedy")])
def test_the_graph_earns_what_the_agent_does(seed, planner, tmp_path):
    pomdp = random_pomdp(seed, states=5, actions=3, observations=3, sharpness=4)
    agent = torchwfa.solve(pomdp, 0.05, planner=planner)
    export(agent, tmp_path)
    simulated, exact = torchwfa.evaluate(agent, pomdp, episodes=3000), graph_return(pomdp, tmp_path)
    assert exact == pytest.approx(simulated.mean, abs=0.005 * abs(exact) + 3 * simulated.stderr)
    stated = json.loads((tmp_path / "controller.json").read_text())["model_return"]
    assert stated["controller"] == pytest.approx(exact, rel=1e-4)


def test_a_learned_model_keeps_its_true_rewards_and_every_probability(tmp_path):
    agent = quick_fit(torchwfa.sample(torchwfa.tiger(), 1000))
    export(agent, tmp_path, files=["model.pomdp"])
    assert [path.name for path in tmp_path.iterdir()] == ["model.pomdp"]
    strings = torch.randint(6, (20, 4))
    read = torchwfa.read_pomdp(tmp_path / "model.pomdp").to_wfa()
    assert torch.allclose(read(strings), agent.wfa(strings), rtol=1e-6)


def test_first_observations_and_ends_become_states(tmp_path):
    agent = quick_fit(torchwfa.sample(Echo, 4000), gamma=0.9)
    export(agent, tmp_path)
    pomdp = torchwfa.read_pomdp(tmp_path / "model.pomdp")
    assert (pomdp.states[-2:], pomdp.observations[-1]) == (("begin", "end"), "end")
    # The cue is paid for at the fourth step, and `begin` is one more.
    assert graph_return(pomdp, tmp_path) == pytest.approx(0.9**4, rel=0.02)
    for name in ("controller", "tracker"):
        policy = runner(name)(tmp_path)
        for cue in "01":
            actions = [policy.begin([cue]), *(policy.step(["2"]) for _ in range(3))]
            assert actions[-1] == cue


@pytest.mark.parametrize(("model", "sees_rewards"), [("tt", False), ("stochastic", False), ("tt", True)])
@pytest.mark.filterwarnings("ignore:steps with only some")
def test_the_manuals_runners_act_as_the_agent_does_on_raw_readings(gauges, model, sees_rewards, tmp_path):
    data, seen = gauges
    agent = quick_fit(data._seeing_rewards() if sees_rewards else data, gamma=0.8, model=model, num_states=2)
    export(agent, tmp_path)
    for name, wanted in (("tracker", 0.999), ("controller", 0.9)):
        policy, same = runner(name)(tmp_path), []
        for readings in seen[:10]:
            rows = [[None if heat != heat else heat, word] for heat, word in readings]
            episode, action = agent.episode(rows[0]), policy.begin(rows[0] + [None] * sees_rewards)
            for t, row in enumerate(rows[1:]):
                same.append(action == episode.act())
                episode.update(action, row, t % 3 > 0)
                action = policy.step(row + [t % 3 > 0] * sees_rewards)
        assert np.mean(same) >= wanted
    # Without the step that `begin` adds, where the first reading matters, the two agree.
    pomdp = torchwfa.read_pomdp(tmp_path / "model.pomdp")
    delay = 0.8 if "begin" in pomdp.states else 1
    assert graph_return(pomdp, tmp_path) / delay == pytest.approx(Rollouts(agent).value, rel=0.01)


def test_any_name_stays_text_and_comes_back(tmp_path):
    plain = random_pomdp(0, actions=len(NASTY), observations=len(NASTY))
    pomdp = torchwfa.POMDP(
        plain.start, plain.T, plain.O, plain.R, discount=0.5, actions=NASTY, observations=NASTY
    )
    export(torchwfa.solve(pomdp, 0.05), tmp_path)
    read = torchwfa.read_pomdp(tmp_path / "model.pomdp")
    assert (list(read.actions), list(read.observations)) == (NASTY, NASTY)
    assert read.O == pytest.approx(pomdp.O)
    # pomdp-solve's own words: a letter, then letters, digits, "_" and "-".
    (words,) = re.findall("^actions: (.*)", (tmp_path / "model.pomdp").read_text("ascii"), flags=re.MULTILINE)
    assert all(re.fullmatch(r"[A-Za-z][\w-]*", word) and word != "start" for word in words.split())
    for name in ("controller.json", "tracker.json"):
        text = (tmp_path / name).read_text("ascii")
        assert json.loads(text)["actions"] == NASTY
        assert "<" not in text


def test_a_small_controller_leaves_as_its_own_table(tiger_agent, tmp_path):
    controller = torchwfa.fit_controller(tiger_agent, 3)
    with pytest.warns(UserWarning, match="tracker.json was not written"):
        export(controller, tmp_path)
    assert graph_return(torchwfa.tiger(), tmp_path) == pytest.approx(controller.episode().value(), abs=1e-3)
    assert controller.episode().value() < 0.9 * TIGER_OPTIMUM


def test_a_table_that_falls_short_is_not_written(tiger_agent, tmp_path):
    written, skipped = exports.write_exports(Rollouts(tiger_agent), tmp_path, exports.Effort(1000, 1))
    assert "not within 1%" in skipped["controller.json"] == skipped["policy.pg"]
    assert sorted(path.name for path in tmp_path.iterdir()) == sorted(written)
    assert "tracker.json" in written


def test_vectors_written_alone_remove_a_graph_that_no_longer_fits(tiger_agent, tmp_path):
    export(tiger_agent, tmp_path)
    exports.write_exports(Rollouts(tiger_agent), tmp_path, exports.Effort(1000, 1))
    assert not (tmp_path / "policy.pg").exists()


def test_too_many_sensors_for_a_table_leave_the_tracker(tmp_path):
    data = torchwfa.sample(torchwfa.with_noise(torchwfa.tiger(), 30), 2000)
    agent = quick_fit(data, num_states=2, search=False, planner="greedy")
    with pytest.warns(UserWarning, match="past the limit"):
        assert "tracker.json" in export(agent, tmp_path).written
    with pytest.raises(ValueError, match=r"controller\.json was not written: .*combinations of readings"):
        export(agent, tmp_path, files=["controller.json"])


def test_refusals(tiger_data, tiger_agent, tmp_path):
    with pytest.raises(ValueError, match=r"signed model.*model=stochastic"):
        export(quick_fit(tiger_data, model="signed", planner="greedy"), tmp_path)
    with pytest.raises(ValueError, match=r"one of controller\.json"):
        export(tiger_agent, tmp_path, files=["model.txt"])
    with pytest.raises(ValueError, match="must be an Agent"):
        export("agent.pt", tmp_path)
    assert not list(tmp_path.iterdir())


def test_the_runners_take_nan_as_missing():
    sensors = [{"readings": ["low", "high"], "edges": [1.5]}]
    assert [RUNNERS["column"](sensors, [own]) for own in (1, 2, None, np.nan)] == [0, 1, 2, 2]
