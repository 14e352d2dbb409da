"""`fit_strings`, against the machines that wrote its data."""

import math

import numpy as np
import pytest
import torch
from machines import machine

from torchwfa import WFA, fit_strings, pad_strings, sample_strings
from torchwfa.data.words import Words
from torchwfa.learning.strings import LONGEST, corpus_of
from torchwfa.models.counts import Counts
from torchwfa.models.emissions.categorical import Categorical
from torchwfa.models.model import Model


@torch.no_grad()
def log_f(wfa, strings):
    return wfa.slog(*pad_strings(strings))[1]


def divergence(truth, wfa):
    """KL, in nats for each string."""
    fresh = sample_strings(truth, 3000, seed=1)
    return float((log_f(truth, fresh) - log_f(wfa, fresh)).mean())


@torch.no_grad()
def assert_distribution(wfa):
    assert type(wfa) is WFA
    assert all((weight > 0).all() for weight in wfa.parameters())
    total = wfa.beta @ torch.linalg.solve(torch.eye(wfa.num_states) - wfa.M, wfa.tau)
    assert float(total) == pytest.approx(1, abs=1e-6)


@pytest.mark.parametrize("tied", [False, True])
def test_expected_counts_are_the_gradient_of_the_likelihood(tied):
    strings = [[0, 1, 1], [], [1], [0, 1, 1], [], [1, 0, 0, 0, 1]]
    corpus = corpus_of(Words.of(strings), 2, by_symbol=not tied)
    shapes = (2, 3), (1 if tied else 2, 3, 3), (1, 3, 2), (1, 1, 3, 2)
    model = Model.m_step(
        Counts(*(torch.rand(shape) + 0.2 for shape in shapes)), Categorical, corpus.alphabet.names
    )
    log_likelihood, counts, _ = corpus.sweep(model)

    start, move, (fate,), ((emit,),) = tables = [
        table.double().requires_grad_() for table in model.probabilities()
    ]
    B = (emit.T * fate[:, 0])[:, :, None] * move
    exact = sum((torch.linalg.multi_dot([start[0], *B[own], fate[:, 1]])).log() for own in strings)
    exact.backward()
    assert log_likelihood == pytest.approx(exact.item(), rel=1e-5)
    for own, table in zip(counts, tables, strict=True):
        np.testing.assert_allclose(own, (table * table.grad).detach(), atol=1e-4)


@pytest.mark.parametrize(("k", "count"), [(1, 100), (3, 160)])
def test_a_small_sample_gets_few_states_and_predicts_as_well_as_the_true_number(k, count):
    truth = machine("hmm", k, 5, 1.0, 0.7, seed=1)
    strings = sample_strings(truth, count)
    chosen, told = fit_strings(strings, 5), fit_strings(strings, 5, num_states=k)
    length = np.mean(list(map(len, strings)))
    assert chosen.num_states <= k + 2
    assert divergence(truth, chosen) < divergence(truth, told) + 0.02 * length


@pytest.mark.parametrize("kind", ["hmm", "dpfa", "pfa"])
def test_it_finds_the_machine_and_its_size(kind):
    truth = machine(kind, 6, 5, 0.5, 0.3, seed=3)
    wfa = fit_strings(sample_strings(truth, 2000), 5)
    assert_distribution(wfa)
    # Maximum likelihood on the true arcs loses about (weights / 2) / strings, here 0.01.
    assert divergence(truth, wfa) < 0.03
    assert 4 <= wfa.num_states <= 7


def test_a_sample_too_large_to_search_whole_is_all_counted(monkeypatch):
    monkeypatch.setattr("torchwfa.learning.search._MOST_STEPS", 1000)
    strings = [[0, 1]] * 9000 + [[1]] * 995 + [[2]] * 5
    wfa = fit_strings(strings).requires_grad_(False)
    visits = torch.linalg.solve(torch.eye(wfa.num_states) - wfa.M.T, wfa.beta)
    # At a maximum of the likelihood, a string is expected to hold each symbol as often as the sample's do.
    np.testing.assert_allclose(wfa.B.sum(dim=2) @ visits, [0.9, 0.9995, 0.0005], rtol=0.02)


