"""The three mazes with default settings, against `solve` on the exact model."""

from common import EVALUATION_EPISODES, conclude, header, row

import torchwfa
from torchwfa.envs.gridworld import MAZES

STEPS, SEEDS = (100_000, 500_000), range(3)


def main() -> None:
    header("Maze", "Cells", "Random", "`solve`", "Steps", "Returns", "Scores")
    lowest = dict.fromkeys(STEPS, 1.0)
    for name in MAZES:
        maze = torchwfa.gridworld(name)
        best, _, random = torchwfa.evaluate(torchwfa.solve(maze), maze, episodes=EVALUATION_EPISODES)
        for steps in STEPS:
            agents = (torchwfa.fit(torchwfa.sample(maze, steps, seed=seed), seed=seed) for seed in SEEDS)
            returns = [
                torchwfa.evaluate(own, maze, episodes=EVALUATION_EPISODES, seed=99).mean for own in agents
            ]
            scores = [(value - random) / (best - random) for value in returns]
            listed = (", ".join(f"{value:.3f}" for value in values) for values in (returns, scores))
            row(name, len(maze.states), f"{random:.3f}", f"{best:.3f}", f"{steps:,}", *listed)
            lowest[steps] = min(lowest[steps], *scores)
    conclude(
        {f"lowest score at {n:,} steps {low:.3f}, at least 0.95": low >= 0.95 for n, low in lowest.items()}
    )


if __name__ == "__main__":
    main()
