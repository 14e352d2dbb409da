"""Returns decide, on a log: the critics learn from some episodes, others choose, and yet others judge."""

import logging
import warnings
from dataclasses import replace

import numpy as np

from torchwfa.data.features import Features, Moments
from torchwfa.data.trajectories import Trajectories
from torchwfa.evaluation.off_policy.least_squares import Valued
from torchwfa.learning.settings import Settings
from torchwfa.learning.values.automaton import ValueAutomaton
from torchwfa.learning.values.screening import (
    NOTABLE_SHARE,
    drawn,
    episodes_of,
    in_pieces,
    model_falls_short,
    moments_of,
)
from torchwfa.learning.values.table import table_of
from torchwfa.learning.values.unseen import Unseen
from torchwfa.policies.agent import Agent
from torchwfa.policies.choice import (
    ASKED,
    BEHAVIOUR,
    DIVERGED,
    MEMORYLESS,
    MODEL,
    SHOWN,
    SOUND,
    VALUE,
    Choice,
)
from torchwfa.policies.critics import Critic
from torchwfa.policies.value_agent import ValueAgent

log = logging.getLogger(__name__)

_HELD_OUT, _MOST_HELD_OUT = 0.15, 100_000  # for choosing, and as many again for judging
_FEWEST_EPISODES = 10


def contested(planned: Agent, data: Trajectories, settings: Settings) -> Agent:
    """The planned agent; or with its estimate, another that is clearly better or was asked for."""
    wanted = settings.wanted
    if wanted == MODEL or (
        wanted == "auto" and not model_falls_short(planned, data, settings, NOTABLE_SHARE)
    ):
        planned.choice = Choice(MODEL, ASKED if wanted == MODEL else SOUND, {})
        return planned
    pieces, rng = in_pieces(data), np.random.default_rng([settings.seed, 11])
    if pieces.num_episodes < _FEWEST_EPISODES:
        raise ValueError(f"this log is too short for candidate={wanted}; use candidate=model")
    held = drawn(pieces, 2 * min(_HELD_OUT * pieces.num_steps, _MOST_HELD_OUT), rng)
    judging = held & (held.cumsum() % 2 == 0)
    choosing = held & ~judging & (wanted == "auto")
    features, gamma = Features.fit(data), settings.objective.patience
    moments = moments_of(episodes_of(pieces, ~choosing & ~judging), features, settings)
    start = ValueAutomaton.starting(
        moments,
        features,
        gamma,
        settings.seed,
        spectral=settings.init != "random",
        general=settings.model == "tt",
    )
    from torchwfa.learning.values.training import FROM_A_LOG, Diverged, trained  # Lightning is slow to import

    log.info("Training a value automaton of %d states on returns", start.cell.k)
    try:
        automaton = trained(start, moments, gamma, FROM_A_LOG, settings.seed)
    except Diverged:
        warnings.warn(DIVERGED, stacklevel=1)
        planned.choice = Choice(MODEL, DIVERGED, {VALUE: None})
        return planned
    critics: dict[str, Critic] = {
        VALUE: automaton,
        MEMORYLESS: table_of(moments, gamma),
        BEHAVIOUR: replace(automaton, support=1.0),
    }
    agents: dict[str, Agent] = {MODEL: planned} | {
        name: ValueAgent(planned, own) for name, own in critics.items()
    }

    def unseen(episodes: np.ndarray, names: list[str]) -> Unseen:
        part = episodes_of(pieces, episodes)
        return Unseen(part, [agents[name] for name in names], automaton, Moments.of(part, features))

    choice = (
        _chosen(unseen(choosing, list(agents)), list(agents))
        if wanted == "auto"
        else Choice(wanted, ASKED, {})
    )
    winner = agents[choice.winner]
    winner.choice = choice
    if winner is not planned and settings.estimate:
        judge = unseen(judging, [choice.winner])
        winner.estimate = judge.estimate(judge.valued[0], judge.logger, data)
    return winner


def _chosen(unseen: Unseen, names: list[str]) -> Choice:
    """The highest return, among those that clearly beat the log or the plan. The plan is the default.

    It has seen these episodes, and so is if anything flattered.
    """
    valued = dict(zip(names, unseen.valued, strict=True))
    # The candidates share most of the method's bias, so only chance counts here.
    bar = min(_chance(own)[1] for own in (unseen.logger, valued[MODEL]))
    ahead = [name for name in names if unseen.sound(valued[name]) and _chance(valued[name])[0] > bar]
    winner = max([MODEL, *ahead], key=lambda name: valued[name].estimate.value)
    said = "No other candidate came out ahead" if winner == MODEL else "It came out ahead"
    return Choice(
        winner,
        f"{said}, on episodes that it had not seen.",
        dict(zip(names, unseen.intervals(), strict=True)),
    )


def _chance(valued: Valued) -> np.ndarray:
    """[2]: the ends of its interval, without the bias."""
    return np.asarray(valued.estimate.value + valued.estimate.margins * [-1, 1])


def tabulated(planned: Agent, data: Trajectories, settings: Settings) -> Agent:
    """For observations that are states. Each half's table is judged on the other, for a lower bound."""
    features, gamma = Features.fit(data), settings.objective.patience
    agent = ValueAgent(planned, table := table_of(moments_of(data, features, settings), gamma))
    agent.choice = Choice(MEMORYLESS, SHOWN, {})
    if not settings.estimate:
        return agent
    pieces = in_pieces(data)
    first = drawn(pieces, pieces.num_steps / 2, np.random.default_rng([settings.seed, 11]))
    halves = [episodes_of(pieces, own) for own in (first, ~first)]
    others = [
        ValueAgent(planned, table_of(moments_of(half, features, settings), gamma)) for half in halves[::-1]
    ]
    whole, *crossed = (
        Unseen(part, [policy], table, Moments.of(part, features))
        for part, policy in zip([pieces, *halves], [agent, *others], strict=True)
    )
    flattered, parts = whole.valued[0], [own.valued[0].estimate for own in crossed]
    influence = np.zeros(pieces.num_episodes)
    influence[first], influence[~first] = parts[0].influence / 2, parts[1].influence / 2
    value, rare = (parts[0].value + parts[1].value) / 2, (parts[0].unseen + parts[1].unseen) / 4
    # Twice the data is believed to add no more than the halves were seen to gain.
    bias = np.array([0, max(0, min(flattered.estimate.value - value, value - whole.logger.estimate.value))])
    bias = bias + (parts[0].bias + parts[1].bias) / 2
    honest = parts[0]._replace(value=value, influence=influence, unseen=rare, bias=bias)
    agent.estimate = whole.estimate(flattered._replace(estimate=honest), whole.logger, data)
    return agent
