"""The main job: trajectories → spectral start → fine-tuning → plan → Agent."""

from __future__ import annotations

import logging
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from torchwfa.data.encoding import check_trajectories
from torchwfa.data.shard import divided
from torchwfa.data.stream import Data, TrajectoryStream, mapped, sample_of
from torchwfa.data.strings import Split, missing_rates
from torchwfa.data.trajectories import Trajectories, check_flag
from torchwfa.evaluation.off_policy.checks import one_action, too_small
from torchwfa.learning.conclusion import concluded, estimate_of
from torchwfa.learning.progress import Progress, Stored
from torchwfa.learning.settings import Settings
from torchwfa.learning.start import Start, regrown, seen_by, start_of, starting_wfa, with_model_chosen
from torchwfa.learning.values.from_a_log import contested, tabulated
from torchwfa.learning.values.screening import shows_the_state
from torchwfa.learning.views import AS_LOGGED, View, view_of
from torchwfa.planning.solve import make_agent
from torchwfa.planning.undiscounted import NEEDS_A_DISCOUNT
from torchwfa.policies.agent import Agent
from torchwfa.policies.choice import MEMORYLESS, MODEL
from torchwfa.policies.estimate import Estimate
from torchwfa.policies.loading import from_stored
from torchwfa.threads import serial_blas

if TYPE_CHECKING:
    from pytorch_lightning import Callback
    from pytorch_lightning.loggers import Logger

log = logging.getLogger(__name__)

# As in successive halving, the search's dearest steps are kept for a model that has shown that it can win.
_STATES_BEFORE_A_CONTEST = 128


class Tuned(NamedTuple):
    start: Start
    """With its automaton fine-tuned."""
    view: View
    data: Data
    split: Split
    settings: Settings
    """With the model chosen."""
    losses: Sequence[float]
    """On the held-out episodes, before fine-tuning and after each epoch."""
    kept: int
    """Which of those the weights are from."""
    seconds: dict[str, float]
    asked: Settings
    """As they were given."""
    shown: bool
    """Whether the observations are states already."""
    paused: bool
    """Whether the search lacked the room to double its states."""


class Fitted(NamedTuple):
    agent: Agent
    seconds: dict[str, float]
    """What each stage took."""


def fit(
    data: Data,
    gamma: float = Settings.gamma,
    seed: int = Settings.seed,
    *,
    horizon: int | None = None,
    renewal: Mapping[str, float] | None = None,
    rules: str | Sequence[str] | None = None,
    candidate: str = Settings.candidate,
    num_states: int | None = Settings.num_states,
    model: str = Settings.model,
    init: str = Settings.init,
    sketch_size: int | None = Settings.sketch_size,
    search: bool = Settings.search,
    max_epochs: int | None = Settings.max_epochs,
    learning_rate: float | None = Settings.learning_rate,
    returns_weight: float = Settings.returns_weight,
    accelerator: str = Settings.accelerator,
    planner: str = Settings.planner,
    planner_seconds: float | None = Settings.planner_seconds,
    estimate: bool = Settings.estimate,
    shield: bool = Settings.shield,
    sees_rewards: bool = False,
    logger: Logger | Sequence[Logger] | None = None,
    callbacks: Callback | Sequence[Callback] | None = None,
) -> Agent:
    """Learn an automaton from trajectories, and plan with it. The same seed gives the same agent.

    Args:
        data: such as `read_log`, `stream_log` or `sample` gives.
        gamma: the discount. It may be 1 with a horizon, or where every episode ends whatever is done.
        horizon: how many steps count, if not all.
        renewal: as in {"replace": -1.0}. An episode is then a unit's life, and a new unit starts when it
            ends, or on this action at this reward. The action need not be in the log.
        rules: such as "only repair if Vibration > 7", or "never run if Oil == metal".
        candidate: the kind of policy: "model", "value", "memoryless" or "behaviour". With "auto", unseen
            episodes choose; but a horizon, a renewal, or a setting of the model or planner asks for "model".
        num_states: by default, chosen from the data.
        model: "stochastic", "tt", "codebook" or "signed". "auto" tries a codebook where there are gauges;
            otherwise it is "tt" for many sensors, and "stochastic" for few.
        init: "svd", "sketch" or "random". "auto" is "svd" for small logs of one sensor, else "sketch".
        sketch_size: by default, chosen from the data.
        search: whether to grow and merge the states of a stochastic model before fine-tuning.
        max_epochs: of fine-tuning, 20 batches each; it stops sooner on held-out episodes. By default 20;
            but after a search 0, unless there is a codebook or another of its settings is given.
        learning_rate: by default, chosen to suit the model.
        returns_weight: the weight of the returns in the loss, beside the likelihood's 1.
        accelerator: "cpu" or "cuda", for fine-tuning.
        planner: "point_based" or "greedy".
        planner_seconds: a time limit, in place of the default fixed amount of work.
        estimate: whether to work out `agent.estimate`. The policy is the same either way.
        shield: whether to keep the policy from what the log never shows.
        sees_rewards: whether the agent will be told each reward before it acts again, as in `read_log`.
        logger, callbacks: for the Lightning Trainer that fine-tunes.
    """
    settings = Settings(
        gamma=gamma, seed=seed, num_states=num_states, model=model, init=init, sketch_size=sketch_size,
        search=search, max_epochs=max_epochs, learning_rate=learning_rate, returns_weight=returns_weight,
        accelerator=accelerator, planner=planner, planner_seconds=planner_seconds, estimate=estimate,
        horizon=horizon, renewal=renewal, rules=rules, shield=shield, candidate=candidate,
        loggers=_listed(logger), callbacks=_listed(callbacks),
    )  # fmt: skip
    if check_flag("sees_rewards", sees_rewards) and not getattr(data, "sees_rewards", True):
        if isinstance(data, TrajectoryStream):
            raise ValueError("for a stream, give sees_rewards=True to stream_log")
        data = data._seeing_rewards()
    return run_pipeline(data, settings).agent