@pytest.mark.usefixtures("hasty")
def test_the_seed_decides_the_result_and_no_global_state_is_touched():
    strings = sample_strings(machine("hmm", 3, 3, 0.8, 0.6, seed=0), 30)
    before = torch.get_rng_state()
    first, again, other = (fit_strings(strings, 3, seed).B for seed in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize("k", [1, 2, 40])
def test_the_size_can_be_given(k):
    wfa = fit_strings([[0, 1, 2]] * 50, num_states=k)
    assert_distribution(wfa)
    assert wfa.num_states == k
    # With one state, the four tokens are equally likely; with two, each state has two of them at best.
    best = {1: 4**-4, 2: 2**-4, 40: 1}[k]
    assert log_f(wfa, [[0, 1, 2]]).exp().item() == pytest.approx(best, rel=0.1)


def test_copies_of_states_cost_nothing():
    assert log_f(fit_strings([[0] * 5] * 30, num_states=100), [[0] * 5]).exp().item() > 0.9


@pytest.mark.parametrize("seed", [np.int64(1), 2**70])
def test_any_whole_number_is_a_seed(seed):
    assert_distribution(fit_strings([[0, 1]] * 5, seed=seed))


@pytest.mark.parametrize(
    "strings", [[[]], [[]] * 30, [[0]], [[0, 1], [1, 0, 0], [], [2]], [[0] * 7] * 3], ids=str
)
def test_tiny_samples_leave_room_for_the_unseen(strings):
    wfa = fit_strings(strings, num_symbols=4)
    assert_distribution(wfa)
    assert log_f(wfa, strings).min() > log_f(wfa, [[3] * 8]).item() > -math.inf


def test_one_long_string():
    string = [0, 0, 1] * (2 * LONGEST)
    wfa = fit_strings([string])
    assert_distribution(wfa)
    assert wfa.num_states <= 4
    # All that cannot be predicted is where it ends.
    assert log_f(wfa, [string]).item() > -math.log(len(string)) - 5


@pytest.mark.parametrize(
    ("strings", "options", "cause"),
    [
        ([], {}, "no strings"),
        ([[0], [4]], {"num_symbols": 4}, "string 1 has symbol 4"),
        ([[10**9]], {}, "past the limit"),
        ([[0]], {"num_states": 0}, "num_states"),
        ([[0]], {"num_symbols": 50_000, "num_states": 500}, "lower num_states"),
        ([[0]], {"seed": -1}, "seed"),
        ([[0]], {"seconds": -1}, "seconds"),
        ("one text", {}, "split a text"),
        ([["a", 0]], {}, "mix"),
        (["ab"], {"tokens": ["a"]}, "'b' is not among"),
        (["ab"], {"tokens": ["a", "b", "a"]}, "both named"),
        (["ab"], {"num_symbols": 3}, "leave it out"),
    ],
)
def test_bad_input(strings, options, cause):
    with pytest.raises(ValueError, match=cause):
        fit_strings(strings, **options)


@pytest.mark.usefixtures("hasty")
def test_named_tokens_give_the_automaton_of_their_numbers():
    visits = [["open", "pay"], ["open", "browse", "browse", "pay"], ["open"]] * 20
    named = fit_strings(visits)
    assert named.tokens == ("browse", "open", "pay")
    assert torch.equal(named.B, fit_strings([[1, 2], [1, 0, 0, 2], [1]] * 20).B)
    assert pad_strings([["pay", "open"]], named.tokens)[0].tolist() == [[2, 1]]
    assert sum(string in visits for string in sample_strings(named, 100)) > 60
    assert fit_strings(["ba", ""], tokens=["c", "b", "a"]).tokens == ("c", "b", "a")


def test_with_no_time_the_start_is_returned(monkeypatch):
    monkeypatch.setattr("torchwfa.learning.likelihood.adam", None)  # so that a step of ascent would fail
    assert_distribution(fit_strings([[0, 1, 2], [1]] * 50, seconds=0))
