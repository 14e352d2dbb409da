"""Plan on an automaton or a known model."""

import math
from numbers import Real

import numpy as np
from numpy.typing import NDArray

from torchwfa.checks import check_choice, check_count, check_discount
from torchwfa.envs.pomdp import POMDP
from torchwfa.planning.agent import Agent, Bounds
from torchwfa.planning.caution import cautious
from torchwfa.planning.dynamics import Dynamics
from torchwfa.planning.filter import Filter
from torchwfa.planning.greedy import plan_greedy
from torchwfa.planning.point_based import plan_point_based

PLANNERS = ("point_based", "greedy")

# About a second of one core, for up to 50 states: a learned model's errors soon outweigh more planning.
_WORK = 1e9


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
    return make_agent(Dynamics.of(pomdp), gamma, planner, seconds, seed, certify=True)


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
    effort: float = 1.0,
    certify: bool = False,
) -> Agent:
    """Without `seconds`, planning gets a fixed amount of work, so the same seed gives the same agent.

    visits: [k, actions], the data behind a learned stochastic model. effort: scales the work.
    """
    gamma, seed = check_discount(gamma), check_count("seed", seed, least=0)
    check_planner(planner, seconds)
    dynamics = process.listed(np.random.default_rng(seed))
    if planner == "greedy":
        return Agent(process, gamma, *plan_greedy(dynamics, gamma))
    if visits is not None:
        dynamics = cautious(dynamics, visits, gamma)
    work = effort * _WORK * max(1, process.num_states / 50)
    seconds, work = (math.inf, work) if seconds is None else (seconds, math.inf)
    plan = plan_point_based(dynamics, gamma, seed=seed, seconds=seconds, work=work, certify=certify)
    agent = Agent(process, gamma, plan.values, plan.actions)
    agent.bounds = plan.bounds and Bounds(*plan.bounds)
    return agent
