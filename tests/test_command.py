import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path
from unittest import mock

import pandas as pd
import pytest
from hydra import compose, initialize_config_dir

import torchwfa
from torchwfa import cli
from torchwfa.training.settings import Settings

ROOT = Path(__file__).parents[1]
CASES = ROOT / "tests" / "data" / "pomdp-cases"


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Run the command in this process, and return the metrics of each run."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HYDRA_FULL_ERROR", "0")

    def command(*arguments):
        monkeypatch.setattr(sys, "argv", ["torchwfa", *arguments])
        cli.main()
        return [json.loads(path.read_text()) for path in sorted(tmp_path.rglob("metrics.json"))]

    return command


def test_the_main_job(tmp_path):
    done = subprocess.run([sys.executable, ROOT / "train.py", "env=tiger"], cwd=tmp_path, capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
    (folder,) = tmp_path.glob("outputs/*/*")
    metrics = json.loads((folder / "metrics.json").read_text())
    assert metrics["return_mean"] > 19
    assert metrics["random_return"] == pytest.approx(-606.667)
    assert 0 < metrics["return_stderr"] < 0.2
    assert list(metrics["seconds"]) == ["init", "finetune", "plan"]
    assert torchwfa.load(folder / "agent.pt").episode().act() == "listen"
    for word in (b"Planning", b"Return", b"Random policy", b"States", b"Seconds"):
        assert word in done.stdout


def test_the_configs_defaults_are_the_librarys():
    with initialize_config_dir(str(ROOT / "configs"), version_base="1.3"):
        assert cli._settings(compose("config"), None) == Settings()


def test_the_bare_method(command):
    (metrics,) = command("experiment=uqf", "data.steps=2e4")
    assert metrics["return_mean"] > 0
    assert metrics["model_value"] < -500  # that of the uniform policy


def test_a_pomdp_file_brings_its_discount(command):
    (metrics,) = command("env=pomdp", f"env.path={CASES / 'cost-and-names.pomdp'}", "data.steps=2000")
    assert (metrics["gamma"], metrics["return_mean"]) == pytest.approx((0.5, -2), abs=1e-3)


def test_a_log(command, tiger_data, tmp_path):
    columns = {
        "episode": [step // 100 for step in range(tiger_data.num_steps)],
        "action": [tiger_data.actions[a] for a in tiger_data.action],
        "reward": tiger_data.reward,
        "next_observation": [tiger_data.observations[o] for o in tiger_data.observation],
    }
    pd.DataFrame(columns).to_csv(tmp_path / "log.csv")
    (metrics,) = command("env=log", "env.path=log.csv", "gamma=0.95")
    assert "return_mean" not in metrics
    assert torchwfa.evaluate(torchwfa.load(*tmp_path.rglob("agent.pt")), torchwfa.tiger()).mean > 19


def test_a_maze_from_a_file(command, tmp_path):
    (tmp_path / "maze.txt").write_text("S.G\n")
    (metrics,) = command("env=gridworld", "env.path=maze.txt", "data.steps=5000", "init=sketch")
    assert metrics["return_mean"] > 3 * metrics["random_return"] > 0


@pytest.mark.parametrize("arguments", ["env=pocman", "env.noise_bits=8 model=tt"])
def test_worlds_of_many_sensors(command, arguments):
    (metrics,) = command(*arguments.split(), "data.steps=10000", "model.states=24", "evaluation.episodes=200")
    assert metrics["return_mean"] > metrics["random_return"] + 30


def test_rounds_and_a_controller(command, tmp_path, capsys):
    (metrics,) = command("data.rounds=2", "data.steps=2e4", "controller.nodes=5", "trainer.max_epochs=1")
    assert (len(metrics["curve"]), metrics["steps"]) == (3, 20_000)
    assert min(metrics["return_mean"], metrics["controller"]["return_mean"]) > 19
    assert next(tmp_path.rglob("controller.txt")).read_text("utf-8").count("listen") == 3
    assert "#" * 30 in capsys.readouterr().out


def test_a_gymnasium_id_with_options(command):
    (metrics,) = command(
        "env=gym", "env.id=FrozenLake-v1", "+env.options.is_slippery=false", "data.steps=1e4"
    )
    assert metrics["return_mean"] == pytest.approx(0.95**5)
    assert metrics["random_return"] < 0.1


def test_ctrl_c_during_evaluation_says_what_is_kept(command, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(torchwfa, "evaluate", mock.Mock(side_effect=KeyboardInterrupt), raising=False)
    with pytest.raises(SystemExit, match="130"):
        command("experiment=uqf", "data.steps=1000")
    (log,) = tmp_path.rglob("log.csv")
    assert str(log.parent) in capsys.readouterr().err
    assert torchwfa.load(log.with_name("agent.pt")).actions == torchwfa.read_log(log).actions


def test_a_sweep(command):
    runs = command(
        "-m", "model=stochastic,signed", "model.states=2,3", "data.steps=1000", "trainer.max_epochs=1"
    )
    assert [metrics["states"] for metrics in runs] == [2, 3, 2, 3]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("gamma=1", "discount below 1"),
        ("env=log", "env.path is needed"),
        ("env=log env.path=absent.csv", "absent.csv"),
        (f"env=pomdp env.path={CASES / 'action-name-case.pomdp'}", "unknown action Physio on line 6"),
        (f"env=pomdp env.path={CASES / 'undiscounted-horizon.pomdp'}", "set gamma"),
        ("data.steps=1e12", "past the limit"),
        ("env=gridworld env.maze=spiral", "name one of ring"),
        ("env.noise_bits=30 model=stochastic data.steps=100", "model=tt and init=sketch"),
        ("env=gym", "env.id is needed"),
        ("env=gym env.id=CartPole-v1", "is a Box"),
        ("env=log env.path=log.csv data.rounds=3", "needs a simulator"),
        ("data.rounds=often", "unless it is auto"),
        ("env=lion", "Could not find 'env/lion'"),
        ("model.sates=4", "model.sates"),
        ("-m model.states=0,-1", "at least 1"),
    ],
    ids=lambda text: text[-24:],
)
def test_bad_input_is_one_message_and_a_failure(command, arguments, message):
    with pytest.raises(SystemExit, match=f"(?s)^error: .*{message}"):
        command(*arguments.split())


def test_a_wheel_finds_its_configs_from_any_folder(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True
    )
    with zipfile.ZipFile(*tmp_path.glob("*.whl")) as wheel:
        wheel.extractall(tmp_path / "site")
    assert "torchwfa = torchwfa.cli:main" in next(tmp_path.rglob("entry_points.txt")).read_text()
    script = "from torchwfa import cli; print(cli._CONFIGS); cli.main()"
    printed = subprocess.check_output(
        [sys.executable, "-c", script, "experiment=uqf", "--cfg", "job"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(tmp_path / "site")},
        text=True,
    )
    assert str(Path("site", "torchwfa", "configs")) in printed
    assert "name: greedy" in printed
