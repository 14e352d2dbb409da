"""The twelve small public problems, each from 100,000 steps of the uniform policy."""

from statistics import mean, median

from common import Problem, Run, conclude, header, in_new_process, parser, problems, row, run

SEEDS = range(3)


def all_seeds(problem: Problem) -> list[Run]:
    return [run(problem, seed) for seed in SEEDS]


def main() -> None:
    suite = problems(parser(__doc__).parse_args().folder, "small")
    in_new_process(run, suite[0], 0)  # fills the cache of kernels
    header("Problem", "Return", "Best known", "Score", "Lowest score", "States", "Seconds", "GB")
    every, peaks = [], []
    for problem in suite:
        runs, peak = in_new_process(all_seeds, problem)
        values, scores, states, seconds = zip(*runs, strict=True)
        every, peaks = every + runs, [*peaks, peak]
        row(
            problem.name, f"{mean(values):.4g}", f"{problem.best:.4g}", f"{mean(scores):.3f}",
            f"{min(scores):.3f}", ", ".join(map(str, states)), f"{median(seconds):.1f}", f"{peak:.2f}",
        )  # fmt: skip
    _, scores, _, seconds = zip(*every, strict=True)
    conclude(
        {
            f"mean score {mean(scores):.3f}, at least 0.98": mean(scores) >= 0.98,
            f"lowest score {min(scores):.3f}, at least 0.93": min(scores) >= 0.93,
            f"median time {median(seconds):.1f} s, at most 10": median(seconds) <= 10,
            f"peak memory {max(peaks):.2f} GB, under 1": max(peaks) < 1,
        }
    )


if __name__ == "__main__":
    main()
