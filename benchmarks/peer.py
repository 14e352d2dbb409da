"""`learn` beside RecurrentPPO, with a tenth of its steps. Each has one thread, and is timed by the CPU."""

import json
import time
from pathlib import Path

import numpy as np
import torch
from common import conclude, header, listed, parser, row
from tasks import Task, policy_of, tasks

import torchwfa

PEER_STEPS = 500_000
Result = tuple[float, float, float]
"""The return, its standard error, and the seconds."""


def ours(task: Task, seed: int, episodes: int = 2000) -> Result:
    began = time.process_time()
    agent = torchwfa.learn(task.make, PEER_STEPS // 10, task.gamma, seed)
    seconds = time.process_time() - began
    returns = task.returns(policy_of(agent, task.make().action_space), 1000 + seed, episodes)
    return returns.mean(), returns.std() / len(returns) ** 0.5, seconds


def peers(task: Task, seed: int, store: Path | None, episodes: int = 2000) -> Result:
    """The peer takes hours in all, so its results can be kept in a file of JSON lines."""
    lines = store.read_text().splitlines() if store and store.exists() else []
    for name, own_seed, *result in map(json.loads, lines):
        if (name, own_seed) == (task.name, seed):
            return tuple(result)
    import recurrent_ppo

    result = recurrent_ppo.measure(task, PEER_STEPS, seed, episodes)
    if store:
        with store.open("a") as file:
            print(json.dumps([task.name, seed, *result]), file=file)
    return result


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--peer-results", type=Path, help="a file that keeps the peer's runs")
    arguments.add_argument("--peer-seeds", type=int, default=3)
    given = arguments.parse_args()
    torch.set_num_threads(1)
    torchwfa.learn(
        torchwfa.tiger(), 2000, num_states=40, candidate="value"
    )  # loads the kernels, and Lightning
    header(
        "Problem", "RecurrentPPO's returns", "torchwfa's returns", "Reached", "Its seconds", "Ours", "Ratio"
    )
    reached, ratios = [], []
    for task in tasks(given.folder):
        theirs = np.array([peers(task, seed, given.peer_results) for seed in range(given.peer_seeds)])
        own = np.array([ours(task, seed) for seed in range(3)])
        # Only the noise of the simulation is allowed for, and not that between seeds.
        noise = np.hypot(*(np.linalg.norm(runs[:, 1]) / len(runs) for runs in (theirs, own)))
        reached.append(own[:, 0].mean() >= theirs[:, 0].mean() - 2 * noise)
        ratios.append(ratio := theirs[:, 2].mean() / own[:, 2].mean())
        row(
            task.name, listed(theirs[:, 0], ".3g"), listed(own[:, 0], ".3g"),
            "yes" if reached[-1] else "**no**", f"{theirs[:, 2].mean():.0f}", f"{own[:, 2].mean():.1f}",
            f"{ratio:.0f}",
        )  # fmt: skip
    conclude(
        {
            f"its return with a tenth of its steps on {sum(reached)} of {len(reached)}": all(reached),
            f"a twentieth of its time on {sum(own >= 20 for own in ratios)} of {len(ratios)}": min(ratios)
            >= 20,
            f"{np.median(ratios):.0f} times as fast in the median, at least 50": np.median(ratios) >= 50,
        }
    )


if __name__ == "__main__":
    main()
