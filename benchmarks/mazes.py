"""The three mazes with default settings, against `solve` on the exact model."""

from common import EVALUATION_EPISODES, conclude, header, row

import torchwfa
from torchwfa.envs.gridworld import MAZES

STEPS, SEEDS = 100_000, range(3)


def main() -> None:
    header("Maze", "Cells", "Random", "`solve`", "Returns", "Scores")
    every = []
    for name in MAZES:
        maze = torchwfa.gridworld(name)
        best, _, random = torchwfa.evaluate(torchwfa.solve(maze), maze, episodes=EVALUATION_EPISODES)
        agents = (torchwfa.fit(torchwfa.sample(maze, STEPS, seed=seed), seed=seed) for seed in SEEDS)
        returns = [
            torchwfa.evaluate(agent, maze, episodes=EVALUATION_EPISODES, seed=99).mean for agent in agents
        ]
        scores = [(value - random) / (best - random) for value in returns]
        listed = (", ".join(f"{value:.3f}" for value in values) for values in (returns, scores))
        row(name, len(maze.states), f"{random:.3f}", f"{best:.3f}", *listed)
        every += scores
    conclude({f"lowest score {min(every):.3f}, at least 0.95": min(every) >= 0.95})


if __name__ == "__main__":
    main()
