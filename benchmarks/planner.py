"""`solve` with ten seconds on known models, and the bounds that it reports."""

import time
from statistics import mean

from common import conclude, header, listed, parser, problems, references, row

import torchwfa

SECONDS, EPISODES = 10, 2000
# The references are printed to six figures.
ROUNDING = 1e-5


def main() -> None:
    folder = parser(__doc__).parse_args().folder
    known = {own["name"]: own for own in references(folder) if own["sarsop_lower"]}
    torchwfa.solve(torchwfa.tiger())  # compiles the kernels
    scored = {problem.name: problem for problem in problems(folder, "hard") + problems(folder, "planning")}
    header("Problem", "Return", "Best known", "Scores", "Bounds", "SARSOP's bounds", "Seconds")
    scores, times, enclosed = [], [], []
    for name, reference in known.items():
        pomdp, values, seconds = torchwfa.read_pomdp(folder / f"{name}.pomdp"), [], []
        low, high = float(reference["sarsop_lower"]), float(reference["sarsop_upper"])
        for seed in range(3 if name in scored else 1):
            began = time.perf_counter()
            agent = torchwfa.solve(pomdp, SECONDS, seed=seed)
            seconds.append(time.perf_counter() - began)
            (lower, upper), slack = agent.bounds, ROUNDING * abs(high)
            enclosed.append(lower <= high + slack and upper >= low - slack)
            if name in scored:
                values.append(torchwfa.evaluate(agent, pomdp, episodes=EPISODES, seed=1000 + seed).mean)
        own = [scored[name].score(value) for value in values]
        scores, times = scores + own, times + seconds
        row(
            name, f"{mean(values):.4g}" if values else "", reference["best"], listed(own, ".3f"),
            f"{lower:.5g} to {upper:.5g}", f"{low:.5g} to {high:.5g}", f"{max(seconds):.1f}",
        )  # fmt: skip
    conclude(
        {
            f"mean score {mean(scores):.3f}, at least 0.99": mean(scores) >= 0.99,
            f"lowest score {min(scores):.3f}, at least 0.97": min(scores) >= 0.97,
            f"longest time {max(times):.2f} s, within 5% of {SECONDS}": max(times) <= 1.05 * SECONDS,
            f"{sum(enclosed)} of {len(enclosed)} intervals meet SARSOP's": all(enclosed),
        }
    )


if __name__ == "__main__":
    main()