def run_pipeline(data: Data, settings: Settings) -> Fitted:
    return planned(fine_tuned(data, settings, Progress()), Progress())


@serial_blas()
@torch.enable_grad()
def fine_tuned(data: Data, settings: Settings, progress: Progress) -> Tuned:
    """Every rank calls it, and then `planned`."""
    check_trajectories(sample_of(data))
    began, learned = time.perf_counter(), mapped(data, settings.objective.as_learned)
    if settings.gamma == 1 and settings.horizon is None and not sample_of(data).terminated.any():
        raise ValueError(
            "gamma is 1, but no episode of this log is marked as terminated, so a return has no total. "
            + NEEDS_A_DISCOUNT
        )
    view = _view(sample_of(learned), settings, progress)
    split, shard = divided(mapped(learned, view), settings.generator())
    shard, encoding = shard._replace(ranks=progress.ranks), time.perf_counter() - began
    for lack in filter(
        None, (too_small(sample_of(data)), None if settings.renewal else one_action(sample_of(data)))
    ):
        warnings.warn(lack, stacklevel=6)
    asked, shown = settings, _shown(sample_of(learned), settings, progress)
    settings = settings.beside_a_critic() if shown or asked.wanted not in ("auto", MODEL) else settings
    settings = with_model_chosen(split, view.settings(settings))
    pauses = asked.wanted == "auto" and not (settings.epochs or shard.stored_steps)
    start = starting_wfa(
        split, shard, replace(settings, pause_at=_STATES_BEFORE_A_CONTEST if pauses else None), progress
    )
    paused = pauses and 2 * start.wfa.num_states > _STATES_BEFORE_A_CONTEST
    losses, kept = list[float](), 0
    if settings.epochs:
        from torchwfa.learning.finetune import descended  # Lightning is slow to import

        view, losses, kept = descended(start.wfa, start.visits, learned, view, settings, progress)
    seconds = {
        "init": encoding + progress.seconds.pop("init"),
        "finetune": float(sum(progress.seconds.values())),
    }
    return Tuned(start, view, data, split, settings, losses, kept, seconds, asked, shown, paused)


def _shown(sample: Trajectories, settings: Settings, progress: Progress) -> bool:
    """A run that began with a whole model goes on with it."""
    if progress.load("shown") is not None:
        return True
    if settings.wanted not in ("auto", MEMORYLESS) or progress.load("init") is not None:
        return False
    if shown := progress.ranks.led(lambda: shows_the_state(sample, settings)):
        progress.save("shown", {})
    return shown


def _view(sample: Trajectories, settings: Settings, progress: Progress) -> View:
    """A run that an earlier release began has no view stored, and goes on as it began."""
    if (stored := progress.load("view")) is None:
        begun = progress.load("init") is not None
        stored = progress.ranks.led(lambda: (AS_LOGGED if begun else view_of(sample, settings)).to_stored())
        if any(stored.values()):
            progress.save("view", stored)
    return View.from_stored(stored)


@serial_blas()
def planned(tuned: Tuned, progress: Progress) -> Fitted:
    """The first rank plans and chooses, and all share the estimate."""
    start, settings, view = tuned.start, tuned.settings, tuned.view

    def led(stage: str, make: Callable[[], Stored]) -> Stored:
        return progress.stage(stage, partial(progress.ranks.led, make))

    def contest() -> Stored:
        data = settings.objective.as_judged(sample_of(tuned.data))
        return (tabulated if tuned.shown else contested)(_plan(start, tuned), data, tuned.asked)._to_stored()

    def estimate() -> Stored:
        log.info("Estimating the policy's return")
        return estimate_of(agent, view, start.wfa, tuned.data, settings, progress.ranks).to_stored()

    agent = from_stored(led("plan", contest))
    if tuned.paused and agent._planned is agent:
        larger = start_of(
            led("regrow", partial(regrown, start, tuned.split, settings)), tuned.split, settings
        )
        tuned.start.tried.update(larger.tried)
        choice = agent.choice
        if larger.wfa.num_states > agent.num_states:
            agent = from_stored(led("replan", lambda: _plan(larger, tuned)._to_stored()))
            agent.choice, start = choice, larger
    if settings.estimate and agent._planned is agent:
        agent.estimate = Estimate.from_stored(progress.stage("estimate", estimate))
    seconds = tuned.seconds | progress.seconds
    seconds["finetune"] += seconds.pop("regrow", 0.0)
    seconds["plan"] += seconds.pop("replan", 0.0)
    return Fitted(agent, seconds)


def _plan(start: Start, tuned: Tuned) -> Agent:
    log.info("Planning on %d states", start.wfa.num_states)
    settings = tuned.settings
    alphabet, train, _ = seen_by(settings.model, tuned.split)
    names, episodes = tuned.split.alphabet.names, int((~train.midway).sum())
    process = start.wfa._deployed(names, episodes, missing_rates(alphabet, train))
    planning = settings.objective, settings.planner, settings.planner_seconds, settings.seed
    agent = make_agent(process, *planning, visits=start.visits, regularised=True)
    return concluded(agent, tuned.view, sample_of(tuned.data), settings)


def _listed(given: Any) -> Sequence[Any]:
    return tuple(given) if isinstance(given, list | tuple) else (given,) if given else ()
