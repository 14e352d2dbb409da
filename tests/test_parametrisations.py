"""Stochastic and signed weights, behind the same β, B and τ."""

import dataclasses
import itertools

import numpy as np
import pytest
import torch
from oracles import as_batch, strings
from torch.testing import assert_close

from torchwfa import POMDP, WFA, StochasticWFA, ValueHead
from torchwfa.data.events import Events, Openings
from torchwfa.data.names import Names
from torchwfa.data.strings import Alphabet
from torchwfa.learning.start import _as_signed


def events_of(steps):
    """Of (action, observation, level), where observation 2 is the end and 3 is missing."""
    action, observation, level = torch.as_tensor(steps).T
    return Events(action, level, observation[:, None] % 2, observation[:, None] > 1, observation == 2)


def unseen(batch, factors):
    missing = torch.ones(batch, factors, dtype=torch.bool)
    return Openings(0 * missing, missing, ~missing[:, 0])


def signed_copy(wfa):
    """For 2 actions; 2 observations and the end; and 2 levels."""
    events = events_of(list(itertools.product(range(2), range(3), range(2))))
    return _as_signed(wfa._model(), Alphabet(events, (2,), wfa.reward_levels, None))


def test_stochastic_weights_are_the_lemma_of_their_tables():
    wfa = StochasticWFA(2, 3, 4, reward_levels=[-1, 0, 5]).double()
    start, _, transition, emission = (table.detach().numpy() for table in wfa.tables())
    joint = transition.reshape(2, 4, 3, 4).swapaxes(0, 1)
    pomdp = POMDP(
        start[0], joint.sum(axis=2), emission[0, ..., :3].swapaxes(0, 1), joint.sum(axis=3) @ [-1, 0, 5]
    )
    assert isinstance(wfa, WFA)
    for name in ("beta", "B", "tau"):
        assert_close(getattr(wfa, name), getattr(pomdp.to_wfa(), name))


def test_no_logits_give_a_negative_probability_or_a_diverging_value():
    wfa = StochasticWFA(2, 2, 5)
    for logits in wfa.parameters():
        logits.data.normal_(std=30)
    assert wfa.B.min() >= 0
    assert ValueHead(0.99).penalty(wfa) == 0
    assert ValueHead(0.99)(wfa).max() <= 100.1


def test_gradients_reach_the_logits_through_the_layer_and_the_head():
    wfa = StochasticWFA(2, 2, 3)
    (wfa(torch.randint(4, (5, 3))).sum() + ValueHead(0.9)(wfa).sum()).backward()
    assert all(logits.grad.any() for logits in (wfa.start, wfa.transition, wfa.emission))


def test_signed_weights_can_hold_any_stochastic_ones():
    wfa, x = StochasticWFA(2, 2, 3), as_batch(strings(4, 3))
    assert_close(signed_copy(wfa)(x), wfa(x))


def test_signed_probabilities_sum_to_one_whatever_the_weights():
    signed = signed_copy(StochasticWFA(2, 2, 3))
    signed.matrices.data.normal_()
    assert_close(signed.level_probabilities().sum(dim=2), torch.ones(2, 3))


@pytest.mark.parametrize("convert", [lambda wfa: wfa, signed_copy], ids=["stochastic", "signed"])
def test_log_probabilities_against_the_forward_algorithm(convert):
    wfa = StochasticWFA(2, 2, 3)
    start, _, transition, emission = (table.detach().double().numpy() for table in wfa.tables())
    steps, belief, expected = [(0, 1, 0), (1, 3, 1), (1, 0, 0), (0, 0, 1)], start[0], []
    for action, observation, level in steps:
        shown = 1 if observation == 3 else emission[0, action, :, observation]  # 3: the reading is missing
        belief = belief @ transition[action].reshape(3, 2, 3)[:, level] * shown
        expected.append(np.log(belief.sum()))
        belief /= belief.sum()
    model, events, symbols = convert(wfa), events_of(steps), torch.arange(4)[None]
    scanned = model.scan_events(events, unseen(1, 1), symbols, torch.tensor([4]))
    assert model.log_probabilities(*scanned, events, symbols)[0].tolist() == pytest.approx(expected, abs=1e-3)


def test_reward_levels_must_fit_the_actions():
    with pytest.raises(ValueError, match=r"\[levels\] or \[2, levels\]"):
        StochasticWFA(2, 2, 3, reward_levels=torch.zeros(3, 2))


def test_a_factored_scan_equals_the_dense_automatons():
    wfa, x = StochasticWFA(2, [3, 2, 2], 4, reward_levels=[1.0]).double(), torch.randint(24, (5, 6))
    action, *readings = torch.unravel_index(torch.arange(24), (2, 3, 2, 2))
    readings, lengths = torch.stack(readings, dim=1), torch.arange(2, 7)
    events = Events(action, 0 * action, readings, readings < 0, action < 0)
    states, log_scale = wfa.scan_events(events, unseen(5, 3), x, lengths)
    dense_states, dense_scale = wfa.scan(x, lengths)
    assert_close(states, dense_states)
    assert_close(log_scale, dense_scale + np.log(2) * torch.arange(7).double().minimum(lengths[:, None]))
    assert_close(wfa.M, wfa.B.sum(dim=0))


def test_hundreds_of_sensors_do_not_underflow_and_the_value_needs_no_dense_b():
    wfa, readings = StochasticWFA(1, [4] * 200, 1, reward_levels=[1.0]), torch.randint(4, (1, 200))
    zero = torch.zeros(1, dtype=torch.int64)
    _, log_scale = wfa.scan_events(
        Events(zero, zero, readings, readings < 0, zero < 0), unseen(1, 200), zero[None], zero + 1
    )
    exact = wfa.tables().emission[torch.arange(200), 0, 0, readings[0]].log().sum()
    assert log_scale[0, 1].item() == pytest.approx(exact.item(), rel=1e-5)
    assert ValueHead(0.9)(wfa).item() == pytest.approx(10, rel=1e-4)
    with pytest.raises(ValueError, match="past the limit"):
        wfa(zero[None])


def test_tables_give_the_automaton_back():
    wfa = StochasticWFA(2, [3, 2], 4)
    wfa.emission.data[0, ..., -1] = 0  # so that it can end
    for again in (StochasticWFA.from_tables(wfa.tables(), (3, 2), wfa.reward_levels), through_a_model(wfa)):
        assert_close((again.beta, again.B, again.tau), (wfa.beta, wfa.B, wfa.tau))


def through_a_model(wfa):
    names = Names.checked("ab", ["xyz", "uv"], "pq")
    return StochasticWFA._of(dataclasses.replace(wfa._model(), names=names), wfa.reward_levels)


def test_the_stochastic_layer_compiles_whole():
    wfa, x = StochasticWFA(2, 3, 4), torch.tensor([[0, 5, 2]])
    torch.testing.assert_close(torch.compile(wfa, fullgraph=True, backend="aot_eager")(x), wfa(x))


def test_a_rare_observation_keeps_its_weight_and_its_gradient():
    wfa = StochasticWFA(1, 2, 1).double()
    with torch.no_grad():
        wfa.emission[0, 0, 0] = torch.tensor([0.0, -50.0, -100.0])
    log_weight = wfa.B[1, 0, 0].log()
    log_weight.backward()
    assert (log_weight.item(), wfa.emission.grad[0, 0, 0, 1].item()) == pytest.approx((-50, 1))
