from collections import Counter

import numpy as np
import pytest
import torch
from oracles import error, logged, product, random_pomdp, random_weights, strings, uniformly
from scipy import sparse

import torchwfa
from torchwfa import Trajectories, ValueHead, spectral_init
from torchwfa.data.encoding import encode
from torchwfa.spectral.hankel import exact_spectrum
from torchwfa.spectral.recovery import Blocks, recover
from torchwfa.spectral.svd import truncated_svd

both_methods = pytest.mark.parametrize("method", ["svd", "sketch"])
PROCESS = random_pomdp(3, states=3, observations=3, sharpness=3)


class ExactHankel:
    def __init__(self, f, num_symbols):
        basis = [string for length in range(3) for string in strings(num_symbols, length)]
        self.matrix = np.array([[f(u + v) for v in basis] for u in basis])
        self.shifted = np.array(
            [[[f((*u, s, *v)) for v in basis] for u in basis] for s in range(num_symbols)]
        )

    def blocks(self, left, right):
        return Blocks(self.matrix[:1] @ right, left.T @ self.shifted @ right, left.T @ self.matrix[:, :1])


@pytest.mark.parametrize("k", [1, 3, 6])
def test_an_exact_hankel_matrix_gives_the_function_exactly(k):
    weights = [weight.numpy() for weight in random_weights(3, k)]
    hankel = ExactHankel(lambda string: product(*weights, string), 3)
    svd = truncated_svd(sparse.csr_array(hankel.matrix), 10, np.random.default_rng(0))
    assert len(svd.D) == k
    (beta,), B, tau = recover(hankel.blocks, svd)
    for string in strings(3, 7)[::50]:  # longer than any in the matrix
        assert product(beta, B, tau[:, 0], string) == pytest.approx(product(*weights, string), rel=1e-6)


@both_methods
def test_the_error_falls_as_the_root_of_the_sample(method):
    def mean_error(steps):
        samples = (torchwfa.sample(PROCESS, steps, episode_length=10, seed=seed) for seed in range(4))
        return np.mean([error(spectral_init(data, 3, method), PROCESS) for data in samples])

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
@both_methods
def test_the_rank_is_read_from_the_singular_values(states, method):
    pomdp = random_pomdp(3, states, observations=3, sharpness=3)
    assert spectral_init(torchwfa.sample(pomdp, 50_000), method=method).num_states == states


@pytest.mark.parametrize("states", [2, 4, 30])
@both_methods
def test_spare_states_leave_the_value_right(tiger_data, states, method):
    wfa = spectral_init(tiger_data, states, method)
    assert wfa.num_states == states
    assert (wfa.beta @ ValueHead(0.95)(wfa)).item() == pytest.approx(-606.67, rel=0.05)


@both_methods
def test_a_logger_that_follows_the_observations_is_weighted_out(method):
    steps = logged(PROCESS, lambda seen: np.where(seen[:, None] == 0, [0.8, 0.2], [0.3, 0.7]), 20_000, 10)
    weighted = error(spectral_init(Trajectories(**steps), 3, method), PROCESS)
    unweighted = error(spectral_init(Trajectories(**steps | {"probabilities": None}), 3, method), PROCESS)
    assert weighted < min(0.05, unweighted / 2)


@both_methods
def test_readings_missed_at_random_do_not_bias_it(method):
    steps = logged(PROCESS, uniformly(PROCESS), 20_000, 10)
    steps["observations"][np.random.default_rng(5).random((20_000, 10)) < 0.2] = -1
    assert error(spectral_init(Trajectories(**steps), 3, method), PROCESS) < 0.05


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
    [
        ({"num_states": 0}, "at least 1"),
        ({"num_states": 10**5}, "limit"),
        ({"method": "em"}, "one of auto, svd, sketch"),
    ],
)
def test_bad_options_are_refused(tiger_data, options, message):
    with pytest.raises(ValueError, match=message):
        spectral_init(tiger_data, **options)


def test_the_hankel_matrix_against_counted_windows():
    actions, seen = np.random.default_rng(0).integers(2, size=(2, 400, 12))
    alphabet, episodes = encode(Trajectories(actions, seen, 0 * seen, probabilities=0.5 + 0 * seen))
    counts, pasts, futures = Counter(), Counter(), Counter()
    for episode in episodes.symbols.tolist():
        for t in range(len(episode) + 1):
            behind, ahead = ("mark", *episode[:t])[::-1], tuple(episode[t:])
            us, vs = ({side[:n] for n in range(4)} for side in (behind, ahead))
            pasts.update(us)
            futures.update(vs)
            counts.update((u, v) for u in us for v in vs if len(ahead) > 3)
    H = np.array(
        [[counts[u, v] / ((pasts[u] + 10) * (futures[v] + 10)) ** 0.5 for v in futures] for u in pasts]
    )
    spectrum = exact_spectrum(alphabet, episodes, 10, np.random.default_rng(0))
    assert spectrum.svd.D == pytest.approx(np.linalg.svd(H).S[:10], rel=1e-4)


def test_too_many_symbols_are_refused_with_advice():
    data = torchwfa.sample(torchwfa.with_noise(torchwfa.tiger(), 30), 12_000)
    with pytest.raises(ValueError, match=r"2,147,483,648 observations, past the limit of 100,000.*model=tt"):
        spectral_init(data)
    with pytest.raises(ValueError, match=r"past the limit of 10,000; use init=sketch"):
        torchwfa.fit(data, model="tt", init="svd")
