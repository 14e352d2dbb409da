"""Stochastic and signed weights, behind the same β, B and τ."""

import numpy as np
import pytest
import torch
from oracles import as_batch, strings
from torch.testing import assert_close

from torchwfa import POMDP, WFA, StochasticWFA, ValueHead
from torchwfa.automata.process import Events
from torchwfa.automata.signed import SignedWFA

# 2 actions; 2 observations and the end; 2 levels.
EVENTS = Events(*torch.cartesian_prod(torch.arange(2), torch.arange(3), torch.arange(2)).T)


def signed_copy(wfa):
    signed = SignedWFA(wfa.num_observations, wfa.num_states, wfa.reward_levels)
    signed.load_weights(wfa.starts(), EVENTS, wfa.event_operators(EVENTS), wfa.unit())
    return signed


def test_stochastic_weights_are_the_lemma_of_their_tables():
    wfa = StochasticWFA(2, 3, 4, reward_levels=[-1, 0, 5]).double()
    start, _, transition, emission = (table.detach().numpy() for table in wfa.tables())
    joint = transition.reshape(2, 4, 3, 4).swapaxes(0, 1)
    pomdp = POMDP(
        start[0], joint.sum(axis=2), emission[..., :3].swapaxes(0, 1), joint.sum(axis=3) @ [-1, 0, 5]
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
        shown = 1 if observation == 3 else emission[action, :, observation]  # 3: the reading is missing
        belief = belief @ transition[action].reshape(3, 2, 3)[:, level] * shown
        expected.append(np.log(belief.sum()))
        belief /= belief.sum()
    model, events, symbols = convert(wfa), Events(*torch.tensor(steps).T), torch.arange(4)[None]
    scanned = model.scan_events(events, torch.tensor([2]), symbols, torch.tensor([4]))
    assert model.log_probabilities(*scanned, events, symbols)[0].tolist() == pytest.approx(expected, abs=1e-3)


def test_reward_levels_must_fit_the_actions():
    with pytest.raises(ValueError, match=r"\[levels\] or \[2, levels\]"):
        StochasticWFA(2, 2, 3, reward_levels=torch.zeros(3, 2))
