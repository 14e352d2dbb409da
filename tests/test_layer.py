import copy
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracles import product, random_weights
from torch.testing import assert_close

from torchwfa import WFA, functional

padded_strings = st.lists(st.lists(st.integers(0, 2), max_size=7), min_size=1, max_size=6)


def pad(rows, filler=0, extra=0):
    width = max(map(len, rows)) + extra
    x = torch.tensor([row + [filler] * (width - len(row)) for row in rows], dtype=torch.int64)
    return x, torch.tensor([len(row) for row in rows])


@given(padded_strings, st.integers(1, 10), st.sampled_from([(), (1,), (3,)]))
def test_forward_and_slog_equal_the_matrix_product(rows, k, outputs):
    weights = random_weights(3, k, outputs)
    wfa, expected = WFA.from_tensors(*weights), torch.stack([product(*weights, row) for row in rows])
    assert_close(wfa(*pad(rows)), expected)
    sign, log_abs = wfa.slog(*pad(rows))
    assert_close(sign * log_abs.exp(), expected)


@given(padded_strings, st.integers(1, 10))
def test_scan_gives_each_prefix_and_repeats_the_last(rows, k):
    beta, B, tau = random_weights(3, k)
    x, lengths = pad(rows, extra=2)
    states, log_scale = WFA.from_tensors(beta, B, tau).scan(x, lengths)
    eye = torch.eye(k, dtype=B.dtype)
    prefixes = [[product(beta, B, eye, row[:t]) for t in range(x.shape[1] + 1)] for row in rows]
    assert_close(states * log_scale.exp()[..., None], torch.stack([torch.stack(row) for row in prefixes]))
    assert_close(states.abs().sum(dim=2), torch.ones_like(log_scale))


@given(padded_strings, st.sampled_from([-1, 2, 999]))
def test_padding_changes_neither_values_nor_gradients(rows, filler):
    wfa = WFA.from_tensors(*random_weights(3, 4))
    together = wfa(*pad(rows, filler, extra=3))
    alone = torch.cat([wfa(pad([row])[0]) for row in rows])
    assert_close(together, alone)
    grads = [torch.autograd.grad(f.sum(), list(wfa.parameters())) for f in (together, alone)]
    assert_close(*grads)


def test_the_empty_string_and_the_empty_batch():
    wfa = WFA(3, 4)
    assert_close(wfa(torch.zeros(2, 0, dtype=torch.int64)), (wfa.beta @ wfa.tau).expand(2))
    assert wfa(torch.zeros(0, 5, dtype=torch.int64)).shape == (0,)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("rate", [0.25, -8.0])
def test_a_million_symbols_neither_underflow_nor_drift(dtype, rate):
    wfa = WFA.from_tensors(*(w.to(dtype) for w in (torch.ones(2), rate * torch.eye(2)[None], torch.ones(2))))
    n = 1_000_001
    sign, log_abs = wfa.slog(torch.zeros(1, n, dtype=torch.int64))
    assert log_abs.dtype == dtype
    assert sign.item() == math.copysign(1, rate)
    assert log_abs.item() == pytest.approx(math.log(2) + n * math.log(abs(rate)), rel=2e-7)


def test_zero_is_a_true_result_with_an_exact_gradient():
    beta, B, tau = random_weights(3, 4)
    B[1] = 0
    wfa, string = WFA.from_tensors(beta, B, tau), [0, 1, 2, 0]
    x = torch.tensor([string])
    assert wfa(x).item() == 0
    assert [part.item() for part in wfa.slog(x)] == [0, -math.inf]
    weights = list(wfa.parameters())
    exact = torch.autograd.grad(product(*weights, string), weights)
    assert exact[1].any()
    assert_close(torch.autograd.grad(wfa(x).sum(), weights), exact)
    assert all(grad.isfinite().all() for grad in torch.autograd.grad(wfa.slog(x)[1].sum(), weights))


def test_gradients_reach_weights_that_another_network_computes():
    x, source = torch.randint(3, (4, 6)), torch.randn(3 * 2 * 2 + 2, dtype=torch.float64, requires_grad=True)

    def scanned(source):
        return functional.scan(source[:2].tanh(), source[2:].reshape(3, 2, 2).sin(), x)

    assert torch.autograd.gradcheck(scanned, source)


def test_from_tensors_copies_and_draws_no_random_numbers():
    weights, before = random_weights(2, 3), torch.get_rng_state()
    wfa = WFA.from_tensors(*weights)
    assert torch.equal(before, torch.get_rng_state())
    weights[1].zero_()
    assert wfa.B.all()
    assert [name for name, _ in wfa.named_parameters()] == ["beta", "B", "tau"]


def test_state_dict_deepcopy_and_dtype_conversion():
    wfa, other, x = WFA(3, 4, 2), WFA(3, 4, 2), torch.randint(3, (5, 4), dtype=torch.int32)
    other.load_state_dict(wfa.state_dict())
    assert torch.equal(other(x), wfa(x))
    assert_close(copy.deepcopy(wfa).double()(x), wfa(x).double(), rtol=1e-4, atol=1e-7)


def test_it_learns_parity():
    wfa, x = WFA(2, 4), torch.randint(2, (256, 6))
    lengths = torch.randint(7, (256,))
    odd = (x * (torch.arange(6) < lengths[:, None])).sum(dim=1) % 2
    optimizer = torch.optim.Adam(wfa.parameters(), 0.05)
    for _ in range(400):
        optimizer.zero_grad()
        (wfa(x, lengths) - (1 - 2 * odd)).square().mean().backward()
        optimizer.step()
    longer = torch.randint(2, (100, 9))
    assert torch.equal(wfa.slog(longer)[0], 1.0 - 2 * (longer.sum(dim=1) % 2))


@pytest.mark.parametrize(
    ("x", "lengths", "message"),
    [
        ([[0, 3]], None, r"symbol 3 at x\[0, 1\] is out of range"),
        ([[0, -1]], None, "If it is padding, pass lengths"),
        ([[0.0, 1.0]], None, "must hold integers"),
        ([0, 1], None, r"shape \[batch, time\]"),
        ([[0, 1]], [3], "between 0 and 2"),
        ([[0, 1]], [-1], "between 0 and 2"),
        ([[0, 1]], [1, 1], "one per string"),
    ],
)
def test_bad_strings_are_refused(x, lengths, message):
    with pytest.raises(ValueError, match=message):
        WFA(3, 2)(torch.tensor(x), None if lengths is None else torch.tensor(lengths))


@pytest.mark.parametrize("name", ["beta", "B", "tau"])
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_weight_that_is_not_finite_is_never_passed_on(name, value):
    wfa = WFA(1, 2)
    getattr(wfa, name).data.view(-1)[0] = value
    with pytest.raises(ValueError, match="NaN or infinity"):
        wfa(torch.zeros(1, 3, dtype=torch.int64))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: WFA(0, 2), "num_symbols must be a whole number"),
        (lambda: WFA(2, 2.5), "num_states must be a whole number"),
        (lambda: WFA(10**6, 10**4), "past the limit"),
        (lambda: WFA.from_tensors(torch.ones(3), torch.ones(1, 2, 2), torch.ones(2)), "B has 2 states"),
        (lambda: WFA.from_tensors(torch.ones(2), torch.ones(2, 2), torch.ones(2)), "B must have shape"),
        (lambda: WFA.from_tensors(torch.ones(1).double(), torch.ones(1, 1, 1), torch.ones(1)), "convert"),
    ],
)
def test_bad_shapes_are_refused(build, message):
    with pytest.raises(ValueError, match=message):
        build()
