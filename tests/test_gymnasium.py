"""Gymnasium, in both directions."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env
from toys import CASES, Echo, Scripted

import torchwfa

NESTED = spaces.Dict(
    door=spaces.Discrete(2, start=-1),
    panel=spaces.Tuple((spaces.MultiBinary(2), spaces.MultiDiscrete([[2], [3]], start=[[5], [0]]))),
)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Tiger", {}),
        ("Gridworld", {"maze": "ring"}),
        ("PocMan", {}),
        ("POMDP", {"path": CASES / "crlf.pomdp"}),
    ],
)
def test_our_environments_pass_gymnasiums_checker(name, options):
    check_env(gymnasium.make(f"torchwfa/{name}-v0", **options).unwrapped)


def test_tiger_through_gymnasium_is_tiger():
    data = torchwfa.sample("torchwfa/Tiger-v0", 30_000)
    listened_twice = (data.action[1:] == 0) & (data.action[:-1] == 0)
    agree = (data.observation[1:] == data.observation[:-1])[listened_twice]
    assert agree.mean() == pytest.approx(0.85**2 + 0.15**2, abs=0.03)
    assert data.reward.mean() == pytest.approx(-91 / 3, abs=1)
    assert set(data.first_observation) == {2}


def test_readings_and_actions_are_named_by_their_values():
    data = torchwfa.sample(lambda: Echo(first_cue=-3, first_action=7), 300)
    assert (data.observations, data.actions) == (("-3", "-2", "-1"), ("7", "8"))
    ends = data.lengths.cumsum()[data.terminated] - 1
    assert np.array_equal(data.reward[ends], data.action[ends] == data.first_observation[data.terminated])


def test_a_nested_space_has_a_sensor_for_each_number():
    shown = {"door": 0, "panel": (np.array([1, 0], np.int8), np.array([[5], [2]]))}
    data = torchwfa.sample(lambda: Scripted(NESTED, shown), 5)
    assert data.sensors == ("door", "panel.0.0", "panel.0.1", "panel.1.0.0", "panel.1.1.0")
    readings = [names[index] for names, index in zip(data.observations, data.observation[0], strict=True)]
    assert readings == ["0", "1", "0", "5", "2"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "space", [NESTED, NESTED["panel"], spaces.MultiBinary([2, 2]), NESTED["door"]], ids=str
)
def test_an_episode_takes_the_environments_own_observations(space):
    space.seed(0)
    shown = space.sample()
    data = torchwfa.sample(lambda: Scripted(space, shown), 400)
    agent = torchwfa.fit(data, max_epochs=0, num_states=1, search=False, planner="greedy")
    assert agent.episode()._index(shown)[0].tolist() == data.observation[0].tolist()


@pytest.mark.parametrize(("flags", "terminated"), [((1, 0), True), ((0, 1), False), ((1, 1), True)])
def test_termination_is_told_from_truncation(flags, terminated):
    data = torchwfa.sample(lambda: Scripted(script={3: (0, 0, *flags, {})}), 30)
    assert data.lengths.tolist() == [3] * 10
    assert set(data.terminated) == {terminated}


def test_the_seed_fixes_the_log_and_the_copies_differ():
    data, again, other = (torchwfa.sample(Echo, 8000, seed=seed) for seed in (1, 1, 2))
    assert np.array_equal(data.first_observation, again.first_observation)
    assert not np.array_equal(data.first_observation[:64], other.first_observation[:64])
    assert 0.3 < data.first_observation[:64].mean() < 0.7
    assert not np.array_equal(data.first_observation[:64], data.first_observation[64:128])


def test_one_environment_handed_back_again_is_not_stepped_in_parallel():
    env = Echo()
    assert set(torchwfa.sample(lambda: env, 4000).lengths) == {4}


def test_copies_are_closed_but_not_the_users_own():
    made, own = [], Echo()
    torchwfa.sample(lambda: made.append(Echo()) or made[-1], 1000)
    torchwfa.sample(own, 10)
    assert ({env.closed for env in made}, own.closed) == ({True}, False)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (lambda: Scripted(spaces.Box(0, 1, (84, 84))), "7,056, past the limit"),
        ("MountainCarContinuous-v0", "action space is a Box.*DiscretizeAction"),
        (
            lambda: Scripted(spaces.Dict(note=spaces.Text(3))),
            "part 'note' .* is a Text.*TransformObservation",
        ),
        (lambda: Scripted(spaces.Discrete(10**9)), "past the limit"),
        (lambda: Scripted(spaces.MultiBinary(300)), "sensors is 300, past the limit"),
        (lambda: gymnasium.make_vec("FrozenLake-v1", 2), "got SyncVectorEnv"),
        ("Absent-v0", "cannot make 'Absent-v0'"),
        (3, "got int"),
    ],
)
def test_what_cannot_be_learned_is_refused_by_name(source, message):
    with pytest.raises(ValueError, match=message):
        torchwfa.learn(source)


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ((2, 0, False, False, {}), "observation 2 is outside"),
        ((-1, 0, False, False, {}), "observation -1 is outside"),
        ((0.5, 0, False, False, {}), "observation 0.5 is outside"),
        ((None, 0, False, False, {}), "observation None is outside"),
        (([0, 1], 0, False, False, {}), r"observation \[0, 1\] is outside"),
        ((0, np.nan, False, False, {}), "reward is nan"),
        ((0, None, False, False, {}), "reward is None"),
        ((0, 0, False, {}), "step returns"),
    ],
)
def test_a_bad_step_is_named(result, message):
    with pytest.raises(ValueError, match=rf"at step 13 of the run \(step 4 of its episode\).*{message}"):
        torchwfa.sample(lambda: Scripted(script={4: result}), 400)


def test_evaluate_takes_gymnasium_and_stops_where_it_truncates():
    env = Scripted(
        script={1: (0, 1, False, False, {}), 2: (0, 1, False, True, {}), 3: (0, 9, False, False, {})}
    )
    agent = torchwfa.solve(torchwfa.POMDP([1], [[[1], [1]]], [[[1], [1]]], [[0, 0]]), gamma=0.5)
    assert torchwfa.evaluate(agent, env, episodes=3) == (1.5, 0, 1.5)


def test_a_render_mode_is_taken_and_nothing_is_drawn():
    assert gymnasium.make("torchwfa/Gridworld-v0", render_mode=None).render_mode is None
    with pytest.warns(UserWarning, match="draws nothing"):
        assert gymnasium.make("torchwfa/Tiger-v0", render_mode="rgb_array").render_mode is None


def test_one_episode_takes_the_steps_of_a_batch_of_one():
    maze, actions = torchwfa.gridworld("rooms"), np.random.default_rng(0).integers(4, size=(2000, 1))
    batch, alone = (maze._begin(1, np.random.default_rng(1), False) for _ in range(2))
    for action in actions:
        assert alone.step_alone(action.item()) == tuple(field.item() for field in batch.step(action))
