"""`learn` on every easy POPGym task with discrete actions, beside RecurrentPPO with ten times the steps."""

import argparse
import warnings
from pathlib import Path

import gymnasium
import numpy as np
import popgym.envs
import torch
from common import conclude, header, listed, row
from peer import ours, peers
from tasks import Task

EPISODES = 200


def tasks() -> list[Task]:
    discrete = (
        kind for kind in popgym.envs.ALL_EASY if not isinstance(kind().action_space, gymnasium.spaces.Box)
    )
    return [Task(kind.__name__, 0.99 if "CartPole" in kind.__name__ else 0.95) for kind in discrete]


def at_random(task: Task) -> np.ndarray:
    space = task.make().action_space
    space.seed(0)
    return task.returns(lambda seen: np.array([space.sample() for _ in seen]), 1000, EPISODES)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-results", type=Path, help="a file that keeps the peer's runs")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", nargs="+", help="only these tasks")
    given = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    ours(Task("RepeatPreviousEasy", 0.95), 0, 2)  # loads the kernels, and Lightning
    header("Task", "Random", "RecurrentPPO", "torchwfa", "Reached", "Its seconds", "Ours")
    above, reached, quick = [], [], []
    for task in (task for task in tasks() if task.name in (given.only or [task.name])):
        theirs = np.array([peers(task, seed, given.peer_results, EPISODES) for seed in range(given.seeds)])
        own, chance = np.array([ours(task, seed, EPISODES) for seed in range(given.seeds)]), at_random(task)
        noises = [np.linalg.norm(runs[:, 1]) / len(runs) for runs in (theirs, own)]
        above.append(
            own[:, 0].mean() >= chance.mean() - 2 * np.hypot(noises[1], chance.std() / EPISODES**0.5)
        )
        reached.append(own[:, 0].mean() >= theirs[:, 0].mean() - 2 * np.hypot(*noises))
        quick.append(reached[-1] and theirs[:, 2].mean() >= 10 * own[:, 2].mean())
        returns = (listed(runs[:, 0], ".2f") for runs in (theirs, own))
        seconds = (f"{runs[:, 2].mean():.0f}" for runs in (theirs, own))
        row(
            task.name.removesuffix("Easy"),
            f"{chance.mean():.2f}",
            *returns,
            "yes" if reached[-1] else "**no**",
            *seconds,
        )
    conclude(
        {
            f"no worse than random on {sum(above)} of {len(above)}": all(above),
            f"its return on {sum(reached)}, and in a tenth of its time on {sum(quick)}": np.mean(quick)
            >= 0.8,
        }
    )


if __name__ == "__main__":
    main()
