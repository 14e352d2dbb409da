import functools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from torch.testing import assert_close

from torchwfa.cli import ahead
from torchwfa.kernels import Gains, beliefs, buffers, code_cache, fused, jit, reference
from torchwfa.kernels.lottery import Lottery
from torchwfa.kernels.native import launch, machine, product
from torchwfa.kernels.native.schedules import Queues
from torchwfa.kernels.sparse import advance


def problem(batch, time, k, dtype=torch.float64, symbols=3):
    beta, B = torch.randn(batch, k, dtype=dtype), torch.randn(symbols, k, k, dtype=dtype)
    x, lengths = torch.randint(symbols, (batch, time)), torch.randint(time + 1, (batch,))
    return beta.requires_grad_(), B.requires_grad_(), x, lengths


def assert_equals_reference(beta, B, x, lengths, every_step, gains=None, **tolerance):
    ours, theirs = (backend.scan(beta, B, x, lengths, every_step, gains) for backend in (fused, reference))
    assert_close(ours, theirs, **tolerance)
    weights, inputs = [torch.randn_like(output) for output in ours], (beta, B, *(gains or ())[:1])
    grads = [torch.autograd.grad(y, inputs, weights, materialize_grads=True) for y in (ours, theirs)]
    assert_close(*grads, **tolerance)


# Each width is compiled apart. These cover both schedules, both sums for B's gradient, and part registers.
WIDTHS = [1, 5, 8, 11, 16, 20, 37, 72]


@given(st.integers(1, 30), st.integers(0, 6), st.sampled_from(WIDTHS), st.booleans(), st.booleans())
def test_fused_equals_reference_in_values_and_gradients(batch, time, k, every_step, with_zeros):
    beta, B, x, lengths = problem(batch, time, k)
    if with_zeros:
        B.data[0] = 0
    assert_equals_reference(beta, B, x, lengths, every_step)


@pytest.fixture(params=["torch's threads", "a pool"])
def three_workers(request, monkeypatch):
    monkeypatch.setattr(buffers, "_WORK_PER_THREAD", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    if request.param == "a pool":
        monkeypatch.setattr(launch, "_in_openmp_team", None)


@pytest.mark.usefixtures("three_workers")
@pytest.mark.parametrize("k", [5, 20, 37])
@pytest.mark.parametrize("symbols", [1, 3, 40, 900])
def test_several_workers_with_few_and_many_symbols(k, symbols):
    beta, B, x, lengths = problem(23, 9, k, symbols=symbols)
    gains = Gains(torch.randn(4, k, dtype=B.dtype, requires_grad=True), torch.randint(4, x.shape))
    assert_equals_reference(beta, B, x, lengths, True, gains)


@pytest.mark.parametrize("symbols", [1, 700])
def test_more_strings_than_a_wave_or_a_group_holds(symbols, monkeypatch):
    monkeypatch.setattr(buffers, "_HUGE_BYTES", 1000)
    assert_equals_reference(*problem(2 * Queues.WAVE + 3, 3, 37, symbols=symbols), False)


@pytest.mark.parametrize("register_bytes", [16, 64])
def test_the_tiles_of_other_processors(register_bytes, monkeypatch, tmp_path):
    monkeypatch.setattr(product, "REGISTER_BYTES", register_bytes)
    monkeypatch.setattr(product, "REGISTERS", 32)
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(launch, "_compiled", functools.cache(launch._compiled.__wrapped__))
    for k in (8, 72):
        beta, B, x, lengths = problem(30, 4, k, torch.float32)
        assert_equals_reference(beta.abs(), B.abs(), x, lengths, False, rtol=1e-4, atol=1e-4)


def test_compiled_code_is_kept_and_a_damaged_copy_is_not_used(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    assert machine._cached("one", lambda: b"first") == b"first"
    assert machine._cached("one", lambda: b"second") == b"first"
    (stored,) = tmp_path.rglob("*.kernel")
    stored.write_bytes(stored.read_bytes()[:-1])
    assert machine._cached("one", lambda: b"third") == b"third"
    assert machine._cached("other", lambda: b"fourth") == b"fourth"
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(stored / "not a folder"))
    assert machine._cached("one", lambda: b"fifth") == b"fifth"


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
def test_without_gradient(time):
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


def doubled(number):
    return 2 * number


@pytest.mark.parametrize("damage", [lambda code: code[:-99], lambda code: code[:-99] + bytes(99)])
def test_a_damaged_file_of_numbas_is_compiled_and_kept_again(damage, tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    jit.kernel()(doubled)(1)
    (path,) = tmp_path.rglob("*.kernel")
    path.write_bytes(damage(path.read_bytes()))
    for hits in (0, 1):
        fresh = jit.kernel()(doubled)
        assert (fresh(3), len(fresh.stats.cache_hits)) == (6, hits)


def test_writers_that_fill_one_cache_at_once_never_read_half_a_file(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    versions = [bytes([n]) * 2**18 for n in range(4)]

    def write_and_read(code):
        return {code_cache.write("key", code) or code_cache.read("key") for _ in range(10)}

    with ThreadPoolExecutor(len(versions)) as pool:
        assert set().union(*pool.map(write_and_read, versions)) <= set(versions)


def test_a_cache_that_cannot_be_written_only_costs_time(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "file"))
    assert jit.kernel()(doubled)(4) == 8
    assert not ahead._first_to_ask()
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    assert [ahead._first_to_ask(), ahead._first_to_ask()] == [True, False]


@pytest.mark.parametrize("width", [1, 2, 7, 16])
def test_a_lottery_inverts_each_rows_distribution(width):
    table = np.random.default_rng(0).random((5, width)) * (np.arange(width) % 3 != 1)
    rows = np.arange(1000) % 5
    luck = np.random.default_rng(1).random(1000) * table.sum(axis=1)[rows]
    drawn = Lottery(table).draw(np.random.default_rng(1), rows)
    assert drawn.tolist() == (table.cumsum(axis=1)[rows] <= luck[:, None]).sum(axis=1).tolist()


def test_the_nearest_centre_is_the_one_with_the_largest_product():
    points, centres = (np.random.default_rng(0).random(shape, np.float32) for shape in ((500, 6), (6, 64)))
    beliefs.nearest(points, centres, found := np.empty(500, int))
    assert found.tolist() == (points @ centres).argmax(axis=1).tolist()


def test_a_large_block_is_reused_only_once_no_view_holds_it():
    def allocate():
        return buffers.allocated(torch.zeros(1), 3, 2**20)

    view = allocate().fill_(7)[1:]
    address = view.untyped_storage().data_ptr()
    others = [allocate().zero_() for _ in range(3)]
    assert (view == 7).all()
    del others, view
    assert allocate().data_ptr() == address
