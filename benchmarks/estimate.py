"""How often `agent.estimate` holds the true return, how wide it is, and what it costs."""

import itertools
from statistics import mean, median
from typing import NamedTuple

from common import Problem, conclude, header, parser, problems, row
from loggers import log_of, logger, true_return

import torchwfa
from torchwfa.learning.pipeline import run_pipeline
from torchwfa.learning.settings import Settings
from torchwfa.policies.estimate import Estimate

SIZES, LOGGERS = (5_000, 20_000, 100_000), ("uniform", "good", "poor")
HALLWAY_STEPS, EPISODES = 250_000, 3000


class Trial(NamedTuple):
    estimate: Estimate
    true: float
    logged: float
    """The logger's true return."""
    width: float
    """As a share of best − random."""
    slowdown: float

    @property
    def held(self) -> bool:
        return bool(self.estimate.low <= self.true <= self.estimate.high)


def trial(problem: Problem, kind: str, steps: int, seed: int) -> Trial:
    pomdp = torchwfa.read_pomdp(problem.path)
    behaviour = logger(kind, pomdp, seed)
    fitted = run_pipeline(log_of(behaviour, pomdp, steps, seed), Settings(gamma=pomdp.discount, seed=seed))
    earned = torchwfa.evaluate(fitted.agent, pomdp, episodes=EPISODES, seed=1000 + seed)
    logged = earned.random if kind == "uniform" else true_return(behaviour, pomdp, EPISODES, 2000 + seed)[0]
    estimate, whole = fitted.agent.estimate, sum(fitted.seconds.values())
    width = (estimate.high - estimate.low) / (problem.best - problem.random)
    return Trial(estimate, earned.mean, logged, width, whole / (whole - fitted.seconds["estimate"]))


def summary(trials: list[Trial]) -> tuple[object, ...]:
    return (
        len(trials),
        sum(own.held for own in trials),
        sum(not own.estimate.usable for own in trials),
        sum(own.true < own.estimate.low for own in trials),
        f"{median(own.width for own in trials):.3f}",
        sum(own.estimate.logger.low <= own.logged <= own.estimate.logger.high for own in trials),
        sum(own.estimate.established for own in trials),
        sum(own.estimate.established and own.true <= own.logged for own in trials),
        f"{median(own.slowdown for own in trials):.2f}",
    )


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--seeds", type=int, default=1, help="for each problem, logger and size")
    options.add_argument("--first-seed", type=int, default=20, help="each run takes the next one")
    arguments = options.parse_args()
    suite, seeds = problems(arguments.folder, "small"), itertools.count(arguments.first_seed)
    trial(suite[0], "uniform", SIZES[0], 0)  # compiles the kernels
    header(
        "Steps", "Logger", "Runs", "Held", "Withheld", "Overclaimed", "Median width", "Logger's held",
        "Gains established", "Falsely", "Slowdown",
    )  # fmt: skip
    found = {}
    for steps, kind in itertools.product(SIZES, LOGGERS):
        found[steps, kind] = [trial(problem, kind, steps, next(seeds)) for problem in suite * arguments.seeds]
        row(f"{steps:,}", kind, *summary(found[steps, kind]))
    every = list(itertools.chain(*found.values()))
    row("All", "", *summary(every))

    hallway = next(problem for problem in problems(arguments.folder, "hard") if problem.name == "hallway")
    header("Hallway: low", "Value", "High", "True return", "Slowdown")
    hard = []
    for seed in range(arguments.first_seed, arguments.first_seed + 2 * arguments.seeds):
        hard.append(own := trial(hallway, "uniform", HALLWAY_STEPS, seed))
        row(
            *(
                f"{value:.3f}"
                for value in (own.estimate.low, own.estimate.value, own.estimate.high, own.true)
            ),
            f"{own.slowdown:.2f}",
        )

    held, slowdown = mean(own.held for own in every), max(own.slowdown for own in every + hard)
    uniform, names = found[SIZES[-1], "uniform"], [problem.name for problem in suite * arguments.seeds]
    width = median(own.width for own in uniform)
    tiger = max(
        own.estimate.high - own.estimate.low
        for own, name in zip(uniform, names, strict=True)
        if name == "tiger.95"
    )
    conclude(
        {
            f"holds the true return {held:.0%} of the time, at least 85%": held >= 0.85,
            f"median width {width:.3f} from {SIZES[-1]:,} uniform steps, at most 0.08": width <= 0.08,
            f"Tiger's width {tiger:.1f}, at most 7": tiger <= 7,
            "does not overclaim on hallway": all(own.estimate.low <= own.true for own in hard),
            f"fit takes up to {slowdown:.2f} times as long, at most 2": slowdown <= 2,
        }
    )


if __name__ == "__main__":
    main()
