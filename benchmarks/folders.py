"""Folders of Parquet files: memory as they grow, and two ranks against one process."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from common import command, conclude, header, in_new_process, row

import torchwfa
from torchwfa.cli import launch
from torchwfa.data.shard import divided
from torchwfa.formats.streaming import shared_stream
from torchwfa.learning.settings import Settings
from torchwfa.ranks import ALONE, Ranks
from torchwfa.spectral.projection import Projection
from torchwfa.spectral.sketch import Sums, views_of

MAZE, FILE_STEPS, LENGTH = "rooms", 500_000, 100


def write_folder(folder: Path, steps: int) -> None:
    """A file for each stretch of time, so that every episode has rows in all of them."""
    data = torchwfa.sample(torchwfa.gridworld(MAZE), steps, episode_length=LENGTH)
    for number, rows in enumerate(
        np.array_split(np.arange(steps).reshape(-1, LENGTH).T, steps // FILE_STEPS)
    ):
        rows = rows.ravel()
        columns = {
            "episode": rows // LENGTH,
            "step": rows % LENGTH,
            "action": np.array(data.actions)[data.action[rows]],
            "reward": data.reward[rows],
            "next_observation": np.array(data.observations)[data.observation[rows]],
        }
        pd.DataFrame(columns).to_parquet(folder / f"part-{number}.parquet")


def sketch(folder: Path, ranks: Ranks) -> np.ndarray:
    stream = shared_stream(folder, ranks, bins=None, missing=None, sees_rewards=False)
    (alphabet, train, _), shard = divided(stream, Settings().generator())
    sums, projection = Sums.zeros(512), Projection(alphabet, 512, 0)
    for part in shard.parts(alphabet, train):
        sums.accumulate(views_of(projection, *part, 3))
    return np.array(ranks.summed(sums))


def main() -> None:
    from folders import sketch  # by a name that the other rank can import

    maze, runs = torchwfa.gridworld(MAZE), {}
    header("Steps", "Ranks", "Seconds", "Peak GB of the first rank", "States", "Return")
    with tempfile.TemporaryDirectory() as scratch:
        for steps, trainer in ((10**6, "default"), (10**7, "default"), (10**7, "ddp")):
            if not (folder := Path(scratch, str(steps))).exists():
                folder.mkdir()
                in_new_process(write_folder, folder, steps)
            result = Path(scratch, f"{steps}-{trainer}")
            metrics, seconds, peak = command(
                "env=log", f"env.path={folder}", f"trainer={trainer}", folder=result
            )
            earned = torchwfa.evaluate(torchwfa.load(result / "agent.pt"), maze, episodes=10_000)
            runs[steps, trainer] = peak, earned
            figures = (
                f"{seconds:.0f}",
                f"{peak:.2f}",
                metrics["states"],
                f"{earned.mean:.4f} ± {earned.stderr:.4f}",
            )
            row(f"{steps:,}", 1 + (trainer == "ddp"), *figures)
        with launch.leading(2, partial(sketch, folder)) as ranks:
            shared = sketch(folder, ranks)
        alone = sketch(folder, ALONE)
    error = np.abs(shared - alone).max() / np.abs(alone).max()
    rounding = steps * np.finfo(float).eps  # that of a sum of so many terms; a lost step is far more
    (small, _), (large, one), (_, two) = runs.values()
    conclude(
        {
            f"peak memory grows by {large / small - 1:.0%}, less than half": large < 1.5 * small,
            f"the sketches differ by {error:.1g} of their largest entry": error < rounding,
            "the same return, to noise": abs(one.mean - two.mean) < 2 * np.hypot(one.stderr, two.stderr),
        }
    )


if __name__ == "__main__":
    main()
