"""The command: the only module that knows Hydra."""

import json
import logging
import os
import sys
import time
import warnings
from pathlib import Path
from typing import Any

import hydra
import torch
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

import torchwfa
from torchwfa.checks import check_choice, check_count
from torchwfa.envs.environment import Environment
from torchwfa.formats.tokens import read_text
from torchwfa.planning.evaluation import MAX_EPISODES, horizon
from torchwfa.storage import atomic_write
from torchwfa.training.settings import Settings

log = logging.getLogger(__name__)

# An installed package holds its own copy; a checkout keeps them beside it.
_PACKAGE = Path(__file__).resolve().parent
_CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def main() -> None:
    """Run Hydra, and report bad input in a line rather than a traceback."""
    debugging = os.environ.get("HYDRA_FULL_ERROR") == "1"
    os.environ["HYDRA_FULL_ERROR"] = "1"  # or Hydra prints its own traceback, and exits
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    try:
        run()
    except (ValueError, OSError, HydraException, OmegaConfBaseException) as error:
        if debugging:
            raise
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


@hydra.main(config_path=str(_CONFIGS), config_name="config", version_base="1.3")
def run(cfg: DictConfig) -> float:
    """One run. Returns the simulated return, or for a log the model's own value, for sweepers to maximise."""
    began = time.perf_counter()
    for key in sorted(OmegaConf.missing_keys(cfg)):
        raise ValueError(f"{key} is needed: add {key}=... to the command")
    env = _environment(cfg.env)
    settings = _settings(cfg, env)
    if env is None:
        data = torchwfa.read_log(str(cfg.env.path))
    else:
        check_count("evaluation.episodes", cfg.evaluation.episodes, least=2, most=MAX_EPISODES)
        horizon(settings.gamma)
        data = torchwfa.sample(
            env, _whole(cfg.data.steps), episode_length=_whole(cfg.data.episode_length), seed=cfg.seed
        )
    log.info("Learning from %s steps in %s episodes", f"{data.num_steps:,}", f"{data.num_episodes:,}")

    from torchwfa.training.pipeline import run_pipeline  # Lightning is slow to import: check the input first

    agent, seconds = run_pipeline(data, settings)
    folder = Path(HydraConfig.get().runtime.output_dir)
    agent.save(folder / "agent.pt")
    starts = agent.reset(data.num_episodes, torch.from_numpy(data.first_observation))
    metrics: dict[str, Any] = {
        "states": agent.num_states,
        "steps": data.num_steps,
        "gamma": agent.gamma,
        "model_value": float(agent.value(starts).mean()),
        "seconds": seconds,
    }
    if env is not None:
        log.info("Evaluating on %s new episodes", f"{cfg.evaluation.episodes:,}")
        result = torchwfa.evaluate(agent, env, episodes=cfg.evaluation.episodes, seed=cfg.seed + 1)
        metrics |= {
            "return_mean": result.mean,
            "return_stderr": result.stderr,
            "random_return": result.random,
        }
    metrics["total_seconds"] = time.perf_counter() - began
    with atomic_write(folder / "metrics.json") as file:
        file.write(json.dumps(metrics, indent=2, allow_nan=False).encode() + b"\n")
    print(_summary(metrics, folder))
    return metrics.get("return_mean", metrics["model_value"])


def _environment(env: DictConfig) -> Environment | None:
    """The process to simulate; None for a log."""
    check_choice("env.name", env.name, ("tiger", "gridworld", "pocman", "pomdp", "log"))
    if env.name == "tiger":
        return torchwfa.with_noise(torchwfa.tiger(), env.noise_bits) if env.noise_bits else torchwfa.tiger()
    if env.name == "gridworld":
        return torchwfa.gridworld(str(env.maze) if env.path is None else read_text(str(env.path)))
    if env.name == "pocman":
        return torchwfa.pocman(env.sparse)
    return torchwfa.read_pomdp(str(env.path)) if env.name == "pomdp" else None


def _settings(cfg: DictConfig, env: Environment | None) -> Settings:
    own_discount = None if env is None else env.discount
    return Settings(
        gamma=next(gamma for gamma in (cfg.gamma, own_discount, Settings.gamma) if gamma is not None),
        seed=cfg.seed,
        num_states=cfg.model.states,
        model=cfg.model.name,
        init=cfg.init.name,
        sketch_size=cfg.init.get("size"),
        search=cfg.model.get("search", False),
        max_epochs=cfg.trainer.max_epochs,
        learning_rate=cfg.trainer.learning_rate,
        returns_weight=cfg.trainer.returns_weight,
        accelerator=cfg.trainer.accelerator,
        planner=cfg.planner.name,
        planner_seconds=cfg.planner.get("seconds"),
    )


def _whole(number: Any) -> Any:
    """Hydra reads 1e6 as a float."""
    return int(number) if isinstance(number, float) and number.is_integer() else number


def _summary(metrics: dict[str, Any], folder: Path) -> str:
    if "return_mean" in metrics:
        rows = {
            "Return": f"{metrics['return_mean']:.4g} ± {metrics['return_stderr']:.2g} (standard error)",
            "Random policy": f"{metrics['random_return']:.4g}",
        }
    else:
        rows = {
            "Model's value": f"{metrics['model_value']:.4g} (not measured: a model flatters its own policy)"
        }
    stages = ", ".join(f"{stage} {seconds:.1f}" for stage, seconds in metrics["seconds"].items())
    rows |= {
        "States": str(metrics["states"]),
        "Seconds": f"{metrics['total_seconds']:.1f} ({stages})",
        "Saved in": str(folder),
    }
    return "\n" + "\n".join(f"{name:<15}{text}" for name, text in rows.items()) + "\n"
