"""The sketch against the exact SVD, on a million uniform steps of hallway."""

import timeit
from statistics import mean

from common import command, conclude, dense_svd, header, parser, problems, row, run

import torchwfa
from torchwfa.learning.settings import Settings
from torchwfa.learning.start import initial_wfa

STEPS, SEEDS = 1_000_000, range(1)
# These leave the stage as it is, and skip most of what follows it.
QUICK = (
    "model.search=false",
    "trainer.max_epochs=0",
    "planner=greedy",
    "estimate=false",
    "report=false",
    "export=false",
)


def init_seconds(data: torchwfa.Trajectories, method: str, repeats: int) -> float:
    """The whole stage: encoding, the Hankel matrix or its sketch, the SVD, and clustering."""

    def stage() -> None:
        initial_wfa(torchwfa.TrajectoryDataModule(data)._split, Settings(init=method, model="stochastic"))

    return min(timeit.repeat(stage, number=1, repeat=repeats))


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument(
        "--quick", action="store_true", help="leave out the dense SVD, which takes minutes"
    )
    suite = problems((given := arguments.parse_args()).folder, "hard")
    hallway = next(problem for problem in suite if problem.name == "hallway")
    data = torchwfa.sample(torchwfa.read_pomdp(hallway.path), STEPS)
    seconds = {method: init_seconds(data, method, 7) for method in ("sketch", "svd")}
    words = "env=pomdp", f"env.path={hallway.path}", f"data.steps={STEPS}", *QUICK
    commanded = {
        method: min(command(*words, f"init={method}")[0]["seconds"]["init"] for _ in range(2))
        for method in seconds
    }
    header("Start", "Init, seconds", "By the command", "Returns", "States", "Whole fit, seconds")
    returns = {}
    for method in seconds:
        values, _, states, times = zip(
            *(run(hallway, seed, STEPS, init=method, estimate=False) for seed in SEEDS), strict=True
        )
        returns[method] = mean(values)
        listed = ", ".join(f"{value:.3f}" for value in values), ", ".join(map(str, states))
        row(method, f"{seconds[method]:.2f}", f"{commanded[method]:.2f}", *listed, f"{mean(times):.0f}")
    over_sparse, by_command = (own["svd"] / own["sketch"] for own in (seconds, commanded))
    targets = {f"{by_command:.1f} times as fast by the command, at least 3": by_command >= 3}
    if not given.quick:
        with dense_svd():
            over_dense = init_seconds(data, "svd", 1) / seconds["sketch"]
        targets[f"{over_dense:.0f} times as fast as the dense SVD, at least 30"] = over_dense >= 30
    kept = (returns["sketch"] - hallway.random) / (returns["svd"] - hallway.random)
    conclude(
        {
            f"{over_sparse:.1f} times as fast as the sparse SVD, at least 3": over_sparse >= 3,
            **targets,
            f"keeps {kept:.1%} of the SVD's gain, at least 95%": kept >= 0.95,
            f"returns {returns['sketch']:.3f}, at least 0.7": returns["sketch"] >= 0.7,
        }
    )


if __name__ == "__main__":
    main()
