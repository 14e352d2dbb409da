"""The main job: trajectories → spectral start → fine-tuning → plan → Agent."""

import logging
import time
from typing import Any

import torch

from torchwfa.data.trajectories import Trajectories
from torchwfa.planning.agent import Agent
from torchwfa.training.datamodule import TrajectoryDataModule
from torchwfa.training.finetune import finetune
from torchwfa.training.module import FineTuner
from torchwfa.training.settings import Settings
from torchwfa.training.start import initial_wfa, searched_wfa

log = logging.getLogger(__name__)


def fit(data: Trajectories, gamma: float = 0.95, seed: int = 0, **options: Any) -> Agent:
    """Learn an automaton from trajectories, and plan with it. The same seed gives the same agent.

    Options, with their defaults:
        num_states=None: chosen from the data.
        model="stochastic": or "signed".
        init="svd": or "random".
        search=True: grow and merge the states of a stochastic model before fine-tuning.
        max_epochs=20: of fine-tuning, 20 batches each; it stops sooner on held-out episodes. 0 skips it.
        learning_rate=None: chosen to suit the model.
        returns_weight=0.3: the weight of the returns in the loss, beside the likelihood's 1.
        accelerator="cpu": or "cuda", for fine-tuning.
        planner="point_based": or "greedy".
        planner_seconds=None: a time limit, in place of the default fixed amount of work.
    """
    return run_pipeline(data, Settings(gamma=gamma, seed=seed, **options))[0]


@torch.enable_grad()
def run_pipeline(data: Trajectories, settings: Settings) -> tuple[Agent, dict[str, float]]:
    """The agent, and the seconds that each stage took."""
    began = time.perf_counter()
    datamodule = TrajectoryDataModule(data, seed=settings.seed)
    wfa = initial_wfa(datamodule._alphabet, datamodule._train, settings)
    initialised = time.perf_counter()

    wfa = searched_wfa(wfa, datamodule._alphabet, datamodule._train, datamodule._held_out, settings)
    module = FineTuner._holding(wfa, datamodule, settings)
    if settings.max_epochs:
        finetune(module, datamodule, settings)
    tuned = time.perf_counter()

    log.info("Planning on %d states", wfa.num_states)
    agent = module.to_agent(settings.planner, seconds=settings.planner_seconds, seed=settings.seed)
    return agent, {"init": initialised - began, "finetune": tuned - initialised, "plan": time.perf_counter() - tuned}
