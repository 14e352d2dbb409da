import numpy as np
import pytest
import torch
from oracles import as_batch, logged, product, random_pomdp, random_weights, strings, uniformly
from scipy import sparse

import torchwfa
from torchwfa import Trajectories, ValueHead, spectral_init
from torchwfa.spectral.recovery import recover
from torchwfa.spectral.svd import truncated_svd

PROCESS = random_pomdp(3, states=3, observations=3, sharpness=3)


class ExactHankel:
    def __init__(self, f, num_symbols):
        basis = [string for length in range(3) for string in strings(num_symbols, length)]
        self.matrix = np.array([[f(u + v) for v in basis] for u in basis])
        self.shifted = np.array(
            [[[f((*u, s, *v)) for v in basis] for u in basis] for s in range(num_symbols)]
        )

    def start_rows(self, right):
        return self.matrix[:1] @ right

    def shifts(self, left, right):
        return left.T @ self.shifted @ right

    def empty_future(self):
        return self.matrix[:, 0]


def error(wfa, pomdp):
    """The L1 distance between the two g's, over the histories of 0 to 3 steps."""
    batches = [as_batch(strings(wfa.num_symbols, length)) for length in range(4)]
    return sum((wfa(x) - pomdp.to_wfa()(x)).abs().sum().item() for x in batches) / len(batches)


@pytest.mark.parametrize("k", [1, 3, 6])
def test_an_exact_hankel_matrix_gives_the_function_exactly(k):
    weights = [weight.numpy() for weight in random_weights(3, k)]
    hankel = ExactHankel(lambda string: product(*weights, string), 3)
    svd = truncated_svd(sparse.csr_array(hankel.matrix), 10, np.random.default_rng(0))
    assert len(svd.D) == k
    (beta,), B, tau = recover(hankel, svd)
    for string in strings(3, 7)[::50]:  # longer than any in the matrix
        assert product(beta, B, tau, string) == pytest.approx(product(*weights, string), rel=1e-6)


def test_the_error_falls_as_the_root_of_the_sample():
    def mean_error(steps):
        samples = (torchwfa.sample(PROCESS, steps, episode_length=10, seed=seed) for seed in range(4))
        return np.mean([error(spectral_init(data, 3), PROCESS) for data in samples])

    few, some, many = map(mean_error, (4000, 40_000, 400_000))
    assert few > some > many
    assert 5 < few / many < 25  # √100


def test_the_sparse_svd_agrees_with_the_dense_one():
    rng = np.random.default_rng(0)
    factors = [sparse.random_array(shape, density=0.1, rng=rng) for shape in ((500, 12), (12, 400))]
    matrix = (factors[0] @ factors[1] + 0.01 * sparse.random_array((500, 400), density=0.01, rng=rng)).tocsr()
    ours, (U, D, Vt) = truncated_svd(matrix, 12, rng), np.linalg.svd(matrix.toarray())
    assert ours.D == pytest.approx(D[:12])
    assert ours.U * ours.D @ ours.V.T == pytest.approx(U[:, :12] * D[:12] @ Vt[:12], abs=1e-8)


@pytest.mark.parametrize("states", [1, 2, 3])
def test_the_rank_is_read_from_the_singular_values(states):
    pomdp = random_pomdp(3, states, observations=3, sharpness=3)
    assert spectral_init(torchwfa.sample(pomdp, 50_000)).num_states == states


@pytest.mark.parametrize("states", [2, 4, 30])
def test_spare_states_leave_the_value_right(tiger_data, states):
    wfa = spectral_init(tiger_data, states)
    assert wfa.num_states == states
    assert (wfa.beta @ ValueHead(0.95)(wfa)).item() == pytest.approx(-606.67, rel=0.05)


def test_a_logger_that_follows_the_observations_is_weighted_out():
    steps = logged(PROCESS, lambda seen: np.where(seen[:, None] == 0, [0.8, 0.2], [0.3, 0.7]), 20_000, 10)
    weighted = error(spectral_init(Trajectories(**steps), 3), PROCESS)
    unweighted = error(spectral_init(Trajectories(**steps | {"probabilities": None}), 3), PROCESS)
    assert weighted < min(0.05, unweighted / 2)


def test_readings_missed_at_random_do_not_bias_it():
    steps = logged(PROCESS, uniformly(PROCESS), 20_000, 10)
    steps["observations"][np.random.default_rng(5).random((20_000, 10)) < 0.2] = -1
    assert error(spectral_init(Trajectories(**steps), 3), PROCESS) < 0.05


def test_noisy_rewards_keep_their_means():
    steps = logged(PROCESS, uniformly(PROCESS), 20_000, 10)
    steps["rewards"] += np.random.default_rng(5).normal(size=(20_000, 10))
    assert error(spectral_init(Trajectories(**steps), 3), PROCESS) < 0.06


def test_it_leaves_the_callers_random_numbers_alone(tiger_data):
    before = torch.get_rng_state()
    assert torch.equal(spectral_init(tiger_data).B, spectral_init(tiger_data).B)
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize(
    ("options", "message"),
    [({"num_states": 0}, "at least 1"), ({"num_states": 10**5}, "limit"), ({"method": "em"}, "one of svd")],
)
def test_bad_options_are_refused(tiger_data, options, message):
    with pytest.raises(ValueError, match=message):
        spectral_init(tiger_data, **options)
