"""What each stage buys, on the twelve small public problems."""

from statistics import mean, median

from common import header, parser, problems, row, run

SEEDS = range(2)
PIPELINES = {
    "Bare method: Algorithm 1, greedy actions": {"model": "signed", "max_epochs": 0, "planner": "greedy"},
    "Spectral start, planning": {"model": "signed", "max_epochs": 0},
    "Spectral start, signed fine-tuning, planning": {"model": "signed"},
    "Random start, fine-tuning, planning": {"init": "random", "search": False},
    "Spectral start, fine-tuning, planning": {"search": False},
    "Full, from a random start": {"init": "random"},
    "Full, with greedy actions": {"planner": "greedy"},
    "Full, without the Lightning stage": {"max_epochs": 0},
    "Full, without the returns term": {"returns_weight": 0.0},
    "Full": {},
}


def main() -> None:
    suite = problems(parser(__doc__).parse_args().folder, "small")
    run(suite[0], 0)  # fills the cache of kernels
    header("Pipeline", "Mean score", "Lowest score", "Tiger's return", "Median seconds")
    for name, options in PIPELINES.items():
        runs = [(problem.name, run(problem, seed, **options)) for problem in suite for seed in SEEDS]
        worst_name, worst = min(runs, key=lambda named: named[1].score)
        row(
            name,
            f"{mean(result.score for _, result in runs):.3f}",
            f"{worst.score:.3f} ({worst_name})",
            f"{mean(result.value for problem, result in runs if problem == 'tiger.95'):.1f}",
            f"{median(result.seconds for _, result in runs):.1f}",
        )


if __name__ == "__main__":
    main()
