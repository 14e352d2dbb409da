"""Finite-state controllers."""

import itertools

import numpy as np
import pytest
import torch
from oracles import TIGER_OPTIMUM, random_pomdp

import torchwfa
from torchwfa import evaluate, fit_controller
from torchwfa.planning.distillation import _Objective


@pytest.fixture(scope="module")
def controller(tiger_agent):
    with torch.inference_mode():
        return fit_controller(tiger_agent, 5)


def iterated_values(pomdp, acting, moving):
    """[nodes, states], by repeating the Bellman equation."""
    values = np.zeros((len(acting), len(pomdp.states)))
    for _ in range(300):
        future = np.einsum("sat,tao,nom,mt->nsa", pomdp.T, pomdp.O, moving, values)
        values = np.einsum("na,nsa->ns", acting, pomdp.R + pomdp.discount * future)
    return values


def product_values(pomdp, acting, moving):
    return _Objective(pomdp._operators, pomdp.discount, torch.float64).values(acting, moving).flatten()


def test_the_product_gives_the_controllers_return_and_its_gradient():
    pomdp = random_pomdp(0, states=4)
    acting, moving = (torch.randn(shape, dtype=torch.float64).softmax(-1) for shape in ((3, 2), (3, 2, 3)))
    exact = iterated_values(pomdp, acting.numpy(), moving.numpy())
    assert product_values(pomdp, acting, moving).numpy() == pytest.approx(exact.ravel())
    inputs = (acting.requires_grad_(), moving.requires_grad_())
    assert torch.autograd.gradcheck(lambda *own: product_values(pomdp, *own), inputs)


@pytest.mark.parametrize("seed", range(3))
def test_two_nodes_do_as_well_as_the_best_of_all_such_controllers(seed):
    pomdp, eye = random_pomdp(seed, sharpness=3), np.eye(2)
    best = max(
        (iterated_values(pomdp, eye[[*bits[:2]]], eye[[*bits[2:]]].reshape(2, 2, 2)) @ pomdp.start).max()
        for bits in itertools.product(range(2), repeat=6)
    )
    assert fit_controller(torchwfa.solve(pomdp, 0.1), 2).episode().value() == pytest.approx(best, abs=1e-6)


def test_five_nodes_are_optimal_for_tiger(controller):
    result = evaluate(controller, torchwfa.tiger())
    assert controller.episode().value() == pytest.approx(TIGER_OPTIMUM, abs=1e-3)
    assert result.mean == pytest.approx(TIGER_OPTIMUM, abs=4 * result.stderr)


def test_the_table_alone_gives_the_actions(controller):
    state, node = controller.reset(), 0
    for observation in np.random.default_rng(0).integers(2, size=50):
        action = controller.act(state)
        assert action == controller.node_actions[node]
        state = controller.update(state, action, torch.tensor([observation]))
        node = controller.successors[node, observation]


def test_the_printed_table_is_the_controller(controller):
    start, *rows = str(controller).splitlines()
    assert start == "start: → 0"
    for row, action, (left, right) in zip(rows, controller.node_actions, controller.successors, strict=True):
        arrows = f"→ {left}" if left == right else f"tiger-right → {right}; else → {left}"
        assert row.split(maxsplit=2)[1:] == [controller.actions[action], arrows]


def test_a_missing_reading_or_another_action_leads_to_the_best_node(controller):
    episode = controller.episode()
    for observation in ("tiger-left", None, "tiger-left"):
        episode.update("listen", observation)
    assert episode.act() == "open-right"
    episode.update("listen", "tiger-left")
    assert episode.act() == "open-right"


def test_a_stored_controller_is_still_one(controller, tmp_path):
    controller.save(tmp_path / "controller.pt")
    assert str(torchwfa.load(tmp_path / "controller.pt")) == str(controller)
    stored = torch.load(tmp_path / "controller.pt")
    stored["content"]["successors"].fill_(5)
    torch.save(stored, tmp_path / "controller.pt")
    with pytest.raises(ValueError, match="node 5 is out of range"):
        torchwfa.load(tmp_path / "controller.pt")


@pytest.mark.parametrize("model", ["stochastic", "tt"])
def test_from_a_learned_model_of_several_sensors(model):
    env = torchwfa.with_noise(torchwfa.tiger(), 1)
    agent = torchwfa.fit(torchwfa.sample(env, 20_000), model=model, max_epochs=0, estimate=False)
    assert evaluate(fit_controller(agent, 5), env).mean > 19


def test_a_controller_reads_the_rewards_that_its_agent_sees():
    """Nothing but the reward shows which of two actions pays, and that seldom changes."""
    rng = np.random.default_rng(0)
    paying, action = (rng.random((40, 50)) < 0.05).cumsum(axis=1) % 2, rng.integers(2, size=(40, 50))
    data = torchwfa.Trajectories(action, 0 * action, (action == paying) * 1.0, sees_rewards=True)
    episode = fit_controller(torchwfa.fit(data, 0.8, num_states=2, max_epochs=0, estimate=False), 2).episode()
    for reward in (1, 0, 0, 1):
        episode.update(before := episode.act(), "0", reward)
        assert (episode.act() == before) == reward


@pytest.mark.parametrize(
    ("nodes", "message"), [(0, "at least 1"), (2.5, "whole number"), (5000, "past the limit")]
)
def test_bad_sizes_are_refused(tiger_agent, nodes, message):
    with pytest.raises(ValueError, match=message):
        fit_controller(tiger_agent, nodes)


def test_a_signed_model_is_refused(tiger_data):
    with pytest.raises(ValueError, match="fit a stochastic one"):
        fit_controller(
            torchwfa.fit(tiger_data, model="signed", max_epochs=0, planner="greedy", estimate=False), 5
        )
