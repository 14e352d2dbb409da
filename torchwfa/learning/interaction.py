"""Learning by interaction: collect, fit, plan, and collect again."""

import logging
import math
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

from torchwfa.bars import bar
from torchwfa.checks import MAX_STEPS, check_cells, check_count
from torchwfa.data.trajectories import Trajectories
from torchwfa.deadline import seconds_left, time_limit
from torchwfa.envs.environment import Environment
from torchwfa.envs.gym_import import COPIES, SimulatorError, Source, opened
from torchwfa.envs.recorder import Recorder
from torchwfa.envs.restricted import Restricted
from torchwfa.learning.monitoring import monitor_of
from torchwfa.learning.progress import Progress, Stored
from torchwfa.learning.rescue import rescue
from torchwfa.learning.rounds import GrowingModel
from torchwfa.learning.settings import Settings
from torchwfa.learning.values.by_interaction import Contest, lead
from torchwfa.planning.solve import make_agent
from torchwfa.policies.agent import Agent
from torchwfa.policies.choice import BEHAVIOUR, MEMORYLESS, MODEL, OUTDONE, Choice
from torchwfa.policies.critics import ChanceCritic
from torchwfa.policies.curve import Round, WholeEpisodes
from torchwfa.policies.estimate import around
from torchwfa.policies.exploration import EpsilonGreedy, GoalDirected, Uniform
from torchwfa.policies.loading import from_stored
from torchwfa.policies.policy import Policy
from torchwfa.policies.value_agent import ValueAgent
from torchwfa.storage import PathLike
from torchwfa.threads import serial_blas

log = logging.getLogger(__name__)

_FEWEST_STEPS, _STEPS_FOR_EACH_ACTION = 200, 20
# Shares of the budget: to measure the last agent; and of each round, to measure an agent and to seek goals.
_LAST_MEASURE, _MEASURED, _DIRECTED = 0.04, 0.3, 0.35
_EPSILONS = (0.05, 0.15, 0.4)
_CLEARLY_WORSE, _FEWEST_EPISODES = 2.5, 10  # standard errors, from at least this many


def learn(
    env: Source,
    steps: int = 100_000,
    gamma: float = Settings.gamma,
    seed: int = Settings.seed,
    *,
    horizon: int | None = None,
    rules: str | Sequence[str] | None = None,
    candidate: str = Settings.candidate,
    seconds: float | None = None,
    rounds: int | None = None,
    episode_length: int | None = None,
    copies: int = COPIES,
    folder: PathLike | None = None,
    num_states: int | None = Settings.num_states,
    model: str = Settings.model,
    planner_seconds: float | None = Settings.planner_seconds,
) -> Agent:
    """Learn an agent by acting in an environment. `agent.curve` holds what each round's agent earned.

    Args:
        env: a Gymnasium id, a function that makes a Gymnasium environment, or one already made (slower, as
            it cannot be copied); or a POMDP or built-in environment, which is only simulated.
        steps: exactly how many to take, those that measure the agents included.
        gamma, horizon, rules: as in `fit`. Exploration keeps to the rules, and to the environment's masks.
        candidate: as in `fit`, but for "behaviour". With "auto", measured returns choose.
        seconds: after about this long it stops, with fewer steps, and gives the best agent so far.
        rounds: how often to fit and plan; by default, chosen from `steps`.
        episode_length: where to cut an episode short; by default 5 / (1 − gamma), and at least 100. Some
            that measure an agent in a Gymnasium environment are not cut: see `agent.curve[n].whole`.
        copies: how many Gymnasium environments to make, and step side by side.
        folder: where to keep the data and the best agent if the run is interrupted or the environment
            fails; by default, a new temporary folder. The exception's message names it.
        num_states, model, planner_seconds: as in `fit`, but for model="signed".
    """
    settings = Settings(
        gamma=gamma,
        horizon=horizon,
        rules=rules,
        candidate=candidate,
        seed=seed,
        num_states=num_states,
        model=model,
        planner_seconds=planner_seconds,
        max_epochs=0,
    )
    with time_limit(seconds), opened(env, copies) as environment:
        return Interaction(environment, settings, steps, rounds, episode_length).run(folder)


