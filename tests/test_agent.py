import numpy as np
import pytest
import torch
from torch.testing import assert_close

import torchwfa
from torchwfa import POMDP

LISTEN, HEAR_LEFT = torch.tensor([0]), torch.tensor([0])


def test_an_episode_by_name(tiger_agent):
    episode, taken = tiger_agent.episode(), []
    for heard in ("tiger-left", "tiger-right", "tiger-left", "tiger-left"):
        taken.append(episode.act())
        episode.update(taken[-1], heard)
    assert [*taken, episode.act()] == ["listen"] * 4 + ["open-right"]
    assert episode.value() > tiger_agent.episode().value()


def test_a_batch_acts_as_its_episodes_would_alone(tiger_agent):
    state, listen = tiger_agent.reset(4), torch.zeros(4, dtype=torch.int64)
    for heard in ([0, 1, 0, -1], [0, 1, 1, -1]):
        state = tiger_agent.update(state, listen, torch.tensor(heard))
    assert [tiger_agent.actions[a] for a in tiger_agent.act(state)] == [
        "open-right", "open-left", "listen", "listen",
    ]  # fmt: skip


def test_update_leaves_its_argument_alone_and_ignores_the_reward(tiger_agent):
    state = tiger_agent.reset(1)
    moved = tiger_agent.update(state, LISTEN, HEAR_LEFT)
    assert torch.equal(state, tiger_agent.reset(1))
    assert torch.equal(moved, tiger_agent.update(state, LISTEN, HEAR_LEFT, torch.tensor([-100.0])))


def test_an_impossible_observation_is_trusted_over_the_past():
    stay, shown = np.repeat(np.eye(2)[:, None], 2, axis=1), np.repeat(np.eye(2, 3)[:, None], 2, axis=1)
    episode = torchwfa.solve(POMDP([1, 0], stay, shown, np.eye(2), discount=0.5)).episode()
    assert episode.act() == "0"
    episode.update(0, True)
    assert episode.act() == "1"
    episode.update("1", "2")  # no state ever shows this
    assert episode.act() == "1"
    assert np.isfinite(episode.value())


def test_an_unknown_observation_warns_and_counts_as_missing(tiger_agent):
    episode = tiger_agent.episode()
    with pytest.warns(UserWarning, match="unknown observation 'roar'"):
        episode.update("listen", "roar")
    assert episode.value() == pytest.approx(tiger_agent.episode().value())
    with pytest.raises(ValueError, match="unknown action 'run'; the actions are listen"):
        episode.update("run", "tiger-left")


def test_its_automaton_is_the_lemmas(tiger_agent):
    assert_close(tiger_agent.wfa.state_dict(), torchwfa.tiger().to_wfa().state_dict())


@pytest.mark.parametrize(
    ("action", "observation", "message"),
    [
        ([3], [0], "action 3 is out of range"),
        ([-1], [0], "action -1 is out of range"),
        ([0], [2], "observation 2 is out of range"),
        ([0], [-2], "observation -2 is out of range"),
        ([0], [0.5], "must hold integers"),
        ([0, 0], [0], r"action must have shape \[1\]"),
    ],
)
def test_bad_steps_are_refused(tiger_agent, action, observation, message):
    with pytest.raises(ValueError, match=message):
        tiger_agent.update(tiger_agent.reset(1), torch.tensor(action), torch.tensor(observation))


def test_a_foreign_state_is_refused(tiger_agent):
    with pytest.raises(ValueError, match="what this agent's reset"):
        tiger_agent.act(torch.ones(1, 5))
