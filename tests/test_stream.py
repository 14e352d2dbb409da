"""A folder of Parquet files, read in parts, against the same rows read whole."""

from collections import Counter

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from toys import tiger_frame, write_parts

import torchwfa
from torchwfa.data.selection import selected
from torchwfa.data.shard import divided
from torchwfa.learning.refinement import refined


@pytest.fixture(autouse=True)
def _small_parts(monkeypatch):
    monkeypatch.setattr("torchwfa.formats.buckets.PART_ROWS", 500)
    monkeypatch.setattr("torchwfa.formats.buckets.MOST_BUCKETS", 3)
    monkeypatch.setattr("torchwfa.data.stream.SAMPLE_STEPS", 2000)


@pytest.fixture(scope="module")
def frame():
    return tiger_frame(8000)


def episodes(*parts):
    """By name, so that neither the numbering nor the order counts."""
    found = Counter()
    for data in parts:
        seen = np.array([*data.observations, ""])[data.observation]
        steps = list(zip(np.array(data.actions)[data.action], seen, data.reward, strict=True))
        ends = data.lengths.cumsum()
        for start, end, over in zip(ends - data.lengths, ends, data.terminated, strict=True):
            found[*steps[start:end], over] += 1
    return found


LAYOUTS = {
    "in order": lambda frame: frame,
    "by time": lambda frame: frame.sort_values("step", kind="stable"),
    "shuffled": lambda frame: frame.sample(frac=1, random_state=0),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_parts_hold_every_episode_once_however_the_rows_lie(frame, layout, tmp_path):
    stream = torchwfa.stream_log(write_parts(LAYOUTS[layout](frame), tmp_path, 7))
    whole = torchwfa.read_log(frame)
    assert episodes(*stream) == episodes(whole) == episodes(torchwfa.read_log(tmp_path))
    assert (stream.num_steps, stream.num_episodes, stream.actions) == (8000, 80, whole.actions)
    assert max(part.num_steps for part in list(stream)[1:]) <= 1000 < stream.sample.num_steps < 3500


def test_files_as_other_programs_write_them(frame, tmp_path):
    frame[:4050].astype({"action": "category"}).to_parquet(tmp_path / "part-2.parquet")
    later = frame[4050:6000].astype({"episode": float, "reward": int}).rename(columns=str.upper)
    later.to_parquet(tmp_path / "part-10.parquet")
    frame[:0].to_parquet(tmp_path / "empty.parquet")
    frame[6000:].to_parquet(tmp_path / "more", partition_cols=["episode"])
    (tmp_path / "_temporary").mkdir()
    frame.to_parquet(tmp_path / "_temporary" / "part-0.parquet")
    assert episodes(*torchwfa.stream_log(tmp_path)) == episodes(torchwfa.read_log(frame))


@pytest.mark.parametrize("columns", [[], ["episode"], ["episode", "step"]])
def test_a_long_episode_is_cut_but_begins_only_once(frame, columns, tmp_path):
    one = frame.assign(episode="only", step=range(8000)).drop(columns=columns)
    stream = torchwfa.stream_log(write_parts(one, tmp_path, 12))
    split, shard = divided(stream, torch.Generator())
    strings = [split.train, split.held_out, *(read()[1] for _, read in shard.stored)]
    assert sum(own.num_steps for own in strings) == 8000
    assert sum(int((~own.midway).sum()) for own in strings) == stream.num_episodes == 1


def test_a_long_episode_out_of_order_is_refused(frame, tmp_path):
    write_parts(frame.assign(episode="only", step=range(8000, 0, -1)), tmp_path, 8)
    with pytest.raises(ValueError, match=r"part-1.parquet, row 999: .*sort its rows"):
        torchwfa.stream_log(tmp_path)


def test_every_part_has_the_same_bins_and_a_warning_comes_once(frame, tmp_path):
    heat = np.random.default_rng(0).normal(size=8000)
    odd = frame.assign(next_observation=heat, action=frame.action.where(frame.step > 0, "Listen"))
    with pytest.warns(UserWarning, match="look alike") as caught:
        stream = torchwfa.stream_log(write_parts(odd, tmp_path, 4), sees_rewards=True)
    assert len(caught) == 1
    counts = sum(np.bincount(part.observation, minlength=len(stream.observations)) for part in stream)
    assert counts.tolist() == np.bincount(np.searchsorted(stream.bins["observation"], heat, "right")).tolist()


def test_an_action_and_a_disaster_that_the_sample_lacks_are_learned(frame, tmp_path):
    rare = pd.DataFrame(
        {"episode": [81], "step": 0, "action": "jump", "reward": -1e4, "next_observation": "sky"}
    )
    stream = torchwfa.stream_log(write_parts(pd.concat([frame, rare]), tmp_path, 3))
    jump = stream.actions.index("jump")
    assert jump not in stream.sample.action
    agent = torchwfa.fit(stream, max_epochs=1)
    assert agent._rewards[:, jump].max() < -9000
    assert agent.episode().act() == "listen"
    assert np.sum(agent.estimate.coverage.visits) == pytest.approx(8001)


def test_em_on_a_stream_counts_all_of_it(frame, tmp_path):
    data = torchwfa.TrajectoryDataModule(torchwfa.stream_log(write_parts(frame, tmp_path, 3)))
    _, visits = refined(torchwfa.FineTuner.from_data(data).wfa, data._split, data._shard)
    alphabet, _, held_out = data._split
    held = np.bincount(alphabet.events.action[held_out.symbols[held_out.mask()]])
    assert visits.sum(axis=0) + held == pytest.approx(
        frame.action.value_counts().sort_index().values, rel=1e-4
    )


@pytest.mark.parametrize(("model", "least"), [("stochastic", 19), ("signed", 10)])
def test_the_command_learns_from_a_folder(command, model, least, tmp_path):
    write_parts(tiger_frame(20_000), tmp_path / "log", 5)
    (metrics,) = command("env=log", "env.path=log", f"model={model}", "trainer.max_epochs=2")
    assert (metrics["steps"], metrics["episodes"], metrics["warnings"]) == (20_000, 200, [])
    assert torchwfa.evaluate(torchwfa.load(*tmp_path.rglob("agent.pt")), torchwfa.tiger()).mean > least


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (
            lambda path, own: own.assign(reward=own.reward.where(np.arange(4000) != 7)).to_parquet(path),
            ", row 7",
        ),
        (lambda path, own: own.drop(columns="action").to_parquet(path), " has no action column"),
        (lambda path, own: own.assign(terminated=False).to_parquet(path), " has a terminated column"),
        (lambda path, own: path.write_bytes(path.read_bytes()[:-50]), " is damaged or cut short"),
        (lambda path, own: own.to_csv(path), " is not a Parquet file"),
    ],
)
def test_a_fault_names_its_file(frame, spoil, message, tmp_path):
    spoil(write_parts(frame, tmp_path, 2) / "part-1.parquet", frame[4000:])
    with pytest.raises(ValueError, match=f"part-1.parquet{message}"):
        torchwfa.stream_log(tmp_path)


@given(st.lists(st.lists(st.booleans(), min_size=1, max_size=5), min_size=1).filter(lambda own: any(own[0])))
def test_a_selection_is_the_runs_of_kept_steps(kept):
    numbers = [list(range(len(own))) for own in kept]
    data = torchwfa.Trajectories(numbers, numbers, numbers, terminated=[True] * len(kept))
    part, runs = selected(data, np.concatenate(kept)), []
    for own in kept:
        for step in np.flatnonzero(own):
            if step == 0 or not own[step - 1]:
                runs.append([0, step > 0, False])
            runs[-1][0], runs[-1][2] = runs[-1][0] + 1, step == len(own) - 1
    assert np.column_stack([part.lengths, part._midway, part.terminated]).tolist() == runs
