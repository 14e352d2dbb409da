"""Plan on an automaton or a known model."""

import math
from collections.abc import Sequence
from numbers import Real

import numpy as np
from numpy.typing import NDArray

from torchwfa.bars import bar
from torchwfa.checks import check_choice, check_count
from torchwfa.envs.pomdp import POMDP
from torchwfa.models.filter import Filter
from torchwfa.models.model import Model
from torchwfa.models.operators import Operators
from torchwfa.models.renewal import with_renewals
from torchwfa.planning.finite import plan_finite
from torchwfa.planning.greedy import uniform_q
from torchwfa.planning.pessimism import behaviour_penalty, behaviour_values, pessimism_penalty
from torchwfa.planning.point_based import AlphaVectors, plan_point_based
from torchwfa.planning.ruled import Ruled
from torchwfa.planning.undiscounted import as_discounted
from torchwfa.policies.agent import Agent, Bounds, Evidence
from torchwfa.policies.objective import Objective
from torchwfa.policies.shield import Shield, ShieldedAgent
from torchwfa.threads import side_by_side

PLANNERS = ("point_based", "greedy")

# About a second of one core, for up to 50 states: a learned model's errors soon outweigh more planning.
_WORK, _LONGEST_FINITE = 1e9, 1000
# A plan that keeps close to the behaviour policy may give up the bolder plan's pessimism penalty, and also
# this share of its gain over that policy, but no more than this many times that penalty.
_SHARE_OF_GAIN, _MULTIPLE_OF_PENALTY = 0.25, 10.0


def solve(
    pomdp: POMDP,
    seconds: float = 10,
    *,
    gamma: float | None = None,
    horizon: int | None = None,
    rules: str | Sequence[str] | None = None,
    planner: str = "point_based",
    seed: int = 0,
) -> Agent:
    """An agent for a known model. Planning stops when `agent.bounds` meet, or after about `seconds`.

    gamma is the model's own discount by default. It, horizon, rules and planner are as in `fit`.
    """
    if not isinstance(pomdp, POMDP):
        raise ValueError("solve needs a POMDP, whose model is known; otherwise sample a log, and fit to that")
    gamma = pomdp.discount if gamma is None else gamma
    if gamma is None:
        raise ValueError("this model gives no discount; pass gamma")
    objective = Objective.checked(gamma, horizon, rules=rules)
    agent = make_agent(pomdp._operators, objective, planner, seconds, seed, certify=True)
    agent._log = []
    return agent


def check_planner(planner: str, seconds: float | None, objective: Objective) -> None:
    check_choice("planner", planner, PLANNERS)
    if planner == "greedy" and (objective.horizon or objective.rules):
        raise ValueError("the greedy planner knows of no horizon or rules; use planner=point_based")
    if seconds is not None and not (isinstance(seconds, Real) and seconds > 0):
        raise ValueError(f"the planner's seconds must be a number above 0; got {seconds!r}")


