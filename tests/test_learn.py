"""Learning by interaction."""

import copy
import itertools
import re
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from test_exports import runner
from toys import Echo, Lock, Scripted

import torchwfa
from torchwfa import Trajectories
from torchwfa.envs.gym_import import opened
from torchwfa.envs.recorder import Recorder
from torchwfa.formats.log import write_log
from torchwfa.learning.interaction import chosen_round, round_ends
from torchwfa.learning.rounds import with_levels
from torchwfa.models.model import Model
from torchwfa.policies.curve import Round
from torchwfa.policies.exploration import EpsilonGreedy, GoalDirected, Uniform, routes
from torchwfa.report.verdict import curve_metrics


@pytest.fixture(scope="module")
def echo():
    calls = []
    agent = torchwfa.learn(lambda: Echo(5, -1, lambda: calls.append(1)), steps=3001, gamma=0.9)
    return agent, len(calls)


def test_it_takes_exactly_its_budget(echo):
    assert echo[1] == 3001


@pytest.mark.parametrize(("cue", "answer"), [(5, "-1"), (6, "0")])
def test_the_first_observation_is_remembered_and_the_end_pays_nothing_more(echo, cue, answer):
    episode = echo[0].episode(cue)
    assert episode.value() == pytest.approx(0.9**3, abs=0.05)
    for _ in range(3):
        episode.update(episode.act(), 7)
    assert episode.act() == answer


def test_the_curve_holds_measured_returns_and_is_stored(echo, tmp_path):
    uniform, *_, last = curve = echo[0].curve
    assert uniform.mean == pytest.approx(0.9**3 / 2, abs=4 * uniform.stderr)
    assert (last.mean, last.states) == (pytest.approx(0.9**3), echo[0].num_states)
    echo[0].save(tmp_path / "agent.pt")
    assert torchwfa.load(tmp_path / "agent.pt").curve == curve


@pytest.mark.usefixtures("hasty")
def test_the_same_seed_gives_the_same_agent_on_any_number_of_threads():
    before, agents = torch.get_num_threads(), []
    for threads in (1, 2):
        torch.set_num_threads(threads)
        agents.append(torchwfa.learn(torchwfa.tiger(), steps=24_000, rounds=2, seed=3))
    torch.set_num_threads(before)
    assert agents[0].curve == agents[1].curve
    assert torchwfa.evaluate(agents[0], torchwfa.tiger()).mean > 19


def test_seeking_goals_opens_a_lock_that_random_play_never_does():
    assert not torchwfa.sample(Lock, 40_000).reward.any()
    agent = torchwfa.learn(Lock, steps=40_000, rounds=7)  # a round finds about two more tumblers
    assert torchwfa.evaluate(agent, Lock, episodes=2).mean == pytest.approx(0.95**11)


def test_routes_discount_by_the_distance():
    ring = np.stack([np.roll(np.eye(7), step, axis=1) for step in (1, -1)])
    assert routes(ring, np.array([0]))[0, :, 2] == pytest.approx([0.95**4, 0.95**2])


@pytest.mark.parametrize("directed", [False, True])
def test_logged_probabilities_are_those_of_the_actions(tiger_agent, directed):
    rng = np.random.default_rng(0)
    recorder = Recorder(torchwfa.tiger(), 100, rng)
    policy = (
        GoalDirected(tiger_agent, np.ones((2, 3)), rng)
        if directed
        else EpsilonGreedy(tiger_agent, 3, (0.2, 0.6), rng)
    )
    recorder.run(policy, 100_000)
    data = recorder.trajectories()
    assert np.bincount(data.action, 1 / data.probability) / data.num_steps == pytest.approx([1] * 3, abs=0.04)


@given(st.integers(400, 10**7), st.none() | st.just(1))
def test_every_round_has_steps_and_some_are_left_to_measure(steps, rounds):
    ends = round_ends(steps, rounds, 200, 100)
    assert (np.diff([0, *ends]) >= 200).all()
    assert 0.8 * steps <= ends[-1] < steps


