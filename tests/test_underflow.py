"""A result that left its dtype's range is never given in silence, and a sound one never warns."""

import math

import pytest
import torch
from torch.nn.functional import one_hot

from torchwfa import WFA, TensorTrainWFA
from torchwfa.kernels import wide_range

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def drifting(tau, dtype=torch.float32):
    """Symbol 0 halves the second entry, 1 halves the first, and 2 gives both their sum."""
    B = torch.tensor([[[1, 0], [0, 0.5]], [[0.5, 0], [0, 1]], [[1, 1], [1, 1]]], dtype=dtype)
    return WFA.from_tensors(torch.ones(2, dtype=dtype), B, torch.tensor(tau, dtype=dtype))


def string(*counts):
    return torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))[None]


@pytest.mark.parametrize(("rate", "fault"), [(0.01, "underflows"), (100.0, "overflows")])
def test_forward_names_slog(rate, fault):
    wfa = WFA.from_tensors(torch.ones(1), torch.tensor([[[rate]]]), torch.ones(1))
    with pytest.warns(UserWarning, match=f"{fault}.*Use slog"):
        wfa(string(40))
    assert wfa.slog(string(40))[1].item() == pytest.approx(40 * math.log(rate))


WAYS = {
    "slog": lambda wfa, x: wfa.slog(x),
    "forward": lambda wfa, x: wfa(x),
    "real-valued": lambda wfa, x: wfa.slog(one_hot(x, 3).to(wfa.B.dtype)),
    "vmap": lambda wfa, x: torch.func.vmap(wfa.slog)(x[None]),
    "state": lambda wfa, x: wfa.slog(x[:, 9:], state=wfa.advance(x[:, :9])),
    "train": lambda wfa, x: TensorTrainWFA.from_cores(wfa.beta, [wfa.B], wfa.tau).slog(x),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("backend", ["auto", "loop"])
@pytest.mark.parametrize(("dtype", "length"), [(torch.float32, 200), (torch.float64, 1200)])
def test_a_false_zero_warns(way, backend, dtype, length):
    wfa = drifting([0, 1], dtype)
    wfa.backend = backend
    with pytest.warns(UserWarning, match="relies on it, and is wrong"):
        WAYS[way](wfa, string(length))


@pytest.mark.parametrize("length", [200, 1200])
def test_an_entry_that_is_lost_and_should_have_come_back_warns(length):
    with pytest.warns(UserWarning, match="relies on it, and is wrong"):
        drifting([1, 1]).slog(string(length, 2 * length, 1))


def test_a_stream_warns_as_it_loses_an_entry():
    with pytest.warns(UserWarning, match="later will be wrong"):
        drifting([1, 1]).advance(string(200))


@pytest.mark.parametrize("tau", [[0, 1e-30], [[1, 0], [1, 1e-30]]])
def test_underflow_in_the_last_product_warns(tau):
    with pytest.warns(UserWarning, match="times tau underflows"):
        drifting(tau).slog(string(100))


def test_a_logarithm_too_large_for_float16_warns():
    wfa = WFA.from_tensors(torch.ones(1), torch.tensor([[[1e-3]]]), torch.ones(1)).half()
    with pytest.warns(UserWarning, match="overflows"):
        wfa.slog(string(10_000))


@pytest.mark.parametrize("backend", ["auto", "loop", "parallel"])
def test_harmless_underflow_and_true_zeros_are_silent(backend):
    wfa = drifting([[1, 0, 1], [1, 0, -1]])
    wfa.backend = backend
    sign, log_abs = wfa.slog(string(1200).expand(2, -1), torch.tensor([1200, 0]))
    assert sign.tolist() == [[1, 0, 1], [1, 0, 0]]
    assert log_abs[0, 0].item() == pytest.approx(0, abs=1e-4)


def test_float64_gives_the_value_that_float32_lost():
    assert drifting([0, 1]).double().slog(string(200))[1].item() == pytest.approx(200 * math.log(0.5))


def test_an_exported_program_warns_too():
    program = torch.export.export(drifting([0, 1]), (string(200),)).run_decompositions({}).module()
    with pytest.warns(UserWarning, match="relies on it, and is wrong"):
        program(string(200))


def test_the_wide_scan_is_the_matrix_product():
    beta, B, x = torch.randn(1, 3).double(), torch.randn(2, 3, 3).double().tril(), torch.randint(2, (1, 9))
    arrays = (tensor.numpy() for tensor in (beta, B, x, torch.tensor([9])))
    factors, log_scales = map(torch.from_numpy, wide_range.last_state(*arrays))
    torch.testing.assert_close(factors * log_scales.exp(), torch.linalg.multi_dot([beta, *B[x[0]]]))
