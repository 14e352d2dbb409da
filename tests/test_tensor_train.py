import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracles import random_weights
from torch.testing import assert_close

from torchwfa import WFA, TensorTrainWFA, ValueHead

factor_sizes = st.lists(st.integers(1, 3), min_size=1, max_size=4)


def random_train(sizes, k=3, rank=2, outputs=()):
    ranks, (beta, _, tau) = [k, *[rank] * (len(sizes) - 1), k], random_weights(1, k, outputs)
    cores = [torch.randn(shape, dtype=torch.float64) for shape in zip(sizes, ranks, ranks[1:], strict=False)]
    return TensorTrainWFA.from_cores(beta, cores, tau)


def multiplied_out(train):
    def matrix(digits):
        result = torch.eye(train.num_states, dtype=torch.float64)
        for core, digit in zip(train.cores, digits, strict=True):
            result = result @ core[digit]
        return result

    digits = torch.unravel_index(torch.arange(train.num_symbols), train.factor_sizes)
    return WFA.from_tensors(
        train.beta, torch.stack([matrix(own) for own in zip(*digits, strict=True)]), train.tau
    )


def distance(train, wfa):
    return ((train.B - wfa.B).norm() / wfa.B.norm()).item()


@given(factor_sizes, st.integers(1, 4), st.integers(1, 5), st.sampled_from([(), (2,)]))
def test_it_equals_the_automaton_multiplied_out(sizes, k, rank, outputs):
    train = random_train(sizes, k, rank, outputs)
    wfa, x, lengths = multiplied_out(train), torch.randint(math.prod(sizes), (4, 3)), torch.arange(4)
    factored = torch.stack(torch.unravel_index(x, sizes), dim=2)
    factored[0] = -7  # padding
    assert_close((train.B, train.M), (wfa.B, wfa.M))
    for method in ("forward", "slog", "scan"):
        for strings in (x, factored):
            assert_close(getattr(train, method)(strings, lengths), getattr(wfa, method)(x, lengths))


def test_gradients_of_the_layer_and_of_its_value():
    train, x = TensorTrainWFA([2, 3], 3, rank=2, dtype=torch.float64), torch.randint(6, (2, 3))
    assert torch.autograd.gradcheck(lambda *_: (train(x), ValueHead(0.5)(train)), tuple(train.parameters()))


def test_an_alphabet_too_large_to_list():
    coin = torch.full((2, 1, 1), 0.5)
    train = TensorTrainWFA.from_cores(torch.ones(1), [coin] * 100, torch.ones(1))
    assert ValueHead(0.9)(train).item() == pytest.approx(10, rel=1e-5)
    assert train.slog(torch.randint(2, (1, 50, 100)))[1].item() == pytest.approx(-5000 * math.log(2))
    assert train.round(1e-3)[0].ranks == (1,) * 99
    with pytest.raises(ValueError, match="the dense B would hold"):
        _ = train.B


def test_tt_svd_finds_the_true_ranks():
    wfa = multiplied_out(random_train([4, 3, 4], k=3, rank=2))
    train, error = TensorTrainWFA.from_dense(wfa, [4, 3, 4], tolerance=1e-10)
    assert train.ranks == (2, 2)
    assert max(error, distance(train, wfa)) < 1e-12


@given(factor_sizes, st.floats(0, 1), st.sampled_from([None, 1, 2]))
def test_the_reported_error_is_the_true_one(sizes, tolerance, max_rank):
    original = random_train(sizes, rank=5)
    for train, error in (
        TensorTrainWFA.from_dense(multiplied_out(original), sizes, tolerance=tolerance, max_rank=max_rank),
        original.round(tolerance, max_rank=max_rank),
    ):
        assert error == pytest.approx(distance(train, original), abs=1e-9)
        assert max(train.ranks, default=1) <= max_rank if max_rank else error <= tolerance + 1e-12


def test_with_two_factors_truncation_is_eckart_youngs():
    wfa = WFA.from_tensors(*random_weights(12, 3))
    values = torch.linalg.svdvals(wfa.B.detach().reshape(4, 3, 3, 3).permute(0, 2, 1, 3).reshape(12, 9))
    error = TensorTrainWFA.from_dense(wfa, [4, 3], max_rank=4)[1]
    assert error == pytest.approx((values[4:].norm() / values.norm()).item())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda train: train(torch.tensor([[[0, 3]]])), r"factor 1 of x\[0, 0\] is 3"),
        (lambda train: train(torch.tensor([[6]])), "out of range"),
        (lambda train: train(torch.tensor([[-1]])), "out of range"),
        (lambda train: train(torch.tensor([[[0]]])), r"shape \[batch, time, 2\]"),
        (lambda train: train.round(-1), "at least 0"),
        (lambda train: TensorTrainWFA.from_dense(train, [2, 2]), "must multiply to the 6 symbols"),
        (lambda train: TensorTrainWFA.from_cores(train.beta, [train.cores[0]], train.tau), "cores must have"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call(random_train([2, 3]))
