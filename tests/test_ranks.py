"""Two gloo ranks on the loopback, against one process."""

import os
import socket
import subprocess
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
from conftest import QUICK
from toys import tiger_frame, write_parts

import torchwfa
from torchwfa.cli import launch
from torchwfa.formats.streaming import shared_stream
from torchwfa.learning import halves
from torchwfa.learning.pipeline import fine_tuned, planned
from torchwfa.learning.progress import Progress
from torchwfa.learning.settings import Settings
from torchwfa.ranks import ALONE, SharedError
from torchwfa.spectral.sketch import Sums


def shared_work(ranks, folder):
    """What both ranks do. Parts are small, so that each has several."""

    found = {}
    with (
        mock.patch("torchwfa.formats.buckets.PART_ROWS", 2000),
        mock.patch("torchwfa.data.stream.SAMPLE_STEPS", 4000),
        mock.patch("torchwfa.data.shard.PART_STEPS", 1000),
        mock.patch.object(Sums, "factored", autospec=True, side_effect=Sums.factored) as factored,
    ):
        stream = shared_stream(folder, ranks, bins=None, missing=None, sees_rewards=False)
        found["shares"] = ranks.gathered(lambda: sum(steps for steps, _ in stream._rest))
        for name, data, settings in [
            ("signed", stream, Settings(model="signed", max_epochs=0)),
            ("stream", stream, Settings(max_epochs=1)),
            ("memory", torchwfa.read_log(folder), Settings(init="sketch", max_epochs=2)),
        ]:
            tuned = fine_tuned(data, settings, Progress(None, ranks))
            found[name] = factored.call_args and factored.call_args.args[0], tuned
        with mock.patch("torchwfa.learning.judge.refitted", side_effect=halves.refitted) as refitted:
            found["estimate"] = planned(found["stream"][1], Progress(None, ranks)).agent.estimate
        found["halves"] = ranks.gathered(lambda: refitted.call_count)
        with pytest.raises(SharedError if ranks.size > 1 else ValueError, match="the last rank's"):
            ranks.gathered(lambda: ranks.rank < ranks.size - 1 or int("the last rank's"))
    return found


def test_two_ranks_get_the_sketch_and_the_return_of_one(tmp_path):

    work = partial(shared_work, folder=write_parts(tiger_frame(20_000), tmp_path, 3))
    with launch.leading(2, work) as ranks:
        two = work(ranks)
    one = work(ALONE)
    assert min(two["shares"]) > 4000
    assert sum(two["shares"]) == sum(one["shares"])
    for name in ("signed", "stream", "memory"):
        torch.testing.assert_close(two[name][0], one[name][0], rtol=1e-12, atol=1e-9)
    torch.testing.assert_close(*(own["signed"][1].start.wfa.B for own in (two, one)), rtol=0, atol=1e-4)
    assert (one["halves"], two["halves"]) == ([10], [5, 5])
    assert two["estimate"].low <= one["estimate"].value <= two["estimate"].high
    assert two["estimate"].established
    for name in ("stream", "memory"):
        assert two[name][1].losses == pytest.approx(one[name][1].losses, abs=0.01)
        assert torchwfa.evaluate(planned(two[name][1], Progress()).agent, torchwfa.tiger()).mean > 19


def test_a_sweep_of_ddp_runs_with_the_flag_last_resumes_on_every_rank(command, killed, tmp_path):
    arguments = *QUICK, "trainer=ddp", "trainer.max_epochs=3", "model=signed", "estimate=false", "seed=1"
    killed("epoch", *arguments, "hydra.sweep.dir=sweep", "-m")
    (metrics,) = command(*arguments, "resume=sweep", "-m")
    assert "Resuming at epoch 1" in (tmp_path / "sweep/0/torchwfa.log").read_text("utf-8")
    assert metrics["return_mean"] > metrics["random_return"]


def test_ranks_that_torchrun_would_start_on_two_machines(command, tmp_path, tmp_path_factory, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as free:
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    for name, value in (
        meeting | {"WORLD_SIZE": "2", "RANK": "0", "GLOO_SOCKET_IFNAME": launch._LOOPBACKS[sys.platform]}
    ).items():
        monkeypatch.setenv(name, value)
    words, elsewhere = ["trainer=ddp", "trainer.max_epochs=1", *QUICK], tmp_path_factory.mktemp("second")
    with subprocess.Popen(
        [sys.executable, "-m", "torchwfa", *words], cwd=elsewhere, env=os.environ | {"RANK": "1"}
    ) as second:
        try:
            (metrics,) = command(*words)
            assert second.wait(60) == 0
        finally:
            second.kill()
    assert (metrics["states"], list(elsewhere.iterdir())) == (2, [])
    assert "on 2 ranks" in Path(*tmp_path.rglob("torchwfa.log")).read_text("utf-8")


def test_a_rank_that_dies_is_named_whatever_the_temporary_folder_is_called(tmp_path, monkeypatch):
    (folder := tmp_path / "two words, é#?%20").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(folder))
    with (
        pytest.raises(ChildProcessError, match="rank 1 stopped with status 1"),
        launch.leading(2, sys.exit) as ranks,
    ):
        ranks.gathered(int)


def test_windows_is_told_of_no_interface_that_it_lacks(monkeypatch):
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    with mock.patch("sys.platform", "win32"), launch._on_the_loopback():
        assert "GLOO_SOCKET_IFNAME" not in os.environ
