"""One run of learning, from its configuration to its folder."""

import logging
import time
import warnings
from functools import partial
from pathlib import Path

import torch

import torchwfa
from torchwfa.cli import configuration, launch, schema
from torchwfa.cli.ahead import compiling_ahead
from torchwfa.cli.configuration import whole
from torchwfa.cli.outputs import hand_over, noting_warnings, write_metrics
from torchwfa.cli.record import digest_of
from torchwfa.cli.schema import Config
from torchwfa.cli.start_up import timing_start_up
from torchwfa.cli.watchers import with_watchers
from torchwfa.data.encoding import split_of
from torchwfa.data.names import counted
from torchwfa.data.stream import Data, sample_of
from torchwfa.data.trajectories import Trajectories
from torchwfa.deadline import time_limit
from torchwfa.envs.environment import Environment
from torchwfa.envs.gym_import import opened
from torchwfa.evaluation.returns import episode_steps
from torchwfa.learning.interaction import Interaction
from torchwfa.learning.pipeline import fine_tuned, planned
from torchwfa.learning.progress import Progress
from torchwfa.learning.settings import Settings
from torchwfa.policies.agent import Agent
from torchwfa.ranks import Ranks
from torchwfa.report.run import Metrics, Run
from torchwfa.report.verdict import curve_metrics, evaluation_metrics
from torchwfa.storage import write_text

log = logging.getLogger(__name__)


def run(config: Config, folder: Path, suffix: str) -> Metrics:
    """suffix: what sets this run apart, for its title."""
    began, source = time.perf_counter(), getattr(config.env, "path", None) or getattr(config.env, "id", None)
    with noting_warnings() as noted, timing_start_up() as start_up, compiling_ahead():
        env = configuration.environment_of(config.env)
        settings = configuration.settings_of(config, env)
        if env is not None:
            episode_steps(settings.objective, env)
        learn = _in_rounds if configuration.in_rounds(config) else _at_once
        result, data = learn(config, env, settings, folder, Path(source or config.env.name).name + suffix)
        agent, metrics, sample = result.agent, result.metrics, sample_of(data)
        agent.save(folder / "agent.pt")
        metrics |= {"states": agent.num_states, "steps": data.num_steps, "episodes": data.num_episodes}
        metrics |= {"gamma": agent.gamma, "warnings": noted}
        try:
            metrics |= _worth(config, agent, sample, env)
            if config.controller.nodes is not None:
                controller = torchwfa.fit_controller(agent, config.controller.nodes, seed=config.seed)
                controller.save(folder / "controller.pt")
                write_text(folder / "controller.txt", f"{controller}\n")
                metrics["controller"] = {"nodes": controller.num_nodes} | _worth(
                    config, controller, sample, env
                )
            hand_over(result, folder, export=config.export, report=config.report)
        except KeyboardInterrupt:
            if config.env.name != "log":
                from torchwfa.formats.log import write_log  # pandas is slow to import

                write_log(sample, folder / "log.csv")
            raise KeyboardInterrupt(f"interrupted. The agent and its steps are kept in {folder}") from None
        finally:
            metrics |= {"total_seconds": time.perf_counter() - began, "startup_seconds": start_up.seconds}
            metrics = write_metrics(result, folder)
    return metrics


def _in_rounds(
    config: Config, env: Environment | None, settings: Settings, folder: Path, title: str
) -> tuple[Run, Data]:
    steps, length = whole(config.data.steps), whole(config.data.episode_length)
    settings = with_watchers(settings, config.trainer, folder)
    with opened(env or configuration.gymnasium_maker(config.env), getattr(config.env, "copies", 1)) as own:
        interaction = Interaction(own, settings, steps, configuration.rounds_of(config), length)
        with time_limit(config.data.seconds):
            agent = interaction.run(folder, Progress(folder))
    data, metrics = interaction.recorder.trajectories(), {"seconds": interaction.seconds}
    split = split_of(agent._coded(settings.objective.as_judged(data, closed=True)), settings.generator())
    return Run(agent, title, metrics | curve_metrics(agent), split), data


def _at_once(
    config: Config, env: Environment | None, settings: Settings, folder: Path, title: str
) -> tuple[Run, Data]:
    watched = with_watchers(settings, config.trainer, folder)
    with launch.leading(config.trainer.devices, partial(_follow, config, settings, folder)) as ranks:
        data = _data(config, env, ranks)
        steps, episodes = counted(data.num_steps, "step"), counted(data.num_episodes, "episode")
        log.info("Learning from %s in %s%s", steps, episodes, f", on {ranks.size} ranks" * (ranks.size > 1))
        Progress(folder).check_same("data", digest_of(data))
        tuned = fine_tuned(data, watched, Progress(folder, ranks))
        fitted = planned(tuned, Progress(folder, ranks))
    curves = tuned.losses, tuned.kept, tuned.start.tried
    return Run(fitted.agent, title, {"seconds": fitted.seconds}, tuned.split, *curves), data


def _follow(config: Config, settings: Settings, folder: Path, ranks: Ranks) -> None:
    """What the other ranks do, in step with `_at_once`."""
    with warnings.catch_warnings(action="ignore"):  # the first rank gives them
        watched = with_watchers(settings, config.trainer, folder)
        tuned = fine_tuned(_data(config, None, ranks), watched, Progress(folder, ranks))
        planned(tuned, Progress(folder, ranks))


def _data(config: Config, env: Environment | None, ranks: Ranks) -> Data:
    """Each rank reads its share of a folder. Anything smaller, the first rank reads and sends round."""
    if not isinstance(config.env, schema.Log):
        length = whole(config.data.episode_length or 100)
        return ranks.led(
            partial(torchwfa.sample, env, whole(config.data.steps), episode_length=length, seed=config.seed)  # type: ignore[arg-type]
        )
    return configuration.log_of(config.env, ranks)


def _worth(config: Config, agent: Agent, data: Trajectories, env: Environment | None) -> Metrics:
    data = agent._objective.as_judged(data, closed=configuration.in_rounds(config))
    first = agent._coded(data).first_observation[slice(None) if data._midway.all() else ~data._midway]
    start = agent._on_symbols.reset(len(first), torch.from_numpy(first))
    metrics = {"model_value": float(agent._on_symbols.value(start).mean())}
    if env is not None:
        episodes = whole(config.evaluation.episodes)
        log.info("Evaluating on %s new episodes", f"{episodes:,}")
        metrics |= evaluation_metrics(torchwfa.evaluate(agent, env, episodes=episodes, seed=config.seed + 1))
    return metrics