@pytest.mark.parametrize(
    ("means", "chosen"),
    [([0, 5, 4.9], 2), ([0, 5, 3], 1), ([0, 5, 6, 3], 2), ([9, 1, 1], 2), ([0, 5, None], 2)],
)
def test_the_last_agent_is_kept_unless_an_earlier_is_clearly_better(means, chosen):
    curve = [Round(0, 0, 0, None, None) if mean is None else Round(0, 0, 50, mean, 0.1) for mean in means]
    assert chosen_round(curve) == chosen


@pytest.mark.parametrize("level", [0.0, 19.88])
def test_rounding_is_no_clear_difference(level):
    curve = [Round(0, 0, 50, mean, 0.0) for mean in (-1.0, level + 4e-15, level)]
    assert chosen_round(curve) == 2


def test_an_agent_that_is_worse_than_random_gives_way_to_chance_with_a_warning(tmp_path):
    steps = itertools.count()

    class Worsening(Scripted):
        def step(self, action):
            return 0, float(next(steps) < 200), True, False, {}

    with pytest.warns(UserWarning, match="worse than acting at random: round 1 earned 0"):
        torchwfa.learn(Worsening, steps=400, rounds=1).save(tmp_path / "agent.pt")
    agent = torchwfa.load(tmp_path / "agent.pt")
    assert (agent.choice.winner, agent.episode(0).value()) == (
        "behaviour",
        pytest.approx(agent.curve[0].mean, rel=1e-5),
    )
    torchwfa.export(agent, tmp_path, files=["critic.json"])
    torchwfa.write_report(agent, tmp_path / "report.html")
    exported, episode, taken = runner("critic")(tmp_path), agent.episode(0), []
    for t in range(400):
        taken.append(episode.act())
        assert taken[-1] == (exported.step if t else exported.begin)([0])
        episode.update(taken[-1], 0)
    pairs = Counter(itertools.pairwise(taken))
    assert len(pairs) == len(agent.actions) ** 2
    assert max(pairs.values()) < 1.5 * min(pairs.values())


def test_whole_episodes_are_reported_beside_the_five_values_of_a_round(tmp_path):
    """It pays 1 a step, and ends 50 steps after the cut."""
    script = {time: (0, 1.0, time == 60, False, {}) for time in range(1, 61)}
    agent = torchwfa.learn(
        lambda: Scripted(script=script), steps=4000, gamma=0.5, episode_length=10, rounds=1
    )
    agent.save(tmp_path / "agent.pt")
    for point in (*agent.curve, *torchwfa.load(tmp_path / "agent.pt").curve, copy.deepcopy(agent.curve[-1])):
        steps, states, episodes, _, _ = point
        assert point == pytest.approx((steps, states, episodes, 2 - 0.5**9, 0))
        assert point.whole.mean == 60
    assert curve_metrics(agent)["whole_episodes"]["mean"] == 60


def test_episodes_that_end_before_the_cut_do_not_stand_for_all():
    rng = np.random.default_rng(0)
    with opened(lambda: Scripted(script={2: (0, 1, True, False, {})}), copies=2) as world:
        world._copies[0].script = {}
        earned = Recorder(world, 10, rng).measure(Uniform(2, rng), 200, 1.0)
    assert earned.returns.any()
    assert not len(earned.totals)


def test_a_warm_start_follows_the_rewards_to_their_new_levels():
    model = Model(None, torch.ones(2, 1), torch.tensor([[[0.25, 0.75]]]), None, None)
    moved = with_levels(model, torch.tensor([[0.0, 1.0]]), torch.tensor([[-5.0, 0.0, 1.1]]))
    assert moved.transition.tolist() == [[[0, 0.25, 0.75]]]