class Interaction:
    """One run of `learn`."""

    def __init__(
        self, env: Environment, settings: Settings, steps: int, rounds: int | None, episode_length: int | None
    ) -> None:
        least = max(_FEWEST_STEPS, _STEPS_FOR_EACH_ACTION * len(env.actions))
        self._steps = check_count("steps", steps, least=2 * least, most=MAX_STEPS)
        check_cells("the log's readings", steps, len(env._names.sizes))
        if settings.renewal:
            raise ValueError(
                "renewal is for a log of units' lives; in a simulator, make it one of the actions"
            )
        if episode_length is None:
            episode_length = max(100, round(5 / (1 - settings.objective.patience)))
        episode_length = settings.horizon or episode_length
        env = Restricted(env, settings.objective.rules) if settings.rules else env
        self._ends = round_ends(self._steps, rounds, least, check_count("episode_length", episode_length))
        self._settings, self._model = settings, GrowingModel(settings)
        self._contest = Contest(settings)
        self._rng = np.random.default_rng([settings.seed, 1])
        self._uniform = Uniform(len(env.actions), self._rng)
        self.recorder = Recorder(env, episode_length, np.random.default_rng(settings.seed))
        self._agents: dict[int, Agent] = {}  # by round
        self._curve: list[Round] = []
        self._seconds = dict.fromkeys(("collect", "init", "finetune", "plan"), 0.0)

    @property
    def seconds(self) -> dict[str, float]:
        """Spent so far on each stage."""
        init = self._model.init_seconds
        return self._seconds | {"init": init, "finetune": self._seconds["finetune"] - init}

    @serial_blas()
    def run(self, folder: PathLike | None, progress: Progress | None = None) -> Agent:
        progress = progress or Progress()
        done = self._restore(progress)
        try:
            with bar("Learning", self._steps - self.recorder.num_steps, "steps"):
                self._rounds(done, progress)
        except BaseException as error:
            if not self.recorder.num_steps:
                raise
            kept = rescue(self.recorder.trajectories(), self._best() if self._agents else None, folder)
            if type(error) in (KeyboardInterrupt, SimulatorError, ValueError):
                error.args = (f"{str(error) or 'interrupted'}. {kept}",)
            else:
                error.add_note(kept)
            raise
        return self._no_worse_than_random(self._best())

    def _rounds(self, done: int, progress: Progress) -> None:
        for number, end in list(enumerate([*self._ends, self._steps]))[done:]:
            if self._agents and not seconds_left():
                break
            if number:
                self._round(number, end - self.recorder.num_steps, final=number == len(self._ends))
            else:
                with time_limit(seconds_left() / 2):
                    self._curve.append(self._measured(self._uniform, end, "Random policy"))
            if progress.folder:
                progress.save(f"round-{number}", self._to_stored(number))

    def _to_stored(self, number: int) -> Stored:
        return {
            "recorder": self.recorder.to_stored(),
            "model": self._model.to_stored(),
            "contest": self._contest.to_stored(),
            "agent": self._agents[number]._to_stored() if number else None,
            "round": self._curve[number]._to_stored(),
            "rng": self._rng.bit_generator.state,
            "seconds": self._seconds,
        }

    def _restore(self, progress: Progress) -> int:
        """How many rounds were finished, the uniform policy's among them."""
        rounds = list[Stored]()
        while stored := progress.load(f"round-{len(rounds)}"):
            rounds.append(stored)
        if rounds:
            log.info("Resuming after round %d", len(rounds) - 1)
            self.recorder.restore([own["recorder"] for own in rounds])
            self._model.restore(rounds[-1]["model"])
            if "contest" in rounds[-1]:  # since format version 5
                self._contest.restore(rounds[-1]["contest"])
            self._agents = {number: from_stored(own["agent"]) for number, own in enumerate(rounds) if number}
            self._curve = [Round._from_stored(own["round"]) for own in rounds]
            self._rng.bit_generator.state, self._seconds = rounds[-1]["rng"], rounds[-1]["seconds"]
        return len(rounds)

    def _round(self, number: int, steps: int, *, final: bool) -> None:
        """Learn from all the data so far, then spend these steps."""
        stop, contest = self.recorder.num_steps + steps, self._contest
        data = self._settings.objective.as_judged(self.recorder.trajectories(), closed=True)
        agents, visits = self._candidates(data, number, final=final)
        points = self._compared(agents, steps if final else round(_MEASURED * steps), number)
        contest.decide(points, number)
        agent = self._agents[number] = agents[contest.choice.winner]
        agent.choice = contest.choice
        self._curve.append(points[contest.choice.winner])
        with self._timing("plan"):
            agent._monitor = monitor_of(agent._planned, data, self._settings.seed) if final else None
        if final:
            return
        directed = round(_DIRECTED * steps) if visits is not None and agent._planned is agent else 0
        explorer = EpsilonGreedy(contest.explorer(agent, data), len(agent.actions), _EPSILONS, self._rng)
        self._collect(explorer, stop - self.recorder.num_steps - directed)
        if directed and visits is not None:
            self._collect(GoalDirected(agent, visits, self._rng), directed)

    def _candidates(
        self, data: Trajectories, number: int, *, final: bool
    ) -> tuple[dict[str, Agent], NDArray | None]:
        """As in `Contest`; and the visits behind the model, if it is new."""
        contest = self._contest
        with self._timing("finetune"):
            contest.screen(data)
        planned, visits = self._agents[number - 1]._planned if number > 1 else None, None
        plays = contest.plays(MODEL, number)
        # The model beside a critic needs this round's bins for a table, and in the end its ranges.
        stale = data._names.bins and (final or contest.choice.winner == MEMORYLESS)
        if planned is None or plays or stale:
            with time_limit(seconds_left() / 2):
                planned, visits = self._planned(data, final=final, small=not plays)
        with self._timing("finetune"), time_limit(seconds_left() / 2):
            return contest.candidates(planned, data, number, fresh=plays, final=final), visits

    def _compared(self, agents: dict[str, Agent], steps: int, number: int) -> dict[str, Round]:
        """What each earns, in its share of these steps."""
        fitted, points = self.recorder.num_steps, {}
        for place, (name, agent) in enumerate(agents.items(), start=1):
            who = f"{agent.num_states} states" if name == MODEL else f"the {name} candidate"
            own = fitted + steps * place // len(agents) - self.recorder.num_steps
            who = f"Round {number}, {who} from {fitted:,} steps"
            points[name] = self._measured(agent, own, who, fitted, agent.num_states)
        return points

    def _planned(self, data: Trajectories, *, final: bool, small: bool) -> tuple[Agent, NDArray]:
        """The plan on a new model, and the visits [k, actions] behind it."""
        settings = self._settings
        growing = GrowingModel(settings.beside_a_critic()) if small else self._model
        with self._timing("finetune"), time_limit(seconds_left() / 2):
            model, visits, view = growing.refit(data, final=final, effort=self._contest.effort)
        with self._timing("plan"):
            # More data earns more planning; and an agent that only gathers data needs less.
            effort = math.sqrt(data.num_steps / 1e5) / (1 if final else 3)
            planning = settings.objective, settings.planner, settings.planner_seconds, settings.seed
            agent = view.agent(make_agent(model, *planning, visits=visits, effort=effort))
        return agent, visits

    def _collect(self, policy: Policy, steps: int) -> None:
        with self._timing("collect"):
            self.recorder.run(policy, steps)

    def _measured(self, policy: Policy, steps: int, who: str, fitted_to: int = 0, states: int = 0) -> Round:
        with self._timing("collect"):
            uncut = self._settings.horizon is None
            returns, totals = self.recorder.measure(policy, steps, self._settings.gamma, uncut=uncut)
        mean, stderr, shown = None, None, "too few episodes to measure"
        if len(returns) > 1:
            mean, stderr = float(returns.mean()), _standard_error(returns)
            shown = f"return {mean:.4g} ± {stderr:.2g}"
        point = Round(fitted_to, states, len(returns), mean, stderr)
        if len(totals):
            point.whole = WholeEpisodes(len(totals), float(totals.mean()), _standard_error(totals))
            shown += f"; undiscounted, {point.whole}"
        log.info("%s: %s", who, shown)
        return point

    def _best(self) -> Agent:
        number = chosen_round(self._curve) if len(self._curve) > 1 else 1
        self._agents[number].curve = tuple(self._curve)
        return self._agents[number]

    def _no_worse_than_random(self, agent: Agent) -> Agent:
        """The uniform policy in its place, unless the settings asked for this kind."""
        # An agent with too few episodes of its own goes by the last that had some.
        curve, uniform = self._curve, self._curve[0]
        measured = [n for n in range(1, chosen_round(curve) + 1) if curve[n].mean is not None]
        if not measured or not _clearly_worse(curve, number := measured[-1], than=0):
            return agent
        replaced = self._settings.wanted == "auto"
        warnings.warn(
            f"the agent does worse than acting at random: round {number} earned {curve[number].mean:.4g}, "
            f"and the random policy {uniform.mean:.4g}. {'So it is set to act at random. ' * replaced}"
            "Give it more steps; or this problem may need more memory than a few hundred states hold",
            stacklevel=5,
        )
        if not replaced or agent.choice is None:
            return agent
        points = {agent.choice.winner: curve[number], BEHAVIOUR: uniform}
        returns = agent.choice.returns | {
            name: around(own.mean or 0, own.stderr or 0) for name, own in points.items()
        }
        agent = ValueAgent(agent._planned, ChanceCritic(len(agent.actions), uniform.mean or 0.0))
        agent.choice, agent.curve = Choice(BEHAVIOUR, OUTDONE, returns), tuple(curve)
        return agent

    @contextmanager
    def _timing(self, stage: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self._seconds[stage] += time.perf_counter() - began


def round_ends(steps: int, rounds: int | None, least: int, episode_length: int) -> list[int]:
    """How many steps each round fits to. Rounds lengthen, so that the better policies gather more."""
    fitted = steps - max(round(_LAST_MEASURE * steps), min(2 * episode_length, steps // 5))
    if rounds is None:
        rounds = min(max(round(2.5 * math.log10(steps) - 7.25), 2), 10, fitted // least)
    check_count("rounds", rounds, most=fitted // least)
    spare = fitted - rounds * least
    return [least * n + round(spare * (n / rounds) ** 1.5) for n in range(1, rounds + 1)]


def chosen_round(curve: Sequence[Round]) -> int:
    """The last round, which had the most data, unless an earlier one clearly earned more."""
    measured = [n for n, point in enumerate(curve) if n and point.episodes >= _FEWEST_EPISODES]
    return next(
        n
        for n in range(len(curve) - 1, 0, -1)
        if n not in measured or not any(_clearly_worse(curve, n, than=other) for other in measured)
    )


def _clearly_worse(curve: Sequence[Round], number: int, *, than: int) -> bool:
    scale = max(abs(point.mean or 0) + (point.stderr or 0) for point in curve)
    return lead(curve[than], curve[number], scale) > _CLEARLY_WORSE


def _standard_error(values: NDArray) -> float | None:
    return float(values.std(ddof=1) / math.sqrt(len(values))) if len(values) > 1 else None
