"""Plan on an automaton or a known model."""

import math
from functools import partial
from numbers import Real

import numpy as np
from numpy.typing import NDArray

from torchwfa.checks import check_choice, check_count, check_discount
from torchwfa.envs.pomdp import POMDP
from torchwfa.models.filter import Filter
from torchwfa.models.operators import Operators
from torchwfa.planning.greedy import uniform_q
from torchwfa.planning.pessimism import behaviour_penalty, behaviour_values, pessimism_penalty
from torchwfa.planning.point_based import AlphaVectors, plan_point_based
from torchwfa.policies.agent import Agent, Bounds

PLANNERS = ("point_based", "greedy")

# About a second of one core, for up to 50 states: a learned model's errors soon outweigh more planning.
_WORK = 1e9
# A plan that keeps close to the behaviour policy may give up the bolder plan's pessimism penalty, and also
# this share of its gain over that policy, but no more than this many times that penalty.
_SHARE_OF_GAIN, _MULTIPLE_OF_PENALTY = 0.25, 10.0


def solve(
    pomdp: POMDP,
    seconds: float = 10,
    *,
    gamma: float | None = None,
    planner: str = "point_based",
    seed: int = 0,
) -> Agent:
    """An agent for a known model. Planning stops when `agent.bounds` meet, or after `seconds`.

    gamma is the model's own discount by default. planner is "point_based" or "greedy".
    """
    if not isinstance(pomdp, POMDP):
        raise ValueError("solve needs a POMDP, whose model is known; otherwise sample a log, and fit to that")
    gamma = pomdp.discount if gamma is None else gamma
    if gamma is None:
        raise ValueError("this model gives no discount; pass gamma")
    agent = make_agent(pomdp._operators, gamma, planner, seconds, seed, certify=True)
    agent._log = []
    return agent


def check_planner(planner: str, seconds: float | None) -> None:
    check_choice("planner", planner, PLANNERS)
    if seconds is not None and not (isinstance(seconds, Real) and seconds > 0):
        raise ValueError(f"the planner's seconds must be a number above 0; got {seconds!r}")


def make_agent(
    process: Filter,
    gamma: float,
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

    visits: [k, actions], the data behind a learned stochastic model. regularised: whether to keep to
    the behaviour policy, where that costs little. effort: scales the work.
    """
    gamma, seed = check_discount(gamma), check_count("seed", seed, least=0)
    check_planner(planner, seconds)
    operators = process.operators(np.random.default_rng(seed))
    if planner == "greedy":
        return Agent(process, gamma, uniform_q(operators, gamma), np.arange(operators.num_actions))
    work = effort * _WORK * max(1, process.num_states / 50)
    penalties = None if visits is None else pessimism_penalty(operators, visits, gamma)
    prices = behaviour_penalty(operators, visits, gamma) if regularised and visits is not None else None
    seconds, work = (
        (math.inf, work) if seconds is None else (seconds / (1 if prices is None else 2), math.inf)
    )
    planned = partial(
        plan_point_based, operators, gamma, seed=seed, seconds=seconds, work=work, certify=certify
    )
    plan = planned(penalties=penalties)
    if prices is not None and visits is not None:
        close = planned(penalties=penalties + prices)
        plan = close if _costs_little(close, plan, operators, visits, gamma) else plan
    agent = Agent(process, gamma, plan.values, plan.actions, plan.penalties)
    agent.bounds = plan.bounds and Bounds(*plan.bounds)
    return agent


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
    best = (starts @ plan.values.T).argmax(axis=1)
    penalty = (starts * plan.penalties[best]).sum()
    return (starts * plan.values[best]).sum() + penalty, penalty
