"""Speed beside a released commit, which this takes from git. The two run in turn, each on every core."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import mean

import hard
from common import conclude, header, parser, problems, row, run

ROOT = Path(__file__).parents[1]
PARTS = ("command", "small", "hard")


def checked_out(commit: str, folder: Path) -> Path:
    folder.mkdir()
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, stdout=subprocess.PIPE, check=True)
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    subprocess.run([sys.executable, "-m", "compileall", "-q", folder / "torchwfa"], check=True)
    return folder


def output(tree: Path, *words: object) -> str:
    """Of Python with that tree's torchwfa, and a cache of its own."""
    variables = os.environ | {"PYTHONPATH": str(tree), "NUMBA_CACHE_DIR": str(tree / "cache")}
    words = sys.executable, *map(str, words)
    return subprocess.run(
        words, cwd=tree, env=variables, stdout=subprocess.PIPE, text=True, check=True
    ).stdout


def tiger(tree: Path) -> tuple[float, float]:
    """The seconds, and the return."""
    began = time.perf_counter()
    output(tree, "train.py", "env=tiger", "hydra.run.dir=run")
    return time.perf_counter() - began, json.loads((tree / "run" / "metrics.json").read_text())["return_mean"]


def alone(folder: Path, suite: str, name: str) -> None:
    """Print one problem's seconds and score."""
    problem = next(own for own in problems(folder, suite) if own.name == name)
    measure = run if suite == "small" else hard.learned
    run(problem, 0, 2000, num_states=40, max_epochs=1)  # loads the kernels, and Lightning
    result = measure(problem, 0)
    print(json.dumps([result.seconds, result.score]))


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--commit", default="d4c6a4d")
    arguments.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    arguments.add_argument("--only", nargs="+", help="of the suites, only these problems")
    arguments.add_argument("--alone", nargs=2, help=argparse.SUPPRESS)
    given, targets = arguments.parse_args(), {}
    if given.alone:
        alone(given.folder, *given.alone)
        return

    def compare(work: str, pairs: list, most: float | None) -> None:
        """pairs: for each run, the release's seconds and result, and then ours."""
        (then, old), (now, new) = (
            [mean(column) for column in zip(*own, strict=True)] for own in zip(*pairs, strict=True)
        )
        row(work, f"{then:.1f}", f"{now:.1f}", f"{now / then:.2f}", f"{old:.3f}", f"{new:.3f}")
        if most:
            targets[f"{work}: {now / then:.2f} of the time, at most {most}"] = now / then <= most

    with tempfile.TemporaryDirectory() as scratch:
        trees = checked_out(given.commit, Path(scratch, "then")), checked_out("HEAD", Path(scratch, "now"))
        header("Work", "Seconds then", "Now", "Ratio", "Result then", "Now")
        if "command" in given.parts:
            compare("Tiger, with an empty cache", [list(map(tiger, trees))], 0.4)
            compare("Tiger, warm", [list(map(tiger, trees)) for _ in range(3)], 0.6)
        for suite in (part for part in given.parts if part != "command"):
            pairs = []
            for name in (
                own.name for own in problems(given.folder, suite) if own.name in (given.only or [own.name])
            ):
                words = Path(__file__).resolve(), given.folder.resolve(), "--alone", suite, name
                pairs.append([json.loads(output(tree, *words)) for tree in trees])
                compare(name, pairs[-1:], None)
            compare(f"The {suite} suite", pairs, 0.5)
    conclude(targets)


if __name__ == "__main__":
    main()