def make_agent(
    process: Filter,
    objective: Objective | float,
    planner: str,
    seconds: float | None,
    seed: int,
    *,
    visits: NDArray | None = None,
    regularised: bool = False,
    effort: float = 1.0,
    certify: bool = False,
) -> Agent:
    """Without `seconds`, planning gets a fixed amount of work, so the same seed gives the same agent.

    process: without the actions that renew. visits: [k, actions], the data behind a learned stochastic
    model. regularised: whether to keep to the behaviour policy, where that costs little.
    effort: scales the work.
    """
    objective = objective if isinstance(objective, Objective) else Objective.checked(objective)
    seed, horizon, gamma = check_count("seed", seed, least=0), objective.horizon, objective.gamma
    check_planner(planner, seconds, objective)
    if visits is not None and isinstance(process, Model):
        process = process.typically(visits.sum(axis=1))
    if objective.renewal:
        process = with_renewals(Model.of(process), objective.renewal)
        visits = None if visits is None else np.pad(visits, ((0, 0), (0, len(objective.renewal))))
    operators = objective.operators(process, np.random.default_rng(seed))
    if gamma == 1 and horizon is None:
        operators, gamma = as_discounted(operators, visits)
    if planner == "greedy":
        return Agent(process, objective, uniform_q(operators, gamma), np.arange(operators.num_actions))
    patience = gamma if horizon is None else objective.patience
    penalties, prices = _penalties(operators, visits, patience, len(objective.renewal), regularised)
    work = effort * _WORK * max(1, process.num_states / 50)
    if seconds is not None:
        seconds /= 1 if prices is None else 2
        work = _WORK * min(seconds, _LONGEST_FINITE) if horizon else math.inf
    ruled = Ruled(operators) if objective.rules else None

    def planned(taken: NDArray | None) -> AlphaVectors:
        own = operators if ruled is None else ruled.operators
        taken = taken if ruled is None or taken is None else ruled.widened(taken)
        if horizon is None:
            limit = math.inf if seconds is None else seconds
            plan = plan_point_based(
                own, gamma, seed=seed, seconds=limit, work=work, certify=certify, penalties=taken
            )
        else:
            plan = plan_finite(own, gamma, horizon, seed=seed, work=work, penalties=taken)
        return plan if ruled is None else ruled.narrowed(plan)

    if prices is None or visits is None:
        plan = planned(penalties)
    else:
        with bar("Planning", 2, "plan", at_most=True):
            plan, close = side_by_side(planned, [penalties, both := penalties + prices])
        plan, penalties = (
            (close, both) if _costs_little(close, plan, operators, visits, patience) else (plan, penalties)
        )
    evidence = None if visits is None or penalties is None else Evidence(visits, penalties)
    agent = Agent(process, objective, plan.values, plan.actions, plan.penalties, plan.steps, evidence)
    agent.bounds = Bounds(*plan.bounds) if certify and plan.bounds else None
    return agent if ruled is None else ShieldedAgent(agent, Shield.of_rules(objective.rules, agent._names))


def _penalties(
    operators: Operators, visits: NDArray | None, gamma: float, renewals: int, regularised: bool
) -> tuple[NDArray | None, NDArray | None]:
    """Pessimism's, and the behaviour policy's prices. The last actions renew, and what they do is known."""
    if visits is None:
        return None, None
    learned = np.arange(operators.num_actions) < operators.num_actions - renewals
    visits = np.where(learned, visits, visits.max(axis=1, keepdims=True))
    prices = behaviour_penalty(operators, visits, gamma) if regularised else None
    return pessimism_penalty(operators, visits, gamma) * learned, None if prices is None else prices * learned


def _costs_little(
    close: AlphaVectors, bold: AlphaVectors, operators: Operators, visits: NDArray, gamma: float
) -> bool:
    """A poor behaviour policy must not hold ours back, nor any once the log leaves no doubt."""
    (value, penalty), (close_value, _) = _at_start(bold, operators), _at_start(close, operators)
    transitions = operators.transitions.toarray().reshape(-1, *[operators.num_states] * 2)
    gain = value - operators.starts[-1] @ behaviour_values(transitions, operators.rewards, visits, gamma)
    return bool(
        value - penalty - close_value <= min(_SHARE_OF_GAIN * max(gain, 0), _MULTIPLE_OF_PENALTY * penalty)
    )


def _at_start(plan: AlphaVectors, operators: Operators) -> tuple[float, float]:
    """The value without penalties, and what they took from it."""
    assert plan.penalties is not None
    starts = operators.starts / (operators.starts @ operators.unit).sum()
    best = (starts @ plan.values[slice(None) if plan.steps is None else plan.steps == 0].T).argmax(axis=1)
    penalty = (starts * plan.penalties[best]).sum()
    return (starts * plan.values[best]).sum() + penalty, penalty
