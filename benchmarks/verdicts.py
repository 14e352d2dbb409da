"""Is the verdict true? Logs of small worlds with known answers, and three threshold rules on one of them."""

import argparse
import sys
import warnings
from pathlib import Path
from statistics import mean, median
from typing import NamedTuple

from common import conclude, header, row

import torchwfa
from torchwfa.learning.pipeline import run_pipeline
from torchwfa.learning.settings import Settings

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from logged_worlds import FIRST, MORE, ExploredWear, Idle, driven, log_of, worth

NOISE, THRESHOLDS = 2, (3.0, 3.8, 5.5)  # standard errors; readings


class Trial(NamedTuple):
    true: float
    held: bool
    usable: bool
    established: bool
    false: bool
    harmful: bool
    slowdown: float


def trials(world: Idle, seeds: range, *, verbose: bool) -> tuple[float, list[Trial]]:
    """The behaviour policy's return, and a trial for each seed."""
    (logged, logged_error), found = worth(world, world.behaviour, 20_000 if world.idle else 4000), []
    for seed in seeds:
        agent, seconds = run_pipeline(log_of(world, seed), Settings(gamma=world.gamma))
        true, error = (logged, logged_error) if world.idle else worth(world, driven(agent))
        estimate, whole = agent.estimate, sum(seconds.values())
        warned = any(word in text for text in estimate.warnings for word in world.warn)
        held = warned or estimate.low - NOISE * error <= true <= estimate.high + NOISE * error
        harmful = true < logged - 0.1 * abs(logged) - NOISE * (error + logged_error)
        claims = estimate.usable, estimate.established, estimate.established and true <= logged
        found.append(Trial(true, *map(bool, (held, *claims, harmful)), whole / (whole - seconds["estimate"])))
        if verbose:
            print(
                f"  {true:.4g}: {estimate.low:.4g} to {estimate.high:.4g}", *estimate.warnings, sep="\n    "
            )
    return logged, found


def rules(seeds: range) -> dict[str, bool]:
    world, held, picked = ExploredWear(), [], []
    true = [worth(world, lambda reading, *_, at=at: (reading > at) * 1, 20_000)[0] for at in THRESHOLDS]
    header("Log", *(f"Above {at}: {value:.0f}" for at, value in zip(THRESHOLDS, true, strict=True)))
    for seed in seeds:
        data = log_of(world, seed)
        choices = (lambda reading, at=at: int((reading["observation"] or 0) > at) for at in THRESHOLDS)
        estimates = [torchwfa.estimate(torchwfa.Rule(choose), data, world.gamma) for choose in choices]
        row(seed, *(f"{estimate.low:.0f} to {estimate.high:.0f}" for estimate in estimates))
        held += [
            each.usable and bool(each.low <= value <= each.high)
            for each, value in zip(estimates, true, strict=True)
        ]
        picked.append(estimates.index(max(estimates)) == true.index(max(true)))
    return {
        f"rules: the interval holds in {mean(held):.0%}, at least 85%": mean(held) >= 0.85,
        f"rules: the best is picked in {sum(picked)} of {len(picked)} logs, all": all(picked),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("worlds", nargs="*", help="only these; 'rules' is the threshold rules")
    parser.add_argument("--seeds", type=int, default=4)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--verbose", action="store_true", help="print each interval, and its warnings")
    given, every, found, targets = parser.parse_args(), [], [], {}
    seeds = range(given.first_seed, given.first_seed + given.seeds)
    warnings.simplefilter("ignore")
    header(
        "World", "The log's return", "The policy's", "Held", "Withheld", "Gains claimed", "Falsely", "Harmful"
    )
    for kind in (kind for kind in FIRST + MORE if kind.__name__ in (given.worlds or [kind.__name__])):
        (logged, runs), name = trials(kind(), seeds, verbose=given.verbose), kind.__name__
        true, held, usable, established, false, harmful, _ = map(sum, zip(*runs, strict=True))
        row(
            name,
            f"{logged:.4g}",
            f"{true / len(runs):.4g}",
            held,
            len(runs) - usable,
            established,
            false,
            harmful,
        )
        every, found = every + runs, found + [run.established for run in runs if kind.clear]
        if false > max(1, len(runs) / 4):
            targets[f"{name}: false gains are no habit"] = False
        if name == "Wear":
            targets[f"Wear: {true / len(runs):.0f}, at least -1150"] = true / len(runs) >= -1150
    if every:
        _, held, _, _, false, harmful, slowdowns = zip(*every, strict=True)
        slowest = max(slowdowns)
        targets |= {
            f"the interval holds in {mean(held):.0%} of {len(every)} fits, at least 88%": mean(held) >= 0.88,
            f"false gains in {mean(false):.1%}, at most 5%": mean(false) <= 0.05,
            f"{sum(found)} of {len(found)} clear gains are found, at least 80%": sum(found)
            >= 0.8 * len(found),
            f"{mean(harmful):.1%} of the policies are harmful, at most 5%": mean(harmful) <= 0.05,
            f"fit takes {median(slowdowns):.2f} times as long in the median, and {slowest:.2f} at most; 2": (
                slowest <= 2
            ),
        }
    conclude(targets | (rules(seeds) if "rules" in (given.worlds or ["rules"]) else {}))


if __name__ == "__main__":
    main()