@pytest.mark.parametrize(
    ("error", "raised", "at", "has_agent"),
    [
        (KeyboardInterrupt(), KeyboardInterrupt, 2500, True),
        (KeyError("sensor"), RuntimeError, 2500, True),
        (KeyError("sensor"), RuntimeError, 100, False),
    ],
)
def test_a_run_that_stops_keeps_its_work_and_says_where(error, raised, at, has_agent, tmp_path):
    steps = itertools.count(1)

    def fail():
        if next(steps) == at:
            raise error

    with pytest.raises(raised, match=re.escape(str(tmp_path / "log.csv"))) as stop:
        torchwfa.learn(lambda: Echo(on_step=fail), steps=4000, folder=tmp_path)
    assert raised is KeyboardInterrupt or (stop.value.__cause__ is error and f"step {at} " in str(stop.value))
    assert at - 64 <= torchwfa.read_log(tmp_path / "log.csv").num_steps < at
    assert (tmp_path / "agent.pt").exists() == has_agent
    assert (
        not has_agent or torchwfa.evaluate(torchwfa.load(tmp_path / "agent.pt"), Echo, episodes=50).mean > 0.8
    )


@pytest.mark.filterwarnings("ignore:closing the environment raised")
@pytest.mark.parametrize("taken", ["folder/agent.pt", "folder"])
def test_keeping_overwrites_nothing_and_outlasts_a_dead_simulator(taken, tmp_path, monkeypatch):
    class Dead(Scripted):
        def close(self):
            raise OSError("gone")

    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    (tmp_path / taken).parent.mkdir(exist_ok=True)
    (tmp_path / taken).write_text("mine")
    with pytest.raises(ValueError, match=r"reward is nan.*kept in") as stop:
        torchwfa.learn(lambda: Dead(script={3: (0, np.nan, False, False, {})}), folder=tmp_path / "folder")
    assert str(*tmp_path.rglob("torchwfa-*/log.csv")) in str(stop.value)
    assert (tmp_path / taken).read_text() == "mine"


def test_a_policy_that_lasts_longer_than_the_last_is_still_measured():
    rng = np.random.default_rng(0)
    with opened(lambda: Scripted(script={2: (0, 0, True, False, {})})) as world:
        recorder = Recorder(world, 100, rng)
        recorder.run(Uniform(2, rng), 1000)
        for env in world._copies:
            env.script = {2: (0, 1, False, False, {})}
        assert recorder.run(Uniform(2, rng), 1000).tolist() == [1] * 10


def test_a_kept_log_reads_back_whole_and_holds_no_formula(tmp_path):
    data = Trajectories(
        [["=1+1", "-2"], ["a,b"]], [[["x", ""], ["@y", "u"]], [["x", "v"]]], [[0.1, 1 / 3], [2]],
        first_observations=[["@y", "v"], ["", ""]], terminated=[True, False], sensor_names=["p", "q"],
    )  # fmt: skip
    write_log(data, tmp_path / "log.csv")
    back = torchwfa.read_log(tmp_path / "log.csv")
    assert back._names._replace(columns=()) == data._names
    for field in ("action", "observation", "reward", "lengths", "first_observation", "terminated"):
        assert np.array_equal(getattr(back, field), getattr(data, field))
    assert not re.search("(^|,)[=@]", (tmp_path / "log.csv").read_text(), re.MULTILINE)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": 50}, "at least 400"),
        ({"steps": 10**9}, "past the limit"),
        ({"steps": 1000, "rounds": 20}, "rounds is 20, past the limit of 4"),
        ({"model": "signed"}, "needs a stochastic model"),
        ({"gamma": 1.5}, "discount below 1"),
        ({"episode_length": 0}, "episode_length"),
        ({"copies": 0}, "copies"),
    ],
)
def test_bad_options_are_refused_before_any_step(options, message):
    with pytest.raises(ValueError, match=message):
        torchwfa.learn(lambda: Echo(on_step=pytest.fail), **options)
