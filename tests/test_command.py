import io
import json
import re
import shlex
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from conftest import QUICK
from hydra import compose, initialize_config_dir

import torchwfa
from torchwfa import cli
from torchwfa.cli import configuration, outputs
from torchwfa.learning.settings import Settings

ROOT = Path(__file__).parents[1]
CASES = ROOT / "tests" / "data" / "pomdp-cases"
pytestmark = pytest.mark.usefixtures("hasty")


def test_the_configs_defaults_are_the_librarys():
    with initialize_config_dir(str(ROOT / "configs"), version_base="1.3"):
        assert configuration.settings_of(configuration.checked(compose("config"))) == Settings()


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/*/*.yaml")), ids=lambda path: path.stem)
def test_every_config_fits_the_schema(path):
    needed = [f"env.{key}=x" for key in re.findall(r"(\w+): \?\?\?", path.read_text("utf-8"))]
    with initialize_config_dir(str(ROOT / "configs"), version_base="1.3"):
        cfg = compose("config", [f"{path.parent.name}={path.stem}", "+tag=mine", *needed])
    config = configuration.checked(cfg)
    assert config.env == type(config.env)(cfg.env.name, **{word[4:-2]: "x" for word in needed})


def test_lightnings_loggers_and_callbacks(command, tmp_path):
    stop = "{_target_:EarlyStopping,monitor:val_loss,min_delta:9,patience:1}"
    command(
        *QUICK, "trainer.logger=CSVLogger", f"trainer.callbacks=[ModelCheckpoint,LearningRateMonitor,{stop}]"
    )
    logged = pd.read_csv(*tmp_path.glob("outputs/*/*/lightning_logs/*/metrics.csv"))
    assert {"train_loss", "val_likelihood", "lr-Adam"} <= set(logged)
    assert logged.epoch.max() == 1
    assert torchwfa.FineTuner.load_from_checkpoint(*tmp_path.rglob("*.ckpt")).wfa.num_states == 2


def test_the_bare_method(command, tmp_path):
    (metrics,) = command("experiment=uqf", "data.steps=2e4")
    assert "signed model" in metrics["not_exported"]["model.pomdp"]
    assert "Hankel spectrum</h3>" in next(tmp_path.rglob("report.html")).read_text("utf-8")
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


@pytest.mark.parametrize("arguments", ["env.path=maze.txt", "env.path=../maze.txt", "-m env.path=maze.txt"])
def test_a_path_is_found_when_hydra_changes_folder(command, tmp_path, arguments):
    (tmp_path / "maze.txt").write_text("S.G\n")
    quick = "data.steps=1000 model.search=false trainer.max_epochs=0 evaluation.episodes=10 report=false"
    (metrics,) = command(*f"{arguments} env=gridworld hydra.job.chdir=true hydra.run.dir=run {quick}".split())
    assert metrics["steps"] == 1000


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
    assert "Learning curve: rounds" in next(tmp_path.rglob("report.html")).read_text("utf-8")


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


def test_a_tiny_log_claims_nothing_in_any_run_of_a_sweep(command, tmp_path, capsys):
    (tmp_path / "log.csv").write_text("action,reward,observation\n" + "a,1,x\nb,0,y\nb,2,x\n" * 4)
    with pytest.warns(UserWarning, match="too small"):
        runs = command(
            "-m", "env=log", "env.path=log.csv", "seed=0,1", "trainer.max_epochs=0", "estimate=true"
        )
    assert ["too small" in metrics["warnings"][0] for metrics in runs] == [True, True]
    assert "nothing is claimed" in runs[0]["verdict"]
    assert "Gain" not in capsys.readouterr().out
    assert all("90% range:" not in path.read_text("utf-8") for path in tmp_path.rglob("report.html"))


def test_a_fault_in_the_page_keeps_the_rest(command, tmp_path, monkeypatch):
    monkeypatch.setattr(outputs, "write_page", mock.Mock(side_effect=MemoryError))
    with pytest.warns(UserWarning, match="report.html could not be written"):
        (metrics,) = command("experiment=uqf", "data.steps=1000", "export=false", "evaluation.episodes=2")
    assert metrics["files"] == ["agent.pt", "metrics.json"]
    assert torchwfa.load(*tmp_path.rglob("agent.pt")).num_states == metrics["states"]


@pytest.fixture
def saved(command, tiger_agent, capsys):
    """Run a command on a saved agent, and return what it printed."""
    tiger_agent.save("agent.pt")
    return lambda line: [command(*shlex.split(line)), capsys.readouterr().out][1]


def test_asking_for_an_action(saved):
    assert saved("act agent.pt") == "listen\n"
    assert saved("act . listen tiger-left listen '' listen tiger-left") == "open-right\n"
    assert json.loads(saved("act --json agent.pt"))["model_value"] == pytest.approx(19.37, abs=0.01)


def test_asking_imports_nothing_slow(saved):
    script = "import runpy, sys; runpy.run_path(sys.argv.pop(1), run_name='__main__'); print(*sys.modules)"
    words = subprocess.check_output(
        [sys.executable, "-c", script, ROOT / "train.py", "act", "agent.pt"], text=True
    )
    assert words.startswith("listen\n")
    assert not {"hydra", "pandas", "pytorch_lightning"} & set(words.split())


def test_a_history_of_raw_readings_and_rewards(saved):
    """The right action is the last cue, if the last reward was 1; and otherwise the other."""
    rng = np.random.default_rng(0)
    cue, action = rng.integers(2, size=(2, 50, 41))
    reward = np.ones(cue.shape)
    for t in range(1, 41):
        reward[:, t] = action[:, t] == (cue[:, t - 1] == reward[:, t - 1])
    seen = np.stack([cue + 0.25, 0 * cue], axis=2)
    data = torchwfa.Trajectories(
        action[:, 1:], seen[:, 1:], reward[:, 1:], sensor_names=["a,b", "c"], bins="auto", sees_rewards=True
    )
    torchwfa.fit(data, 0.5, max_epochs=0, estimate=False).save("agent.pt")
    assert saved("act agent.pt 0 a,b=1.1,c=0,reward=1") == "1\n"
    assert saved("""act agent.pt 0 '{"a,b": 1.1, "c": 0, "reward": 0}'""") == "0\n"
    for wrong in ("1.1", "c=0,d=1", "c=0,c=0", "reward=lots", "a,b=hot", "{c"):
        with pytest.raises(SystemExit, match="step 1 of the history"):
            saved(f"act agent.pt 0 {wrong}")


def test_evaluating_and_exporting_a_saved_agent(saved):
    assert saved("export agent.pt model.pomdp --to out").strip() == str(Path("out/model.pomdp"))
    metrics = json.loads(
        saved("evaluate agent.pt env=pomdp env.path=out/model.pomdp evaluation.episodes=500 --json")
    )
    assert metrics["return_mean"] == pytest.approx(19.37, abs=4 * metrics["return_stderr"])
    assert saved("evaluate agent.pt env=tiger evaluation.episodes=20").startswith("The policy beats")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("act absent.pt", "absent.pt"),
        ("act agent.pt listen", "pairs of an action"),
        ("act agent.pt dance tiger-left", "step 1 .*the actions are listen"),
        ("evaluate agent.pt", "holds no estimate"),
        ("evaluate agent.pt seed=1", "name the simulator"),
        ("evaluate agent.pt env=tiger gamma=0.5", "got gamma"),
        ("evaluate agent.pt env=log", "env.path is needed"),
        ("evaluate agent.pt env=lion", "Could not find"),
        ("evaluate agent.pt env=gridworld", "this environment lacks"),
        ("export agent.pt policy.txt", "must be one of"),
    ],
)
def test_bad_input_with_a_saved_agent(saved, line, message):
    with pytest.raises(SystemExit, match=f"(?s)^error: .*{message}"):
        saved(line)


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
        ("env=gym env.id=Pendulum-v1", "is a Box"),
        ("env=log env.path=log.csv data.rounds=3", "needs a simulator"),
        ("data.rounds=often", "unless it is auto"),
        ("report=often", "true or false"),
        ("env=lion", "Could not find 'env/lion'"),
        ("model.sates=4", "model.sates"),
        ("+model.sates=4", "did you mean model.states"),
        ("+gama=0.9", "did you mean gamma"),
        ("+env.colour=red", "here env has name, gauges, noise_bits"),
        ("model.states=many", "model.states must be a whole number; got 'many'"),
        ("trainer.learning_rate=fast", "learning_rate must be a number"),
        ("data=4", "data holds the keys steps"),
        ("trainer=ddp data.rounds=2", "runs in one process"),
        ("trainer.logger=Diary", "trainer.logger: cannot make Diary"),
        ("trainer.callbacks=builtins.dict", "trainer.callbacks"),
        ("env=log env.cost=Größe", "Quote a name"),
        ("hydra/launcher=joblib_", r"pip install 'torchwfa\[joblib\]'"),
        ("-m model.states=0,-1", "at least 1"),
    ],
    ids=lambda text: text[-24:],
)
def test_bad_input_is_one_message_and_a_failure(command, arguments, message):
    with pytest.raises(SystemExit, match=f"(?s)^error: .*{message}"):
        command(*arguments.split())


def test_a_narrow_stream_escapes_what_it_cannot_write(monkeypatch):
    monkeypatch.setattr("sys.stdout", stream := io.TextIOWrapper(io.BytesIO(), "cp1252"))
    cli.own_the_process.__wrapped__()
    print("γ → é", end="", flush=True)
    assert stream.buffer.getvalue().decode("cp1252") == r"\u03b3 \u2192 é"


def test_an_option_of_the_log_without_its_prefix_is_named(command):
    with pytest.raises(SystemExit, match=r"write env\.terminated="):
        command("env=log", "env.path=log.csv", "terminated=Gone")
