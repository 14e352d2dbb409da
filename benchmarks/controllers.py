"""Small controllers, beside the planner's policy that they start from."""

import time

from common import EVALUATION_EPISODES, conclude, header, listed, parser, row

import torchwfa

# Each problem's nodes, and the share of the planner's return that they must earn. Tiger's plan is optimal.
TARGETS = {"tiger.95": (5, 0.99), "hallway": (30, 0.9)}


def main() -> None:
    folder, targets = parser(__doc__).parse_args().folder, {}
    header("Problem", "Nodes", "Planner's return", "Exact returns", "Simulated returns", "Shares", "Seconds")
    for name, (nodes, wanted) in TARGETS.items():
        pomdp, results = torchwfa.read_pomdp(folder / f"{name}.pomdp"), []
        agent = torchwfa.solve(pomdp)
        simulated = torchwfa.evaluate(agent, pomdp, episodes=EVALUATION_EPISODES).mean
        best = max(simulated, agent.bounds.lower)
        for seed in range(3):
            began = time.perf_counter()
            controller = torchwfa.fit_controller(agent, nodes, seed=seed)
            seconds, exact = time.perf_counter() - began, controller.episode().value()
            simulated = torchwfa.evaluate(controller, pomdp, episodes=EVALUATION_EPISODES, seed=1 + seed).mean
            results.append((controller.num_nodes, exact, simulated, exact / best, seconds))
        sizes, exacts, values, shares, times = zip(*results, strict=True)
        row(
            name, listed(sizes), f"{best:.4g}", listed(exacts, ".4g"), listed(values, ".4g"),
            listed(shares, ".3f"), listed(times, ".0f"),
        )  # fmt: skip
        targets[f"{name}: lowest share {min(shares):.3f}, at least {wanted}"] = min(shares) >= wanted
    conclude(targets)


if __name__ == "__main__":
    main()
