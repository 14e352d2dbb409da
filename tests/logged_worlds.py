"""Small worlds in which any policy's return is known. Most are not what a small automaton assumes."""

import numpy as np
import pandas as pd
import torch

import torchwfa


class Idle:
    """Two hidden states, three readings, and three actions that do nothing."""

    actions, length, steps, gamma = 3, 50, 3000, 0.95
    idle = True  # every policy earns the same
    clear = False  # the log is good enough to establish a gain
    flags_ends = True
    warn = ()  # it breaks an assumption in a way that the log shows: a warning must hold one of these words

    def start(self, n, rng):
        return rng.integers(2, size=n)

    def show(self, state, t, rng):
        return np.where(rng.random(len(state)) < 0.7, state % 2, rng.integers(3, size=len(state)))

    def move(self, state, action, rng):
        return np.where(rng.random(len(state)) < 0.1, state ^ 1, state)

    def pay(self, state, reading, action, t, rng):
        return state + rng.normal(size=len(state))

    def ends(self, state, action, t, rng):
        return np.zeros(len(state), bool)

    def behaviour(self, reading, t, rng):
        return rng.integers(self.actions, size=len(reading))


class Year(Idle):
    """Every episode is terminated after 52 steps."""

    length, steps = 52, 5200

    def pay(self, state, reading, action, t, rng):
        return -1 + 0.3 * rng.normal(size=len(state))

    def ends(self, state, action, t, rng):
        return np.full(len(state), t == 51)


class Ageing(Idle):
    def pay(self, state, reading, action, t, rng):
        return min(t, 50) / 25 + rng.normal(size=len(state))


class Disasters(Idle):
    """About five are in the log, whatever is done."""

    def pay(self, state, reading, action, t, rng):
        return 1 + 0.1 * rng.normal(size=len(state)) - 1000 * (rng.random(len(state)) < 1 / 600)


class Drift(Idle):
    """Later episodes pay more, and the logger's behaviour shifts at the same time."""

    warn = ("drift",)

    def pay(self, state, reading, action, t, rng):
        return state + np.linspace(0, 2, len(state)) + rng.normal(size=len(state))

    def behaviour(self, reading, t, rng):
        late = rng.random(len(reading)) < np.linspace(0, 1, len(reading))
        return np.where(rng.random(len(reading)) < 0.7, late, rng.integers(3, size=len(reading)))


class Rulebook(Idle):
    """The logger always gives the right answer to each reading. Any other costs 3."""

    idle = False

    def pay(self, state, reading, action, t, rng):
        return (action == 1) - 3.0 * (action != reading) + 0.3 * rng.normal(size=len(state))

    def behaviour(self, reading, t, rng):
        return reading


class Repair(Idle):
    actions, idle, clear = 2, False, True

    def start(self, n, rng):
        return np.zeros(n, int)

    def move(self, state, action, rng):
        return np.where(action == 1, 0, state | (rng.random(len(state)) < 0.1))

    def pay(self, state, reading, action, t, rng):
        return np.where(action == 1, -2, 1 - 3 * state) + 0.3 * rng.normal(size=len(state))

    def behaviour(self, reading, t, rng):
        return (rng.random(len(reading)) < 0.25) * 1


class YearOfRepairs(Repair):
    length, steps = 52, 5200

    def ends(self, state, action, t, rng):
        return np.full(len(state), t == 51)


class Wear(Idle):
    """Four stages of wear, the last ruinous. A crew repairs on a high reading, and now and then."""

    actions, idle, clear, steps = 2, False, True, 10_000

    def start(self, n, rng):
        return np.zeros(n, int)

    def show(self, state, t, rng):
        return np.array([2.5, 3.2, 4.6, 8])[state] * rng.lognormal(0, 0.2, len(state))

    def move(self, state, action, rng):
        return np.where(
            action == 1, 0, state + (rng.random(len(state)) < np.array([0.07, 0.2, 0.4, 0])[state])
        )

    def pay(self, state, reading, action, t, rng):
        return -np.array([[20, 40, 120, 900], [350, 350, 700, 2500]])[action, state] * rng.uniform(
            0.9, 1.1, len(state)
        )

    def behaviour(self, reading, t, rng):
        return ((reading > 5.5) | (rng.random(len(reading)) < 0.04)) * 1


class LittleWear(Wear):
    length, steps, clear = 30, 300, False


class Odometer(Idle):
    """Cost grows with a counter, which the logger never lets run far."""

    actions, idle, gamma, length, steps = 2, False, 0.99, 100, 8000

    def start(self, n, rng):
        return np.zeros(n)

    def show(self, state, t, rng):
        return state

    def move(self, state, action, rng):
        return np.where(action == 1, 0, state) + rng.uniform(0.5, 1.5, len(state))

    def pay(self, state, reading, action, t, rng):
        return np.where(action == 1, -10, -0.002 * state)

    def behaviour(self, reading, t, rng):
        return (rng.random(len(reading)) < np.clip(reading - 40, 0, None) / 1000) * 1


class ManyIdle(Idle):
    actions = 12


class HeavyTails(Idle):
    def pay(self, state, reading, action, t, rng):
        return state - rng.lognormal(0, 1.5, len(state))


