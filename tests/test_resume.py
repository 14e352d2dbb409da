"""A run that is cut short, at any stage, goes on to the very result that it would have had."""

import errno
import itertools
import json
import re
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
from conftest import QUICK
from toys import tiger_frame

import torchwfa

pytestmark = pytest.mark.usefixtures("hasty")

STORED = Path(__file__).parent / "data" / "format-3" / "killed-run"
# Without a search, every epoch changes the weights, and a high rate makes the scheduler act.
SLOW = ("model.search=false", "model.states=3", "trainer.max_epochs=7", "trainer.learning_rate=0.5")


def assert_same_agents(first, second):
    agents = [torchwfa.load(Path(folder, "agent.pt")) for folder in (first, second)]
    assert (agents[0].estimate, agents[0].curve) == (agents[1].estimate, agents[1].curve)
    assert torch.equal(agents[0]._vectors, agents[1]._vectors)
    assert torch.equal(agents[0].wfa.B, agents[1].wfa.B)


@pytest.mark.parametrize(
    ("arguments", "kills"),
    [
        (
            ("estimate=true", "trainer.max_epochs=2"),
            ["data", "init", "search", "finetune", "plan", "estimate"],
        ),
        (SLOW, ["epoch", "epoch", "epoch"]),
        (("model=signed", "trainer.max_epochs=3"), ["init", "epoch"]),
        (("data.rounds=2", "trainer.max_epochs=0"), ["round-0", "round-1", "round-2"]),
        (
            ("env=gym", "env.id=FrozenLake-v1", "data.rounds=2", "trainer.max_epochs=0"),
            ["round-0", "round-1"],
        ),
    ],
    ids=["stages", "epochs", "signed", "rounds", "gym"],
)
def test_a_run_killed_again_and_again_ends_as_if_it_never_was(command, killed, arguments, kills):
    command(*QUICK, *arguments, "hydra.run.dir=whole")
    for stage in kills:
        killed(stage, *QUICK, *arguments, "hydra.run.dir=cut")
    command(*QUICK, *arguments, "resume=cut")
    assert_same_agents("whole", "cut")
    assert "Resuming" in Path("cut/torchwfa.log").read_text("utf-8")
    assert not Path("cut/progress").exists()


def test_another_config_is_refused_by_its_keys_and_costs_nothing(command, killed):
    killed("search", *QUICK, "hydra.run.dir=run")
    before = {path: path.read_bytes() for path in [*Path("run/progress").iterdir()]}
    for where in ("resume=run", "hydra.run.dir=run"):
        with pytest.raises(
            SystemExit, match=r'(?s)model was "auto", and is now "tt"; seed was 0.*steps=3000'
        ):
            command(*QUICK, where, "seed=1", "model=tt")
    assert before == {path: path.read_bytes() for path in Path("run/progress").iterdir()}


def test_the_folder_alone_is_enough_and_a_finished_run_is_left_alone(command, killed):
    killed("init", *QUICK, "seed=3", "hydra.run.dir=run")
    (first,) = command("resume=run")
    assert command("resume=run") == [first]
    record = json.loads(Path("run/run.json").read_text())
    assert (record["config"]["seed"], record["versions"]["torch"]) == (3, torch.__version__)
    assert "seed: 3" in Path("run/.hydra/config.yaml").read_text()
    assert command(*QUICK, "experiment=uqf", "hydra.run.dir=run") != [
        first
    ]  # without resume=, it starts afresh


def test_a_stored_config_imports_nothing(command, killed):
    killed("init", *QUICK, "trainer.logger=CSVLogger", "hydra.run.dir=run")
    with pytest.raises(SystemExit, match=r"names code to import.*trainer.logger=CSVLogger"):
        command("resume=run")


def test_what_cannot_be_resumed_is_named(command, killed):
    with pytest.raises(SystemExit, match="no run to resume"):
        command("resume=nowhere")
    tiger_frame(1000).to_csv("log.csv")
    killed("init", "env=log", "env.path=log.csv", "hydra.run.dir=run")
    Path("run/progress/init.pt").write_bytes(b"PK")
    with pytest.raises(SystemExit, match=r"init.pt is cut short.*delete it"):
        command("resume=run")
    tiger_frame(1100).to_csv("log.csv")
    with pytest.raises(SystemExit, match="data has changed"):
        command("resume=run")


def test_a_full_disk_leaves_the_earlier_run_whole(command, monkeypatch):
    command(*QUICK, "experiment=uqf", "hydra.run.dir=run")
    before = {name: Path("run", name).read_bytes() for name in ("agent.pt", "metrics.json", "run.json")}
    full = OSError(errno.ENOSPC, "No space left on device")
    monkeypatch.setattr(
        "os.fsync", mock.Mock(side_effect=itertools.chain([None] * 4, itertools.repeat(full)))
    )
    with pytest.raises(SystemExit, match=r"cannot write .*agent.pt.*No space"):
        command(*QUICK, "experiment=uqf", "seed=1", "hydra.run.dir=run")
    assert before == {name: Path("run", name).read_bytes() for name in before}


def test_a_run_of_format_version_3_resumes_from_its_own_command_with_the_epochs_of_its_time(command, killed):
    killed("search", *QUICK, "trainer.max_epochs=20", "hydra.run.dir=run")
    path = Path("run/progress/run.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 3}))
    command(*QUICK, "resume=run")
    assert re.search(
        r"(?s)Resuming after the stage search.*Fine-tuned", Path("run/torchwfa.log").read_text("utf-8")
    )


@pytest.mark.parametrize("kind", ["stages", "rounds"])
def test_a_killed_run_of_format_version_3_still_resumes(command, kind):
    shutil.copytree(STORED / kind, "run/progress")
    (metrics,) = command("resume=run")
    assert "Resuming" in Path("run/torchwfa.log").read_text("utf-8")
    assert metrics["return_mean"] > 10
