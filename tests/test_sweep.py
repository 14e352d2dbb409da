import itertools
import json
import statistics
from pathlib import Path
from xml.etree import ElementTree

import pandas as pd
import pytest
from conftest import QUICK
from omegaconf import OmegaConf
from toys import tiger_frame

from torchwfa.cli import training
from torchwfa.report.sweep import Outcome, Sweep

SWEEP = ("-m", *QUICK, "experiment=uqf", "hydra.sweep.dir=sweep")


def test_the_table_averages_over_seeds(command, capsys):
    runs = command(*SWEEP, "model.states=1,2", "seed=0,1,2")
    returns, table = [metrics["return_mean"] for metrics in runs], pd.read_csv("sweep/sweep.csv")
    assert table["model.states"].tolist() == table.states.tolist() == [1, 2]
    assert table["mean"].tolist() == pytest.approx([sum(returns[:3]) / 3, sum(returns[3:]) / 3])
    assert table.stderr[1] == pytest.approx(statistics.stdev(returns[3:]) / 3**0.5)
    assert f"{table['mean'][1]:.4g}" in capsys.readouterr().out.split("measure")[1]
    assert len(ElementTree.parse("sweep/sweep.svg").findall(".//{*}circle")) == 6 + 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("gamma=0.9,1", "discount below 1"),
        ("seed=range(0,3) model.states=2,two", "model.states must be a whole number"),
        ("env=gridworld env.maze=ring,rign", "name one of ring"),
        ("+trainer.max_epoch=1,2", "did you mean trainer.max_epochs"),
        ("hydra/sweeper=optuna gamma=interval(0.5,1.5)", "discount below 1"),
        ("resume=nowhere", "no sweep to resume"),
    ],
)
def test_a_bad_value_stops_a_sweep_before_any_run(command, arguments, message):
    with pytest.raises(SystemExit, match=f"^error: .*{message}"):
        command(*(word for word in SWEEP if "sweep.dir" not in word), *arguments.split())
    assert list(Path().iterdir()) == []


@pytest.mark.parametrize(
    "launcher",
    ["hydra.sweeper.max_batch_size=1", "hydra/launcher=submitit_local"],
    ids=["in batches", "submitit"],
)
def test_a_failed_run_loses_none_of_the_others(command, launcher):
    tiger_frame(1000).to_csv("log.csv")
    with pytest.raises(SystemExit, match=r"1 of the runs failed.*absent.csv"):
        command(*SWEEP, *launcher.split(), "env=log", "env.path=absent.csv,log.csv")
    table = pd.read_csv("sweep/sweep.csv")
    assert (table.runs.tolist(), table.failed.tolist()) == ([0, 1], [1, 0])
    assert "Traceback" in Path("sweep/0/error.txt").read_text("utf-8")


def test_under_joblib_even_a_run_that_kills_its_process_loses_none_of_the_others(
    command, monkeypatch, tmp_path
):
    Path("fatal.py").write_text("import os; os._exit(9)")
    monkeypatch.syspath_prepend(tmp_path)
    runs = (
        "env=gym env.id=fatal:Any-v0,FrozenLake-v1 trainer.max_epochs=0 data.rounds=1 hydra.sweep.dir=sweep"
    )
    with pytest.raises(SystemExit, match=r"1 of the runs failed.*died with status 9"):
        command(
            *QUICK, *runs.split(), "hydra/launcher=joblib", "hydra.launcher.n_jobs=2", "estimate=false", "-m"
        )
    table = pd.read_csv("sweep/sweep.csv")
    assert (table.runs.tolist(), table.failed.tolist()) == ([0, 1], [1, 0])


def test_an_interrupted_sweep_has_a_table_and_resumes(command, monkeypatch, capsys):
    seeds, run = [], training.run

    def interrupted_once(config, *arguments):
        seeds.append(config.seed)
        if seeds == [0, 1]:
            raise KeyboardInterrupt
        return run(config, *arguments)

    monkeypatch.setattr(training, "run", interrupted_once)
    with pytest.raises(SystemExit, match="130"):
        command(*SWEEP, "seed=0,1,2")
    assert "add resume=" in capsys.readouterr().err
    assert pd.read_csv("sweep/sweep.csv").runs.tolist() == [1]
    command(*SWEEP, "seed=0,1,2", "resume=sweep")
    assert (seeds, pd.read_csv("sweep/sweep.csv").runs.tolist()) == ([0, 1, 1, 2], [3])


@pytest.mark.filterwarnings("ignore")
def test_optuna_maximises_the_return(command):
    study = "hydra/sweeper=optuna hydra/sweeper/sampler=grid hydra.sweeper.storage=sqlite:///study.db"
    runs = command(*SWEEP, *study.split(), "hydra.sweeper.study_name=test", "model.states=choice(1,2)")
    best = OmegaConf.load("sweep/optimization_results.yaml")
    assert len({metrics["return_mean"] for metrics in runs}) == 2
    assert best.best_value == max(metrics["return_mean"] for metrics in runs)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("sampler", "failing"), [("tpe", 0), ("grid", 1)])
def test_optuna_goes_on_after_a_failed_trial(command, monkeypatch, sampler, failing):
    trials, run = itertools.count(), training.run
    monkeypatch.setattr(training, "run", lambda *given: 1 / 0 if next(trials) == failing else run(*given))
    study = f"hydra/sweeper=optuna hydra/sweeper/sampler={sampler} hydra.sweeper.n_trials=2"
    with pytest.raises(SystemExit, match=r"^error: 1 of the runs failed"):
        command(*SWEEP, *study.split(), "model.states=choice(1,2)")
    metrics = json.loads(Path(f"sweep/{1 - failing}/metrics.json").read_text())
    assert OmegaConf.load("sweep/optimization_results.yaml").best_value == metrics["return_mean"]


def test_names_stay_text_in_the_table_and_the_plot():
    names = ["=1+1", '<script>"&', "-2"]
    sweep = Sweep(
        [Outcome(Path(), {"env.path": name, "x": name}, None, "return", 1.0, 2, 3.0) for name in names]
    )
    assert [line.split(",")[0] for line in sweep.csv().splitlines()[1:]] == [" =1+1", '"<script>""&"', "-2"]
    assert 'x=<script>"&' in [own.text for own in ElementTree.fromstring(sweep.svg()).iter()]