class Sites(Idle):
    """Each episode has a level of its own, which no reading shows."""

    def start(self, n, rng):
        self.level = rng.normal(size=n)
        return super().start(n, rng)

    def pay(self, state, reading, action, t, rng):
        return self.level + state + rng.normal(size=len(state))


class Seasons(Year):
    """Episodes end after 40 to 60 steps."""

    length = 60

    def ends(self, state, action, t, rng):
        return (t >= 39) & (rng.random(len(state)) < 1 / max(1, 60 - t))


class Hunches(Idle):
    """The logger goes by the last reward, which shows the state."""

    def pay(self, state, reading, action, t, rng):
        self.paid = 2 * state + 0.3 * rng.normal(size=len(state))
        return self.paid

    def behaviour(self, reading, t, rng):
        at_random = rng.integers(3, size=len(reading))
        return np.where(rng.random(len(reading)) < 0.7, self.paid > 1, at_random) if t else at_random


class Memo(Rulebook):
    """The right answer is to the reading before the last."""

    def show(self, state, t, rng):
        self.before, self.last = self.last if t else 0 * state, super().show(state, t, rng)
        return self.last

    def pay(self, state, reading, action, t, rng):
        return super().pay(state, self.before, action, t, rng)

    def behaviour(self, reading, t, rng):
        return self.before


class Mortal(Repair):
    """A broken machine may be lost for good."""

    length, steps = 200, 6000

    def ends(self, state, action, t, rng):
        return rng.random(len(state)) < np.where(state & (action == 0), 0.2, 0.005)

    def pay(self, state, reading, action, t, rng):
        return np.where(action == 1, -2, 1) + 0.3 * rng.normal(size=len(state))


class Quitting(Idle):
    """The last action pays, and ends the episode. The log does not flag that."""

    idle, warn, flags_ends = False, ("no end flag",), False

    def pay(self, state, reading, action, t, rng):
        return np.where(action == 2, 3, 1) + 0.3 * rng.normal(size=len(state))

    def ends(self, state, action, t, rng):
        return action == 2

    def behaviour(self, reading, t, rng):
        return rng.choice(3, len(reading), p=[0.47, 0.47, 0.06])


class NoOdometer(Odometer):
    """Nothing shows the counter, and the crew replaces in one step of fifty."""

    def show(self, state, t, rng):
        return rng.integers(2, size=len(state))

    def pay(self, state, reading, action, t, rng):
        return super().pay(1.5 * state, reading, action, t, rng) + 0.1 * rng.normal(size=len(state))

    def behaviour(self, reading, t, rng):
        return (rng.random(len(reading)) < 0.02) * 1


class Fatigue(NoOdometer):
    """All is well for longer than the crew ever waits."""

    gamma = 0.97

    def pay(self, state, reading, action, t, rng):
        return np.where(action == 1, -1, 1 - 20 * (state > 55)) + 0.3 * rng.normal(size=len(state))

    def behaviour(self, reading, t, rng):
        return (rng.random(len(reading)) < 0.2) * 1


class ExploredWear(Wear):
    def behaviour(self, reading, t, rng):
        return (rng.random(len(reading)) < np.where(reading > 5.5, 0.7, 0.15)) * 1


FIRST = [Idle, Year, Ageing, Disasters, Drift, Rulebook, Repair, YearOfRepairs, Wear, LittleWear, Odometer]
MORE = [
    ManyIdle,
    HeavyTails,
    Sites,
    Seasons,
    Hunches,
    Memo,
    Mortal,
    Quitting,
    NoOdometer,
    Fatigue,
    ExploredWear,
]


def play(world, choose, episodes, length, rng):
    """A row for each step. choose(readings, t, rng) gives the actions."""
    state, live, rows = world.start(episodes, rng), np.ones(episodes, bool), []
    for t in range(length):
        reading = world.show(state, t, rng)
        action = choose(reading, t, rng)
        paid, end = world.pay(state, reading, action, t, rng), world.ends(state, action, t, rng)
        step = {"episode": np.arange(episodes), "step": t, "observation": reading, "action": action}
        rows.append(pd.DataFrame(step | {"reward": paid, "terminated": end & world.flags_ends})[live])
        live, state = live & ~end, world.move(state, action, rng)
        if not live.any():
            break
    return pd.concat(rows).sort_values(["episode", "step"])


def log_of(world, seed):
    rng = np.random.default_rng(seed)
    size = len(play(world, world.behaviour, 200, world.length, rng)) / 200
    rows = play(world, world.behaviour, round(world.steps / size), world.length, rng)
    return torchwfa.read_log(rows, bins=["observation"] if rows.observation.dtype.kind == "f" else None)


def worth(world, choose, episodes=1000):
    """The mean discounted return, and its standard error."""
    rows = play(world, choose, episodes, int(np.log(1e-3) / np.log(world.gamma)), np.random.default_rng(999))
    returns = (rows.reward * world.gamma**rows.step).groupby(rows.episode).sum()
    return returns.mean(), returns.sem()


def driven(agent):
    names, state, action = np.array(agent.actions, int), None, None

    def choose(readings, t, rng):
        nonlocal state, action
        seen = torch.tensor(readings, dtype=torch.float64)
        if not agent.bins:
            seen = torch.from_numpy(pd.Index(agent.observations).get_indexer(readings.astype(str)))
        state = agent.update(state, action, seen) if t else agent.reset(len(seen), seen)
        action = agent.act(state)
        return names[action.numpy()]

    return choose
