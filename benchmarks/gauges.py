"""The twelve small problems behind gauges, from 50,000 uniform steps; and how the cost grows."""

import resource
import time
from statistics import mean

import numpy as np
from common import Problem, conclude, header, in_new_process, listed, parser, problems, row

import torchwfa
from torchwfa.envs.environment import Environment

STEPS, EPISODES = 50_000, 4000
LAYOUTS = [(5, True), (0, True), (12, True), (0, False), (5, False), (12, False)]


def strict_score(problem: Problem, pomdp: torchwfa.POMDP, value: float) -> float:
    """0 is the better of random play and the best single action."""
    flows = np.eye(len(pomdp.start)) - pomdp.discount * pomdp.T.transpose(1, 0, 2)
    floor = max(problem.random, (np.linalg.solve(flows, pomdp.R.T[..., None])[..., 0] @ pomdp.start).max())
    return (value - floor) / (problem.best - floor)


def timed_fit(env: Environment, steps: int, seed: int) -> tuple[torchwfa.Agent, float]:
    data = torchwfa.sample(env, steps, seed=seed)
    began = time.process_time()
    return torchwfa.fit(data, env.discount, seed), time.process_time() - began


def suite(every: list[Problem], seeds: range, layouts: list[tuple[int, bool]]) -> dict[str, bool]:
    """Each seed has its own layout of points and units."""
    header(
        "Problem", "Best known", "Return", "Strict score", "Lowest", "Seconds", "Without gauges", "Most times"
    )
    scores, ratios = [], []
    for problem in every:
        pomdp = torchwfa.read_pomdp(problem.path)
        plain, runs = mean(timed_fit(pomdp, STEPS, seed)[1] for seed in seeds), []
        for idle, rotated in layouts:
            for seed in seeds:
                world = torchwfa.with_gauges(pomdp, idle, rotated=rotated, seed=seed)
                agent, seconds = timed_fit(world, STEPS, seed)
                value = torchwfa.evaluate(agent, world, episodes=EPISODES, seed=1000 + seed).mean
                runs.append((value, strict_score(problem, pomdp, value), seconds))
        values, own, seconds = np.reshape(runs, (len(layouts), len(seeds), 3)).transpose(2, 0, 1)
        scores, ratios = [*scores, own], [*ratios, seconds.mean(axis=1).max() / plain]
        row(
            problem.name, f"{problem.best:.4g}", f"{values.mean():.4g}", f"{own.mean():.3f}",
            f"{own.min():.3f}", f"{seconds.mean():.1f}", f"{plain:.1f}", f"{ratios[-1]:.1f}",
        )  # fmt: skip
    means = np.mean(scores, axis=(0, 2))
    return {
        f"mean strict scores {listed(means, '.3f')} for {layouts}, at least 0.95": means.min() >= 0.95,
        f"lowest strict score {np.min(scores):.3f}, at least 0.85": np.min(scores) >= 0.85,
        f"{max(ratios):.1f} times the time without gauges, at most 3": max(ratios) <= 3,
    }


def cost(steps: int, gauges: int) -> tuple[float, float, float]:
    """The return, seconds, and the GB that the process had before the log was drawn."""
    world = torchwfa.with_gauges(torchwfa.tiger(), gauges - 3)
    timed_fit(torchwfa.tiger(), 1000, 0)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    agent, seconds = timed_fit(world, steps, 0)
    return torchwfa.evaluate(agent, world, episodes=500).mean, seconds, before


def growth() -> dict[str, bool]:
    header("Steps", "Gauges", "Return", "Seconds", "GB added")
    costs = []
    for steps, gauges in ((STEPS, 8), (10 * STEPS, 8), (STEPS, 80)):
        (value, seconds, before), peak = in_new_process(cost, steps, gauges)
        costs.append((seconds, peak - before))
        row(f"{steps:,}", gauges, f"{value:.1f}", f"{seconds:.1f}", f"{peak - before:.2f}")
    times, memory = np.divide(costs[1], costs[0])
    text = f"ten times the rows take {times:.1f} times the time and {memory:.1f} times the memory, at most 12"
    return {text: max(times, memory) <= 12}


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--only", choices=["suite", "growth"])
    options.add_argument("--seeds", type=int, default=3)
    options.add_argument("--layouts", type=int, default=len(LAYOUTS))
    given = options.parse_args()
    in_new_process(cost, 1000, 8)  # fills the cache of kernels
    # First, since a new process inherits its parent's peak of memory.
    targets = {} if given.only == "suite" else growth()
    if given.only != "growth":
        targets |= suite(problems(given.folder, "small"), range(given.seeds), LAYOUTS[: given.layouts])
    conclude(targets)


if __name__ == "__main__":
    main()
