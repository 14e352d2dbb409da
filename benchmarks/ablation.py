"""What each stage buys: on the public problems from uniform logs, and on those of values.py."""

import warnings
from pathlib import Path
from statistics import mean
from unittest import mock

import torch
import values
from common import header, parser, problems, row, run

from torchwfa.learning.values.automaton import ValueAutomaton

PIPELINES = {
    "Bare: Algorithm 1, greedy actions": {"model": "signed", "max_epochs": 0, "planner": "greedy"},
    "No search, from a random start": {"init": "random", "search": False},
    "No search": {"search": False},
    "Greedy actions": {"planner": "greedy"},
    "A random start": {"init": "random"},
    "Algorithm 2's start": {"init": "sketch"},
    "With Lightning's fine-tuning": {"max_epochs": 20},
    "The default": {},
}
REMEMBERING = ("RepeatPreviousEasy", "RepeatPreviousMedium", "PositionOnlyCartPoleEasy")


def on_logs(folder: Path) -> None:
    suites = [problems(folder, name) for name in ("small", "hard")]
    run(suites[0][0], 0, max_epochs=1)  # loads the kernels, and Lightning
    header("Pipeline", "Small: mean score", "Lowest", "Seconds", "Hard: mean score", "Lowest", "Seconds")
    for name, options in PIPELINES.items():
        cells = []
        for suite in suites:
            runs = [run(problem, 0, estimate=False, candidate="model", **options) for problem in suite]
            scores = [own.score for own in runs]
            cells += f"{mean(scores):.3f}", f"{min(scores):.2f}", f"{mean(own.seconds for own in runs):.1f}"
        row(name, *cells)


def by_interaction() -> None:
    def at_random(moments, features, gamma, seed, **options):
        return starting(moments, features, gamma, seed, **options | {"spectral": False})

    starting, trials = ValueAutomaton.starting, [own for own in values.TRIALS if own.name in REMEMBERING]
    header(
        "Problem",
        "The model alone",
        "Returns, from a random start",
        "From the spectral start",
        "With a general core",
    )
    for trial in trials:
        runs = [values.run(trial, 0, candidate="model")]
        with mock.patch.object(ValueAutomaton, "starting", at_random):
            runs.append(values.run(trial, 0, candidate="value"))
        runs += [values.run(trial, 0, candidate="value", model=model) for model in ("auto", "tt")]
        row(trial.name, *(f"{value:.2f} in {seconds:.0f} s" for value, _, seconds in runs))


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--part", choices=("logs", "interaction"))
    given = arguments.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    if given.part != "interaction":
        on_logs(given.folder)
    if given.part != "logs":
        by_interaction()


if __name__ == "__main__":
    main()
