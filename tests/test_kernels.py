import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from torch.testing import assert_close

from torchwfa.kernels import Gains, fused, reference
from torchwfa.kernels.lookup import summed_rows
from torchwfa.kernels.sparse import advance


def problem(batch, time, k, dtype=torch.float64):
    beta, B = torch.randn(batch, k, dtype=dtype), torch.randn(3, k, k, dtype=dtype)
    x, lengths = torch.randint(3, (batch, time)), torch.randint(time + 1, (batch,))
    return beta.requires_grad_(), B.requires_grad_(), x, lengths


# Every mix of the kernel's blocks of 8, 16 and 32 columns, and every remainder of its 4 interleaved strings.
@given(st.integers(1, 9), st.integers(0, 6), st.integers(1, 75), st.booleans(), st.booleans())
def test_fused_equals_reference_in_values_and_gradients(batch, time, k, every_step, with_zeros):
    beta, B, x, lengths = problem(batch, time, k)
    if with_zeros:
        B.data[0] = 0
    ours, theirs = (backend.scan(beta, B, x, lengths, every_step) for backend in (fused, reference))
    assert_close(ours, theirs)
    weights = [torch.randn_like(output) for output in ours]
    grads = [torch.autograd.grad(y, (beta, B), weights, materialize_grads=True) for y in (ours, theirs)]
    assert_close(*grads)


@pytest.mark.parametrize("k", [5, 16, 64])
def test_float32_stays_near_float64(k):
    beta, B, x, lengths = problem(8, 300, k)
    results = []
    for backend, dtype in ((fused, torch.float32), (reference, torch.float64)):
        state, log_scale = backend.scan(beta.abs().to(dtype), B.abs().to(dtype), x, lengths, False)
        results.append((state.double(), log_scale, *torch.autograd.grad(log_scale.sum(), (beta, B))))
    assert_close(*results, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("backend", [fused, reference])
@pytest.mark.parametrize("every_step", [False, True])
def test_first_and_second_derivatives_against_finite_differences(backend, every_step):
    beta, B, x, lengths = problem(5, 4, 3)

    def scan(beta, B):
        return backend.scan(beta, B, x, lengths, every_step)

    assert torch.autograd.gradcheck(scan, (beta, B))
    assert torch.autograd.gradgradcheck(scan, (beta, B))


@pytest.mark.parametrize("time", [0, 1, 2, 9])
def test_the_two_slot_path_without_gradient(time):
    arguments = problem(6, time, 11)
    with torch.no_grad():
        assert_close(fused.scan(*arguments, False), reference.scan(*arguments, False))


def test_strided_inputs():
    beta, B, x, lengths = problem(6, 8, 8)
    arguments = beta[::2], B.mT, x[::2, ::2], lengths[::2] // 2, True
    assert_close(fused.scan(*arguments), reference.scan(*arguments))


def test_denormals_are_dropped_without_touching_the_callers_settings():
    B, x = torch.diag(torch.tensor([1.0, 0.5]))[None], torch.zeros(1, 140, dtype=torch.int64)
    state, _ = fused.scan(torch.ones(1, 2), B, x, torch.tensor([140]), False)
    assert state.tolist() == [[1, 0]]
    assert torch.tensor(1e-38) / 100 > 0


def test_the_sparse_step_equals_the_dense_one():
    rng = np.random.default_rng(0)
    B = rng.normal(size=(4, 6, 6)) * (rng.random((4, 6, 6)) < 0.3)
    states, symbols = rng.normal(size=(9, 6)), rng.integers(4, size=9)
    moved = advance(states, sparse.csr_array(B.reshape(-1, 6)), symbols)
    assert_close(moved, np.einsum("bs,bst->bt", states, B[symbols]))


@pytest.mark.parametrize("backend", [fused, reference])
@pytest.mark.parametrize("k", [3, 20])
@pytest.mark.parametrize("every_step", [False, True])
def test_gains_equal_a_matrix_for_each_pair(backend, k, every_step):
    beta, B, x, lengths = problem(5, 6, k)
    log, rows = torch.randn(4, k, dtype=B.dtype, requires_grad=True), torch.randint(4, x.shape)
    ours = backend.scan(beta, B, x, lengths, every_step, Gains(log, rows))
    theirs = reference.scan(
        beta, (B[:, None] * log.exp()[:, None]).flatten(0, 1), 4 * x + rows, lengths, every_step
    )
    assert_close(ours, theirs)
    weights = [torch.randn_like(output) for output in ours]
    assert_close(*(torch.autograd.grad(y, (beta, B, log), weights) for y in (ours, theirs)))


def test_summed_rows():
    table = torch.randn(3, 2, 4, 5, dtype=torch.float64, requires_grad=True)
    action, readings = torch.randint(2, (7,)), torch.randint(4, (7, 3))
    assert_close(
        summed_rows(table, action, readings), sum(table[f, action, readings[:, f]] for f in range(3))
    )
    assert torch.autograd.gradcheck(lambda table: summed_rows(table, action, readings), table)
    with pytest.raises(ValueError, match="do not fit"):
        summed_rows(table, action, readings + 4)
