"""Three public data sets, each with a simple baseline and a way to know what a policy really earns."""

import argparse
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from common import conclude, header, row
from numpy.typing import NDArray

import torchwfa

SENSORS = [f"s{number}" for number in range(1, 22)]
ENGINE_GAMMA = 0.995
LEAST = {"buses": -13.3, "turbofans": -0.65, "run_to_failure": -0.65}

Chooser = Callable[[NDArray, int], NDArray]
"""From what a batch of episodes shows at some time, to their actions."""


class Result(NamedTuple):
    agent: torchwfa.Agent
    seconds: float
    earned: float
    noise: float
    """How far the simulation of `earned` may be out."""
    logged: float
    baseline: str
    baseline_earned: float


def timed_fit(
    data: torchwfa.Trajectories, gamma: float, seed: int, **options: Any
) -> tuple[torchwfa.Agent, float]:
    began = time.process_time()
    return torchwfa.fit(data, gamma, seed, **options), time.process_time() - began


def chooser(agent: torchwfa.Agent, observed: Callable[[NDArray], torch.Tensor]) -> Chooser:
    """Its actions come by name."""
    state = action = None

    def choose(shown: NDArray, t: int) -> NDArray:
        nonlocal state, action
        state = (
            agent.update(state, action, observed(shown)) if t else agent.reset(len(shown), observed(shown))
        )
        action = agent.act(state)
        return np.array(agent.actions)[action.numpy()]

    return choose


