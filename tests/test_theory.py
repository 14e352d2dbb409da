"""The lemma and the theorem, against enumeration."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracles import as_batch, g_by_paths, random_pomdp, random_weights, strings
from torch.testing import assert_close

import torchwfa
from torchwfa import WFA, ValueHead, functional

sizes = st.integers(1, 3)


def random_policy(pomdp, seed):
    return np.random.default_rng(seed).dirichlet(np.ones(len(pomdp.actions)), len(pomdp.states))


def with_step(M):
    ones = torch.ones(len(M), dtype=M.dtype)
    return WFA.from_tensors(ones, M[None], ones)


@given(st.integers(0, 999), sizes, sizes, sizes, st.integers(0, 2))
def test_lemma(seed, states, actions, observations, length):
    pomdp = random_pomdp(seed, states, actions, observations)
    policy, histories = random_policy(pomdp, seed), strings(actions * observations, length)
    computed = pomdp.to_wfa(policy)(as_batch(histories))
    assert computed.tolist() == pytest.approx([g_by_paths(pomdp, policy, history) for history in histories])


@pytest.mark.parametrize("seed", range(4))
def test_theorem_against_enumerated_futures(seed):
    pomdp, gamma, depth = random_pomdp(seed, states=2), 0.1, 5
    policy, history = random_policy(pomdp, seed), (seed,)
    wfa = pomdp.to_wfa(policy)
    value = functional.forward(wfa.beta, wfa.B, ValueHead(gamma)(wfa), as_batch([history])).item()
    enumerated = sum(
        gamma**n * g_by_paths(pomdp, policy, history + future)
        for n in range(depth)
        for future in strings(4, n)
    )
    assert abs(value - enumerated) <= np.abs(pomdp.R).max() * gamma**depth / (1 - gamma)


@given(st.integers(1, 6), st.sampled_from([(), (2,)]))
def test_theorem_against_the_neumann_series(k, outputs):
    _, B, tau = random_weights(2, k, outputs)
    B /= torch.linalg.matrix_norm(B.sum(dim=0), 2)
    series = sum(torch.linalg.matrix_power(0.8 * B.sum(dim=0), n) @ tau for n in range(150))
    assert_close(functional.value(B, tau, 0.8), series)


def test_tigers_uniform_value_in_closed_form():
    wfa = torchwfa.tiger().to_wfa()
    assert (wfa.beta @ ValueHead(0.95)(wfa)).item() == pytest.approx((-1 - 45 - 45) / 3 / (1 - 0.95))


def test_value_gradient():
    _, B, tau = random_weights(2, 3)
    arguments = (0.1 * B).requires_grad_(), tau.requires_grad_()
    assert torch.autograd.gradcheck(lambda B, tau: functional.value(B, tau, 0.9), arguments)


@pytest.mark.parametrize("M", [[[2.0]], [[-3.0]], [[0.0, -2.5], [2.5, 0.0]]])
def test_a_divergent_series_is_refused(M):
    with pytest.raises(ValueError, match="diverges"):
        ValueHead(0.5)(with_step(torch.tensor(M)))


def test_a_large_norm_is_not_mistaken_for_divergence():
    omega = ValueHead(0.5)(with_step(torch.tensor([[1.999, 1e6], [0, 0]], dtype=torch.float64)))
    assert omega.tolist() == pytest.approx([(1 + 0.5e6) / 0.0005, 1])


def test_nan_is_refused_before_it_reaches_the_eigenvalue_solver():
    with pytest.raises(ValueError, match="NaN"):
        functional.value(torch.full((1, 2, 2), math.nan), torch.ones(2), 0.9)


@pytest.mark.parametrize("gamma", [1, 1.5, -0.1, math.nan, "0.9"])
def test_a_bad_discount_is_refused(gamma):
    with pytest.raises(ValueError, match="discount below 1"):
        ValueHead(gamma)


@pytest.mark.parametrize("gamma", [0.5, 0.95, 0.999])
def test_a_true_process_is_not_penalised(gamma):
    assert ValueHead(gamma).penalty(random_pomdp(0, states=6).to_wfa()) == 0


@pytest.mark.parametrize(
    "M",
    [
        torch.zeros(3, 3),
        torch.ones(3, 3).triu(1),
        2 * torch.eye(3),
        2 * torch.eye(3) + torch.ones(3, 3).triu(1),
        1e6 * torch.ones(3, 3),
        1e-25 * torch.ones(3, 3),
    ],
    ids=["zero", "nilpotent", "repeated", "defective", "huge", "tiny"],
)
def test_the_penalty_has_a_finite_gradient_where_eigenvalues_do_not(M):
    wfa = with_step(M)
    penalty = ValueHead(0.9).penalty(wfa)
    penalty.backward()
    assert wfa.B.grad.isfinite().all()
    assert (penalty > 0) == (M[0, 0] > 1)


def test_descending_on_the_penalty_restores_convergence():
    wfa, head = WFA.from_tensors(*random_weights(3, 5)), ValueHead(0.95)
    with pytest.raises(ValueError, match="diverges"):
        head(wfa)
    optimizer = torch.optim.Adam([wfa.B], 0.03)
    for _ in range(300):
        optimizer.zero_grad()
        head.penalty(wfa).log1p().backward()
        optimizer.step()
    assert torch.linalg.eigvals(0.95 * wfa.B.sum(dim=0)).abs().max() < 1


@pytest.mark.parametrize("k", [1, 4, 64])
def test_a_new_layer_has_a_value(k):
    wfa = WFA(6, k)
    assert_close(ValueHead(0.99)(wfa), wfa.tau / 0.01, rtol=1e-2, atol=1e-2)


def test_a_policy_must_be_a_distribution_for_each_state():
    with pytest.raises(ValueError, match=r"policy\[0\] sums to 3"):
        torchwfa.tiger().to_wfa(np.ones((2, 3)))
    with pytest.raises(ValueError, match=r"policy must have shape \[2, 3\]"):
        torchwfa.tiger().to_wfa(np.eye(2))
