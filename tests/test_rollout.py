"""Any policy, in a simulator or in a model."""

import dataclasses

import numpy as np
import pytest
import torch
from oracles import cue_game, random_pomdp

import torchwfa
from torchwfa import Policy, evaluate
from torchwfa.envs.rollout import discounted_returns, rollout
from torchwfa.models.model import Model


class Reflex:
    """Its action is the last observation, and 0 at first."""

    def reset(self, batch_size, observation=None):
        return torch.zeros(batch_size, dtype=torch.long)

    def act(self, state):
        return state

    def update(self, state, action, observation, reward=None):
        assert reward is None
        return observation


def reflex_value(pomdp, gamma):
    """The chain on pairs of a state and the next action."""
    M = np.einsum("sat,tao->sato", pomdp.T, pomdp.O).reshape(pomdp.R.size, -1)
    return (
        pomdp.start
        @ np.linalg.solve(np.eye(len(M)) - gamma * M, pomdp.R.ravel()).reshape(pomdp.R.shape)[:, 0]
    )


@pytest.mark.parametrize("seed", range(3))
def test_a_users_policy_earns_its_exact_value_in_a_simulator_and_in_its_model(seed):
    pomdp = random_pomdp(seed, states=3, actions=2, observations=2, discount=0.8)
    measured = evaluate(Reflex(), pomdp)
    assert measured.mean == pytest.approx(reflex_value(pomdp, 0.8), abs=4 * measured.stderr)
    # To end one time in ten is a further discount.
    model = Model.of(pomdp._operators)
    model = dataclasses.replace(model, termination=0.9 * model.termination)
    returns = discounted_returns(
        rollout(model, Reflex(), episodes=4000, horizon=40, rng=np.random.default_rng(0)), 0.8
    )
    assert returns.mean() == pytest.approx(reflex_value(pomdp, 0.72), abs=4 * returns.std() / 4000**0.5)


def test_a_learned_model_opens_and_ends_as_its_log_does():
    agent = torchwfa.fit(cue_game(1000), 0.9, max_epochs=0, estimate=False)
    moments = list(rollout(agent._model, agent, episodes=500, horizon=3, rng=np.random.default_rng(0)))
    assert np.mean([agent.observations[seen].startswith("cue") for seen in moments[0].seen[:, 0]]) > 0.98
    assert discounted_returns(moments, 0.9).mean() == pytest.approx(1, abs=0.1)
    assert moments[-1].next_weight.mean() < 0.02


def test_agents_and_controllers_are_policies(tiger_agent):
    assert all(
        isinstance(each, Policy) for each in (tiger_agent, torchwfa.fit_controller(tiger_agent, 1), Reflex())
    )
    assert isinstance(tiger_agent.episode(), torchwfa.Episode)


def test_what_is_wrong_with_a_policy_is_named():
    class Wild(Reflex):
        def act(self, state):
            return state + 3

    with pytest.raises(ValueError, match="action is out of range"):
        evaluate(Wild(), torchwfa.tiger())
    with pytest.raises(ValueError, match="reset, act and update; got str"):
        evaluate("listen", torchwfa.tiger())
    with pytest.raises(ValueError, match="pass gamma"):
        evaluate(Reflex(), "FrozenLake-v1")
