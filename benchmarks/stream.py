"""Sketching a stream: time should be linear in the steps, and memory flat."""

import time

from common import conclude, header, in_new_process, row

import torchwfa

PART_STEPS = 100_000


def sketch_seconds(steps: int) -> float:
    """Not counting the time to simulate the parts."""
    maze = torchwfa.gridworld("rooms")
    sample = torchwfa.sample(maze, PART_STEPS)
    torchwfa.HankelSketch(sample).update(sample)  # loads the kernels
    sketch, seconds = torchwfa.HankelSketch(sample), 0.0
    for seed in range(steps // PART_STEPS):
        part = torchwfa.sample(maze, PART_STEPS, seed=seed)
        began = time.perf_counter()
        sketch.update(part)
        seconds += time.perf_counter() - began
    return seconds


def main() -> None:
    in_new_process(sketch_seconds, PART_STEPS)  # fills the cache of kernels
    header("Steps", "Seconds", "Peak GB")
    results = []
    for steps in (10**6, 10**7):
        results.append(min(in_new_process(sketch_seconds, steps) for _ in range(3)))
        row(f"{steps:,}", f"{results[-1][0]:.2f}", f"{results[-1][1]:.3f}")
    longer, larger = (many / few for few, many in zip(*results, strict=True))
    conclude(
        {
            f"{longer:.1f} times the time, at most 12": longer <= 12,
            f"{larger:.3f} times the memory, at most 1.05": larger <= 1.05,
        }
    )


if __name__ == "__main__":
    main()
