"""The six hard public problems, each through `learn` and Gymnasium, with a million steps."""

import time
from statistics import mean

from common import (
    EVALUATION_EPISODES,
    Problem,
    Run,
    conclude,
    header,
    in_new_process,
    listed,
    parser,
    problems,
    row,
)
from tasks import Task, policy_of

import torchwfa

STEPS = 1_000_000


def learned(problem: Problem, seed: int, steps: int = STEPS) -> Run:
    pomdp, began = torchwfa.read_pomdp(problem.path), time.perf_counter()
    agent = torchwfa.learn(lambda: torchwfa.GymnasiumEnv(pomdp), steps, pomdp.discount, seed)
    seconds = time.perf_counter() - began
    value = (
        Task(problem.name, pomdp.discount, pomdp)
        .returns(policy_of(agent), 1000 + seed, EVALUATION_EPISODES)
        .mean()
    )
    return Run(value, problem.score(value), agent.num_states, seconds)


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("names", nargs="*", help="only these problems")
    arguments.add_argument("--seeds", type=int, default=3)
    given = arguments.parse_args()
    suite = [own for own in problems(given.folder, "hard") if own.name in (given.names or [own.name])]
    in_new_process(learned, suite[0], 0, 2000)  # fills the cache of kernels
    header("Problem", "Returns", "Best known", "Scores", "States", "Seconds", "GB")
    every, peaks = [], []
    for problem in suite:
        runs, own_peaks = zip(
            *(in_new_process(learned, problem, seed) for seed in range(given.seeds)), strict=True
        )
        values, scores, states, seconds = zip(*runs, strict=True)
        every, peaks = [*every, *runs], [*peaks, *own_peaks]
        row(
            problem.name, listed(values, ".4g"), f"{problem.best:.4g}", listed(scores, ".3f"), listed(states),
            listed(seconds, ".0f"), f"{max(own_peaks):.2f}",
        )  # fmt: skip
    _, scores, _, seconds = zip(*every, strict=True)
    conclude(
        {
            f"mean score {mean(scores):.3f}, at least 0.93": mean(scores) >= 0.93,
            f"lowest score {min(scores):.3f}, at least 0.80": min(scores) >= 0.8,
            f"longest time {max(seconds):.0f} s, at most 300": max(seconds) <= 300,
            f"peak memory {max(peaks):.2f} GB, at most 2": max(peaks) <= 2,
        }
    )


if __name__ == "__main__":
    main()
