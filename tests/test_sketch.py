"""Algorithm 2."""

import numpy as np
import pytest
from oracles import error, random_pomdp

import torchwfa
from torchwfa import HankelSketch, Trajectories
from torchwfa.data.encoding import encode
from torchwfa.spectral.projection import Projection
from torchwfa.spectral.sketch import Sums, views_of
from torchwfa.spectral.tape import GAP

PROCESS = random_pomdp(3, states=3, observations=3, sharpness=3)


def part(data, episodes):
    """Some episodes of a log whose episodes are all of one length."""
    fields = (
        field.reshape(data.num_episodes, -1)[episodes]
        for field in (data.action, data.observation, data.reward)
    )
    return Trajectories(*fields, action_names=data.actions, observation_names=data.observations)


def dense(windows, size):
    matrix = np.zeros((len(windows.feature), size))
    np.add.at(matrix, (np.arange(len(matrix))[:, None], windows.feature), windows.value)
    return matrix


@pytest.fixture(scope="module")
def noisy_view():
    alphabet, strings = encode(
        torchwfa.sample(torchwfa.with_noise(torchwfa.tiger(), 2), 300, episode_length=10)
    )
    projection = Projection(alphabet, 64, seed=0)
    return projection, *views_of(projection, alphabet, strings, 3)


def test_a_projection_is_a_product_of_cores(noisy_view):
    projection, view = noisy_view
    action, level, observation, *_ = (field.numpy() for field in view.alphabet.events)
    digits = np.column_stack([action * view.alphabet.reward_levels.shape[1] + level, observation])
    offset, width = projection._offsets[2], projection._widths[2]
    for position in range(7):
        vector = np.eye(width)[0]
        for place, symbol in enumerate(view.tape.symbols[position + 1 : position + 4]):
            for factor, digit in enumerate(digits[symbol]):
                core = (factor, digit, 1, place)
                vector = vector @ (
                    projection._signs[core] * np.roll(np.eye(width), projection._shifts[core], axis=1)
                )
        assert dense(view.futures, 64)[position, offset : offset + width] == pytest.approx(vector)
    assert not dense(view.futures, 64)[view.tape.symbols == GAP].any()


def test_the_fused_sums_equal_the_matrix_products(noisy_view):
    _, view = noisy_view
    sums = Sums.zeros(64)
    sums.accumulate([view])
    past, future = (dense(windows, 64)[view.tape.sides != 0] for windows in (view.pasts, view.futures))
    assert sums.cross == pytest.approx(past.T @ future)
    assert sums.pasts + sums.pasts.T == pytest.approx(past.T @ past)
    assert sums.futures + sums.futures.T == pytest.approx(future.T @ future)


def test_a_stream_recovers_a_known_automaton():
    def stream():
        return (torchwfa.sample(PROCESS, 50_000, episode_length=10, seed=seed) for seed in range(8))

    sketch = HankelSketch(next(stream()))
    for data in stream():
        sketch.update(data)
    wfa = sketch.to_wfa(stream())
    assert (sketch.num_steps, wfa.num_states) == (400_000, 3)
    assert error(wfa, PROCESS) < 0.02


def test_the_error_falls_as_the_sketch_grows():
    pomdp = random_pomdp(0, states=6, observations=8, sharpness=6)
    data = torchwfa.sample(pomdp, 100_000, episode_length=10)

    def mean_error(size):
        sketches = (HankelSketch(data, size, seed=seed).update(data) for seed in range(4))
        return np.mean([error(sketch.to_wfa([data], 6), pomdp) for sketch in sketches])

    small, medium, large = map(mean_error, (16, 48, 256))
    assert small > medium > large
    assert large < small / 2


def test_the_sketches_of_two_shards_add_up(tiger_data):
    shards = part(tiger_data, slice(33)), part(tiger_data, slice(33, None))
    first, second = (HankelSketch(shards[0]).update(shard) for shard in shards)
    total, whole = sum([first, second]), HankelSketch(shards[0]).update(part(tiger_data, slice(None)))
    assert (first.num_steps, total.num_steps) == (3300, whole.num_steps)
    assert np.array(total._sums) == pytest.approx(np.array(whole._sums))


@pytest.mark.parametrize(
    ("options", "message"), [({"seed": 1}, "seed 0 and 1"), ({"size": 32}, "size 64 and 32")]
)
def test_unlike_sketches_refuse_to_be_added(tiger_data, options, message):
    with pytest.raises(ValueError, match=message):
        HankelSketch(tiger_data, 64) + HankelSketch(tiger_data, **{"size": 64} | options)


def test_misuse_is_named(tiger_data):
    sketch, other = HankelSketch(tiger_data, 64), torchwfa.sample(PROCESS, 500)
    with pytest.raises(ValueError, match="different samples"):
        sketch + HankelSketch(other, 64)
    with pytest.raises(ValueError, match="'0' is not in the sample"):
        sketch.update(other)
    with pytest.raises(ValueError, match="is empty"):
        sketch.to_wfa([])
    with pytest.raises(ValueError, match="has 20,000 steps, but the stream gave 0"):
        sketch.update(tiger_data).to_wfa([])


def test_a_reward_that_the_sample_lacks_still_counts():
    usual = np.random.default_rng(0).integers(2, size=(200, 50))
    ruinous = np.where(np.random.default_rng(1).random(usual.shape) < 0.02, -1000, usual)
    shards = [Trajectories(0 * usual, 0 * usual, rewards) for rewards in (usual, ruinous)]
    wfa = HankelSketch(shards[0]).update(shards[0]).update(shards[1]).to_wfa(shards)
    assert (wfa.beta @ wfa.tau).item() == pytest.approx(np.mean([usual, ruinous]), rel=0.1)


def test_a_shard_is_matched_to_the_sample_by_name():
    sample, steps = (
        Trajectories(list("ab" * 5), list("xyzxyzxyzx"), [0] * 10),
        (["b"] * 10, list("zy" * 5), [0] * 10),
    )
    own, named = Trajectories(*steps), Trajectories(*steps, action_names="ab", observation_names="xyz")
    assert np.array_equal(*(HankelSketch(sample).update(data)._sums for data in (own, named)))