def buses(folder: Path, seed: int) -> Result:
    """Mileages and decisions are real. The costs, and so the truth, are Rust's linear estimates."""
    log, gamma, engine, per_mile = pd.read_csv(folder / "buses.csv"), 0.99, 9.7558, 2.6275e-3 / 5000
    log["cost"] = np.where(log.action == "replace", engine, per_mile * log.miles)

    def worth(replaces: Chooser) -> float:
        rng, total = np.random.default_rng(0), 0.0
        miles = rng.choice(log.miles[log.month == 0], 1000).astype(float)
        for month in range(700):
            replaced = replaces(miles, month)
            total -= gamma**month * np.where(replaced, engine, per_mile * miles).mean()
            miles = np.where(replaced, 0, miles) + rng.choice(log.driven, len(miles))
        return total

    def band(miles: NDArray) -> NDArray:
        return np.minimum(miles // 50_000, 5).astype(int)

    data = torchwfa.read_log(
        log, episode="bus", step="month", observation="miles", cost="cost", bins=["miles"]
    )
    (agent, seconds), rng = timed_fit(data, gamma, seed), np.random.default_rng(1)
    choose = chooser(agent, torch.tensor)
    hazard = (log.action == "replace").groupby(band(log.miles)).mean().to_numpy()
    earned = worth(lambda miles, month: choose(miles, month) == "replace")
    logged = worth(lambda miles, _: rng.random(len(miles)) < hazard[band(miles)])
    best = max(worth(lambda miles, _, at=at: miles >= at) for at in range(150_000, 500_000, 50_000))
    return Result(agent, seconds, earned, 0.1, logged, "The best threshold", best)


def engines(folder: Path, name: str = "train") -> list[pd.DataFrame]:
    columns = ["unit", "cycle", "o1", "o2", "o3", *SENSORS]
    table = pd.read_csv(folder / f"{name}_FD001.txt.gz", sep=r"\s+", names=columns)
    return [rows for _, rows in table.groupby("unit")]


def fleets(folder: Path, seed: int) -> tuple[list[pd.DataFrame], list[pd.DataFrame]]:
    """70 engines make the log, and 30 others judge it."""
    fleet = engines(folder)
    fleet = [fleet[i] for i in np.random.default_rng(seed).permutation(100)] if seed else fleet
    return fleet[:70], fleet[70:]


def line_of(fleet: list[pd.DataFrame], ages: list[int]) -> float:
    """The return of an endless line of engines, each pulled at its age for 1, unless it fails for 10."""
    lives = np.array(list(map(len, fleet)))
    weights = ENGINE_GAMMA ** np.minimum(ages, lives - 1)
    return -(weights * np.where(ages < lives, 1, 10)).mean() / (1 - ENGINE_GAMMA * weights.mean())


def age_pulled(agent: torchwfa.Agent, engine: pd.DataFrame) -> int:
    first, *later = engine[SENSORS].to_numpy(float).tolist()
    episode = agent.episode(first)
    for age, readings in enumerate([*later, None]):
        if episode.act() == "replace":
            return age
        episode.update("run", readings)
    return len(engine)


def best_age(fleet: list[pd.DataFrame]) -> int:
    return max(range(1, 300), key=lambda age: line_of(fleet, [age] * len(fleet)))


def on_new_engines(agent: torchwfa.Agent, seconds: float, logged: float, *both: list[pd.DataFrame]) -> Result:
    known, new = both
    earned = line_of(new, [age_pulled(agent, engine) for engine in new])
    return Result(
        agent, seconds, earned, 0.0, logged, "Age replacement", line_of(new, [best_age(known)] * len(new))
    )


def draw_engines(
    agent: torchwfa.Agent, known: list[pd.DataFrame], new: list[pd.DataFrame], path: Path
) -> None:
    import matplotlib.pyplot as plt

    new, places = sorted(new, key=len), range(len(new))
    figure, axis = plt.subplots(figsize=(8, 3), layout="constrained")
    axis.bar(places, list(map(len, new)), color="0.85", label="Life until failure")
    axis.plot(places, [age_pulled(agent, engine) for engine in new], "o", label="torchwfa replaces")
    axis.axhline(best_age(known), color="0.3", linestyle="--", label="The best fixed age")
    axis.set(xlabel=f"{len(new)} engines that it never saw", ylabel="Cycles", xticks=[])
    axis.spines[["top", "right"]].set_visible(False)
    axis.legend(frameon=False, loc="upper left", ncols=3)
    figure.savefig(path, dpi=110)


def turbofans(folder: Path, seed: int) -> Result:
    """Half of the log's engines are pulled at a random age, and the rest fail."""
    (known, new), rng = fleets(folder, seed), np.random.default_rng(seed)
    ages, lives = [rng.integers(1, 280) if i % 2 else 999 for i in range(len(known))], []
    for i, (engine, age) in enumerate(zip(known, ages, strict=True)):
        lives.append(life := engine.iloc[: age + 1].assign(action="run", cost=0.0, slot=i % 10))
        life.loc[life.index[-1], ["action", "cost"]] = ("replace", 1) if len(engine) > age else ("run", 10)
    data = torchwfa.read_log(pd.concat(lives), episode="slot", observation=SENSORS, cost="cost", bins=SENSORS)
    return on_new_engines(*timed_fit(data, ENGINE_GAMMA, seed), line_of(known, ages), known, new)


def to_failure(fleet: list[pd.DataFrame], seed: int) -> tuple[torchwfa.Agent, float]:
    log = pd.concat(fleet).assign(action="run")
    log = log.assign(terminated=(failed := log.unit != log.unit.shift(-1)), cost=10.0 * failed)
    data = torchwfa.read_log(
        log, episode="unit", step="cycle", observation=SENSORS, cost="cost", bins=SENSORS
    )
    return timed_fit(data, ENGINE_GAMMA, seed, renewal={"replace": -1.0})


def run_to_failure(folder: Path, seed: int) -> Result:
    """The file as published: no engine is ever replaced."""
    known, new = fleets(folder, seed)
    return on_new_engines(*to_failure(known, seed), line_of(known, [999] * len(known)), known, new)


def remaining_life(folder: Path, seed: int) -> dict[str, bool]:
    """The published task: the cycles left after each test engine's last row, capped at 125."""
    agent, guesses, held = to_failure(engines(folder), seed)[0], [], []
    left = np.loadtxt(folder / "RUL_FD001.txt.gz")
    for engine, cycles in zip(engines(folder, "test"), left, strict=True):
        first, *later = engine[SENSORS].to_numpy(float).tolist()
        episode = agent.episode(first)
        for readings in later:
            episode.update("run", readings)
        guesses.append(episode.forecast("run", steps=125).survival.sum())
        held.append((life := episode.remaining_life()).low <= cycles <= life.high)
    error = np.sqrt(np.mean((guesses - left.clip(max=125)) ** 2))
    return {
        f"remaining life: RMSE {error:.1f}, at most 16": error <= 16,
        f"remaining life: the 90% band holds {np.mean(held):.0%}, at least 80%": np.mean(held) >= 0.8,
    }


def sepsis(folder: Path, seed: int) -> Result:
    """3,000 stays under the clinicians' policy, drawn from the benchmark's model. The return is survival."""
    truth, gamma, rng = np.load(folder / "icu_sepsis.npz"), 0.999, np.random.default_rng(seed)
    moves, clinicians, start = truth["tx_mat"].cumsum(2), truth["expert_policy"].cumsum(1), truth["d_0"]
    (k, num_actions), first_end, survived = clinicians.shape, 713, 714

    def draw(cumulative: NDArray) -> NDArray:
        return (cumulative < rng.random((len(cumulative), 1)) * cumulative[:, -1:]).sum(1)

    def stays(choose: Chooser, count: int) -> pd.DataFrame:
        state, staying, steps = rng.choice(k, count, p=start), np.ones(count, bool), []
        while staying.any() and len(steps) < 300:
            action, after = choose(state, len(steps)).astype(int), state.copy()
            after[staying] = draw(moves[state[staying], action[staying]])
            step = {"episode": np.arange(count), "step": len(steps), "observation": state, "action": action}
            outcome = {"reward": 1.0 * (after == survived), "terminated": after >= first_end, "after": after}
            steps.append(pd.DataFrame(step | outcome)[staying])
            staying = staying & (after < first_end)
            state = np.where(staying, after, state)
        return pd.concat(steps).sort_values(["episode", "step"])

    def worth(choose: Chooser, count: int = 15_000) -> float:
        steps = stays(choose, count)
        return (steps.reward * gamma**steps.step).sum() / count

    def tabular(log: pd.DataFrame) -> NDArray:
        """Value iteration on the counted MDP, among the actions that were logged in each state."""
        counts, value = np.zeros((k, num_actions, k)), np.zeros(k)
        np.add.at(counts, (log.observation, log.action, log.after), 1)
        visits = counts.sum(axis=2)
        for _ in range(300):
            q = counts @ np.where(np.arange(k) == survived, 1, gamma * value) / visits.clip(min=1)
            value = q.max(axis=1)
        return np.where(visits > 0, q, -1).argmax(axis=1)

    log = stays(lambda state, _: draw(clinicians[state]), 3000)
    agent, seconds = timed_fit(torchwfa.read_log(log.drop(columns="after")), gamma, seed)
    index, best = {name: i for i, name in enumerate(agent.observations)}, tabular(log)
    code = torch.tensor([index.get(str(state), -1) for state in range(k)])
    earned, logged = worth(chooser(agent, code.__getitem__)), worth(lambda state, _: draw(clinicians[state]))
    return Result(agent, seconds, earned, 0.007, logged, "A tabular MDP", worth(lambda state, _: best[state]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds buses.csv, the FD001 files and icu_sepsis.npz")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--picture", type=Path, help="where to draw the engines that ran to failure")
    given, targets = parser.parse_args(), {}
    warnings.simplefilter("ignore", UserWarning)
    columns = "Data", "Baseline", "True return", "The log's", "The baseline's", "Estimate", "Gain claimed"
    header(*columns, "States", "Seconds")
    for trial in (buses, turbofans, run_to_failure, sepsis):
        result, name = trial(given.folder, given.seed), trial.__name__
        estimate = result.agent.estimate
        returns = (f"{value:.3f}" for value in (result.earned, result.logged, result.baseline_earned))
        claim = "{:.3f} ({:.3f} to {:.3f})".format(*estimate[:3]), "yes" if estimate.established else "no"
        claim = claim if estimate.usable else ("withheld", "no")
        row(name, result.baseline, *returns, *claim, result.agent.num_states, f"{result.seconds:.0f}")
        targets[f"{name}: no worse than the log"] = result.earned >= result.logged - result.noise
        targets[f"{name}: no worse than the baseline"] = (
            result.earned >= result.baseline_earned - result.noise
        )
        targets[f"{name}: the interval holds"] = (
            estimate.low - result.noise <= result.earned <= estimate.high + result.noise
        )
        if given.picture and trial is run_to_failure:
            draw_engines(result.agent, *fleets(given.folder, given.seed), given.picture)
        if name in LEAST:
            targets[f"{name}: at least {LEAST[name]}"] = result.earned >= LEAST[name]
        if name == "turbofans":
            targets["turbofans: the gain is established"] = estimate.established
        if name == "sepsis":
            targets["sepsis: the interval is at most 0.12 wide"] = estimate.high - estimate.low <= 0.12
    conclude(targets | remaining_life(given.folder, given.seed))


if __name__ == "__main__":
    main()
