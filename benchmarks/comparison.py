"""Time, memory and return against the amount of data, for Algorithms 1 and 2, bare and with the search."""

import argparse
import contextlib
import time
import tracemalloc
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from common import dense_svd, header, row

import torchwfa

MAZE, SEEDS = "rooms", range(5)
STEPS = (3000, 10_000, 30_000, 100_000, 300_000)
METHODS = {"Algorithm 1, dense SVD": "svd", "Algorithm 1, sparse SVD": "svd", "Algorithm 2, sketch": "sketch"}
STAGES = {
    "Bare": {"model": "signed", "max_epochs": 0, "planner": "greedy"},
    "With the search": {"estimate": False},
}
MEASURES = ("Seconds", "Peak MB in the spectral stage", "Return")


def measure(
    maze: torchwfa.POMDP, steps: int, seed: int, method: str, stage: str
) -> tuple[float, float, float]:
    data, init = torchwfa.sample(maze, steps, seed=seed), METHODS[method]
    with dense_svd() if "dense" in method else contextlib.nullcontext():
        began = time.perf_counter()
        agent = torchwfa.fit(data, seed=seed, init=init, **STAGES[stage])
        seconds = time.perf_counter() - began
        # Tracing slows a run, so memory has one of its own.
        tracemalloc.start()
        model = STAGES[stage].get("model", "auto")
        torchwfa.FineTuner.from_data(
            torchwfa.TrajectoryDataModule(data), model=model, init=init, search=False
        )
        peak = tracemalloc.get_traced_memory()[1] / 1e6
        tracemalloc.stop()
    return seconds, peak, torchwfa.evaluate(agent, maze, episodes=1000, seed=99).mean


def plot(results: np.ndarray, best: float, path: Path) -> None:
    """results: [stages, methods, steps, seeds, measures]"""
    figure, panels = plt.subplots(2, 3, figsize=(12, 6.5), sharex=True, sharey="col", layout="constrained")
    for stage, by_method, axes in zip(STAGES, results, panels, strict=True):
        for measure, axis, values in zip(MEASURES, axes, np.moveaxis(by_method, 3, 0), strict=True):
            for method, own, marker in zip(METHODS, values, "s^o", strict=True):
                axis.plot(STEPS, own.mean(axis=1), marker=marker, label=method)
                axis.fill_between(STEPS, own.min(axis=1), own.max(axis=1), alpha=0.15)
            axis.set(title=f"{stage}: {measure[0].lower()}{measure[1:]}", xscale="log")
            axis.set_yscale("linear" if measure == "Return" else "log")
            axis.grid(alpha=0.3)
        axes[2].axhline(best, color="black", linestyle=":", label="Planning on the exact model")
    figure.supxlabel("Steps in the log")
    figure.legend(
        *panels[0, 2].get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False
    )
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", type=Path, help="where to write the plot")
    path, maze = parser.parse_args().picture, torchwfa.gridworld(MAZE)
    results = np.empty((len(STAGES), len(METHODS), len(STEPS), len(SEEDS), len(MEASURES)))
    header("Stage", "Method", "Steps", *MEASURES)
    for i, stage in enumerate(STAGES):
        for j, method in enumerate(METHODS):
            measure(maze, STEPS[1], 0, method, stage)  # loads the kernels
            for n, steps in enumerate(STEPS):
                results[i, j, n] = [measure(maze, steps, seed, method, stage) for seed in SEEDS]
                row(stage, method, f"{steps:,}", *(f"{value:.3g}" for value in results[i, j, n].mean(axis=0)))
    plot(results, torchwfa.evaluate(torchwfa.solve(maze), maze, episodes=1000, seed=99).mean, path)


if __name__ == "__main__":
    main()
