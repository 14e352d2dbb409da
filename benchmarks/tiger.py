"""The whole command on Tiger, for ten seeds."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import conclude, header, row

TRAIN = Path(__file__).parents[1] / "train.py"


def command(seed: int) -> tuple[dict, float]:
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        subprocess.check_output([sys.executable, TRAIN, "env=tiger", f"seed={seed}"], cwd=folder)
        seconds = time.perf_counter() - began
        return json.loads(next(Path(folder).rglob("metrics.json")).read_text()), seconds


def main() -> None:
    command(0)  # fills the cache of kernels
    header("Seed", "Return", "States", "Seconds")
    returns, times = [], []
    for seed in range(10):
        metrics, seconds = command(seed)
        returns.append(metrics["return_mean"])
        times.append(seconds)
        row(seed, f"{returns[-1]:.2f} ± {metrics['return_stderr']:.2f}", metrics["states"], f"{seconds:.1f}")
    conclude({"every return at least 19.0": min(returns) >= 19, "every run under 20 s": max(times) < 20})


if __name__ == "__main__":
    main()
