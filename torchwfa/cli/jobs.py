"""Hydra's entry: one run, or each run of a sweep."""

import logging.config
import pickle
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from torchwfa.cli import launch, own_the_process, record, sweep
from torchwfa.cli.configuration import CONFIGS, checked, faults_as_value_errors
from torchwfa.report.run import Metrics
from torchwfa.report.summary import summary
from torchwfa.report.sweep import objective

log = logging.getLogger(__name__)


def run_jobs() -> None:
    if not (ranks := launch.from_torchrun()).leads:
        launch.follow(ranks)
        return
    start = hydra.main(config_path=str(CONFIGS), config_name="config", version_base="1.3")(job)
    try:
        with faults_as_value_errors():
            sweep.to_the_end(start)
    except _Refusal as refusal:
        raise refusal.args[0] from None


class _Refusal(BaseException):
    """Carries bad input past Hydra, which would print the whole command above the message."""


def job(cfg: DictConfig) -> float | None:
    """Gives sweepers the value to maximise."""
    own = HydraConfig.get()
    folder = Path(own.runtime.output_dir)
    arguments = [word for word in own.overrides.task if word[:7] != "resume="]
    _anchor_path(cfg, own.runtime.cwd)
    if own.mode is RunMode.MULTIRUN:
        value = _in_a_sweep(cfg, folder, arguments, own.job.num)
        return sweep.value_of_a_failure(own) if value is None else value
    try:
        with faults_as_value_errors():
            return _alone(cfg, folder, arguments)
    except (ValueError, OSError) as error:
        raise _Refusal(error) from None


def _anchor_path(cfg: DictConfig, started_in: str) -> None:
    """hydra.job.chdir=true moves a run away from the folder where its path was typed."""
    path = OmegaConf.select(cfg, "env.path", throw_on_resolution_failure=False)
    with suppress(OSError):  # the reader reports these
        if isinstance(path, str) and not Path(path).exists() and Path(started_in, path).exists():
            cfg.env.path = str(Path(started_in, path))


def _alone(cfg: DictConfig, folder: Path, arguments: list[str]) -> float:
    if cfg.get("resume") is not None:
        stored = record.to_resume(folder)
        cfg = cfg if arguments else OmegaConf.create(record.config_in(stored) | {"resume": cfg.resume})
    metrics = _metrics(cfg, folder, arguments, "")
    print(summary(metrics, folder))
    return objective(metrics)[1]


def _in_a_sweep(cfg: DictConfig, folder: Path, arguments: list[str], number: int) -> float | None:
    """A run that fails gives None. An exception would end the sweep."""
    suspect = sweep.was_cut_short(folder)
    with suppress(OSError):
        sweep.note(folder, arguments, None, sweep.CUT_SHORT)
    if not suspect:
        return _noted(cfg, folder, arguments, number)
    # It may be what brought the last process down, so now it gets one of its own.
    plain = (OmegaConf.to_container(own, resolve=True) for own in (cfg, HydraConfig.get().job_logging))
    task = pickle.dumps((*plain, folder, arguments, number))
    if status := subprocess.run(
        [sys.executable, "-m", __name__], input=task, env=launch.inherited()
    ).returncode:
        sweep.note(folder, arguments, None, f"its process died with status {status}. Did memory run out?")
    return sweep.value_in(folder)


def _noted(cfg: DictConfig, folder: Path, arguments: list[str], number: int) -> float | None:
    own_the_process()  # this may be a worker's
    try:
        with faults_as_value_errors():
            metrics = _metrics(cfg, folder, arguments, f" ({' '.join(arguments)})")
        sweep.note(folder, arguments, metrics, None)
    except KeyboardInterrupt:
        sweep.note(folder, arguments, None, "it was interrupted")
        raise
    except Exception as error:
        fault = str(error) if isinstance(error, ValueError | OSError) else repr(error)
        log.error("Run %s failed: %s", number, fault)
        with suppress(OSError):
            sweep.note(folder, arguments, None, fault)
        return None
    log.info("Run %s: %s %.4g", number, *objective(metrics))
    return objective(metrics)[1]


def _metrics(cfg: DictConfig, folder: Path, arguments: list[str], suffix: str) -> Metrics:
    """suffix: what sets this run apart, for its title."""
    from torchwfa.cli.outputs import read_metrics
    from torchwfa.cli.training import run  # a sweep's own process needs none of this

    config = checked(cfg)
    if record.finished(folder, config):
        log.info("The run in %s had finished", folder)
        return read_metrics(folder)
    with record.recorded(folder, config, arguments):
        return run(config, folder, suffix)


if __name__ == "__main__":
    given, job_logging, *rest = pickle.load(sys.stdin.buffer)
    logging.config.dictConfig(job_logging)
    _noted(OmegaConf.create(given), *rest)
