"""Horizons, gamma = 1, masks and rules, against exhaustive search."""

import itertools
import json

import gymnasium
import numpy as np
import pandas as pd
import pytest
import torch
from gymnasium import spaces
from oracles import random_pomdp
from test_exports import runner
from toys import Echo

import torchwfa

QUICK = {"max_epochs": 0}


def searched(pomdp, belief, steps, gamma, allowed=lambda seen: slice(None)):
    """Each action's value, by the whole tree. allowed: from an observation to the actions after it."""
    q = belief @ pomdp.R
    for a, o in itertools.product(*map(range, pomdp.O.shape[1:])) if steps > 1 else ():
        if (mass := (after := belief @ pomdp.T[:, a] * pomdp.O[:, a, o]).sum()) > 0:
            q[a] += gamma * mass * searched(pomdp, after / mass, steps - 1, gamma, allowed)[allowed(o)].max()
    return q


@pytest.mark.parametrize(
    ("seed", "gamma", "ruled"), [(0, 1, False), (1, 0.9, False), (2, 1, True), (3, 1, True)]
)
def test_a_finite_horizon_with_masks_and_rules_is_exhaustive_search(seed, gamma, ruled, tmp_path):
    pomdp, rng = (
        random_pomdp(seed, states=4, actions=3, observations=2, sharpness=3),
        np.random.default_rng(seed),
    )
    rules = ["only 0 or 2 if observation == 1", "never 0 if observation < 1"] * ruled
    allowed = (lambda seen: [[1, 2], [0, 2]][seen]) if ruled else lambda seen: [0, 1, 2]
    torchwfa.solve(pomdp, 1, gamma=gamma, horizon=4, rules=rules).save(tmp_path / "agent.pt")
    agent = torchwfa.load(tmp_path / "agent.pt")
    best = searched(pomdp, pomdp.start, 4, gamma, allowed).max()
    assert agent.bounds == pytest.approx([best] * 2)
    measured = torchwfa.evaluate(agent, pomdp)
    assert measured.mean == pytest.approx(best, abs=4 * measured.stderr + 1e-9)
    torchwfa.export(agent, tmp_path, files=["tracker.json"])
    for _ in range(5):
        episode, belief, free, tracker = agent.episode(), pomdp.start, [0, 1, 2], runner("tracker")(tmp_path)
        exported = tracker.begin([None])
        for left in range(4, 0, -1):
            q, mask = searched(pomdp, belief, left, gamma, allowed), rng.permutation([1, 1, 0])
            assert list(episode.action_values().values()) == pytest.approx(q)
            assert episode.act() == exported == str(max(free, key=q.__getitem__))
            action = int(episode.act(mask))
            assert action == max((a for a in free if mask[a]), key=q.__getitem__)
            belief, free = (
                belief @ pomdp.T[:, action] * pomdp.O[:, action, seen := rng.integers(2)],
                allowed(seen),
            )
            episode.update(action, seen)
            belief, exported = belief / belief.sum(), left > 1 and tracker.step([seen], str(action))
            assert episode.belief() == pytest.approx(belief)
    assert episode.value() == 0
    with pytest.raises(ValueError, match="horizon of 4 steps"):
        episode.act()


def test_a_long_horizon_comes_to_the_endless_optimum():
    assert torchwfa.solve(torchwfa.tiger(), 1, horizon=300).bounds.lower == pytest.approx(19.3714, abs=1e-3)


def test_a_rule_is_planned_with_and_not_only_obeyed(tmp_path):
    """Where the first growl forces a door, it is better never to listen; and exports keep the rule."""
    tiger, rules = torchwfa.tiger(), ["only open-left if observation == tiger-left"]
    agent = torchwfa.solve(tiger, 1, gamma=0.3, rules=rules)
    best = searched(
        tiger,
        tiger.start,
        6,
        0.3,
        lambda seen: [1] if tiger.observations[seen] == "tiger-left" else [0, 1, 2],
    )
    assert agent.bounds.lower == pytest.approx(best.max(), abs=0.1)
    with pytest.warns(UserWarning, match="vectors cannot hold"):
        torchwfa.export(agent, tmp_path)
    for name in ("controller", "tracker"):
        (policy := runner(name)(tmp_path)).begin([None])
        for seen in np.random.default_rng(0).choice(tiger.observations, 30):
            assert policy.step([seen]) == "open-left" or seen != "tiger-left"


def test_gamma_1_where_every_policy_ends_and_where_one_does_not():
    def corridor(slip):
        T = np.zeros((3, 2, 3))
        T[2, :, 2], T[[0, 1], 0, [1, 2]], T[[0, 1], 0, [0, 1]] = 1, 0.5, 0.5
        T[[0, 1], 1, [0, 1]], T[:2, 1, 2] = 1 - slip, slip
        return torchwfa.POMDP(
            [1, 0, 0], T, np.ones((3, 2, 1)), [[-1, -3], [-1, -3], [0, 0]], actions=["walk", "wait"]
        )

    agent = torchwfa.solve(corridor(0.01), 1, gamma=1)
    assert agent.bounds == pytest.approx([-4, -4], abs=1e-3)
    assert torchwfa.evaluate(agent, corridor(0.01), episodes=10).mean == pytest.approx(-4, abs=1e-3)
    with pytest.raises(ValueError, match="keeps to 'wait' may never end"):
        torchwfa.solve(corridor(0), 1, gamma=1)
    with pytest.raises(ValueError, match="no episode of this log is marked as terminated"):
        torchwfa.fit(torchwfa.sample(torchwfa.tiger(), 300), gamma=1)


def test_an_undiscounted_fit_and_its_estimate():
    agent = torchwfa.fit(torchwfa.sample(Echo, 2000), gamma=1, **QUICK)
    measured = torchwfa.evaluate(agent, Echo, episodes=50)
    assert (measured.mean, measured.rates) == (1, (0.25, 0.25))
    assert agent.estimate.low <= 1 <= agent.estimate.high
    assert agent.estimate.established
    assert agent.estimate.logger.value == pytest.approx(0.5, abs=0.06)


def test_a_fit_with_a_horizon_is_judged_over_that_horizon(tiger_data, tmp_path):
    tiger, agent = torchwfa.tiger(), torchwfa.fit(tiger_data, gamma=1, horizon=6, **QUICK)
    best, estimate = searched(tiger, tiger.start, 6, 1).max(), agent.estimate
    assert torchwfa.evaluate(agent, tiger).mean == pytest.approx(best, abs=0.5)
    assert best - 6 < estimate.low <= best <= estimate.high < best + 6
    assert estimate.logger.low <= 6 * tiger.R.mean() <= estimate.logger.high
    assert estimate.logger_rates.reward == pytest.approx(tiger.R.mean(), rel=0.1)
    torchwfa.write_report(agent, tmp_path / "page.html", data=tiger_data)
    assert "through a fault" not in (tmp_path / "page.html").read_text()


class Shop(gymnasium.Env):
    """The dearest of three goods pays most, but each is in stock only half the time. Wrapping pays 1 more."""

    observation_space = spaces.Discrete(1)

    def __init__(self, kind="info"):
        self.kind, self.action_space = (
            kind,
            spaces.MultiDiscrete([3, 2]) if kind == "parts" else spaces.Discrete(3),
        )
        if kind != "info":
            self.action_masks = lambda: np.append(self.stock, [True, True] * (kind == "parts"))

    def stocked(self):
        self.stock = np.append(True, self.np_random.random(2) < 0.5)
        return {"action_mask": self.stock.astype(np.int8)} if self.kind == "info" else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, self.stocked()

    def step(self, action):
        assert action in self.action_space
        assert self.stock[np.ravel(action)[0]]
        return 0, float(np.sum(action)), False, False, self.stocked()


@pytest.mark.parametrize("kind", ["info", "method", "parts"])
def test_gymnasiums_masks_are_kept_while_learning_and_evaluating(kind, hasty):
    agent = torchwfa.learn(lambda: Shop(kind), 1000, gamma=1, horizon=5, rounds=2, copies=8)
    measured = torchwfa.evaluate(agent, lambda: Shop(kind), episodes=300)
    assert measured.mean == pytest.approx(5 * (1.25 + (kind == "parts")), abs=4 * measured.stderr)
    if kind == "parts":
        (episode := agent.episode(0)).update(np.array([1, 0]), 0)
        assert episode.act() == "2,1"


def test_exploration_keeps_to_the_rules(hasty):
    class Strict(Echo):
        def step(self, action):
            assert self.time > 0 or self.cue == 0 or action == 0
            return super().step(action)

    agent = torchwfa.learn(Strict, 2000, rules="never 1 if observation == 1", rounds=2)
    assert torchwfa.evaluate(agent, Strict, episodes=20).mean == pytest.approx(0.95**3)


@pytest.mark.parametrize("written", ["|".join, ", ".join, "flags", list])
def test_a_logs_column_of_allowed_actions(written):
    goods, stock = np.array(["big cake", "bun", "pie"]), np.array([[1, 1, 0], [0, 1, 1], [0, 1, 0]], bool)
    cells = [str(own * 1) if written == "flags" else written(goods[own].tolist()) for own in stock]
    log = pd.DataFrame({"observation": 0, "action": ["big cake", "pie", "bun"], "reward": 0, "Stock": cells})
    assert (torchwfa.read_log(log, allowed="Stock").allowed == stock).all()
    with pytest.raises(ValueError, match=r"row 2: stock .* leaves out the action"):
        torchwfa.read_log(log.assign(action=["bun", "pie", "big cake"]), allowed="Stock")


def test_the_estimate_respects_a_logs_masks():
    agent = torchwfa.fit(torchwfa.sample(Shop, 10_000, episode_length=5), gamma=0.5, **QUICK)
    assert 2.2 < agent.estimate.low <= 2 * 1.25 <= agent.estimate.high < 2.7


def test_an_action_in_several_columns():
    log = pd.DataFrame({"observation": 0, "Speed": ["slow", "fast", "fast"], "Valve": [1, 0, 1], "reward": 0})
    data = torchwfa.read_log(log, action=["Speed", "Valve"])
    assert [data.actions[action] for action in data.action] == ["slow,1", "fast,0", "fast,1"]
    with pytest.raises(ValueError, match="row 1: the empty valve is only part"):
        torchwfa.read_log(log.assign(Valve=[1, None, 1]), action=["Speed", "Valve"])


@pytest.mark.filterwarnings("ignore:a reading of")
def test_a_rule_on_a_raw_reading_holds_exactly_at_its_threshold(tmp_path):
    rng = np.random.default_rng(0)
    action, heat = rng.integers(2, size=1000), rng.uniform(0, 10, 1000)
    log = pd.DataFrame({"Heat": heat, "action": np.array(["run", "stop"])[action], "reward": 1 - action})
    agent = torchwfa.fit(
        torchwfa.read_log(log, observation="Heat"), 0.5, rules="only stop if Heat > 7.1", **QUICK
    )
    assert agent.estimate.low <= 2 * 0.71 <= agent.estimate.high + 0.3
    torchwfa.export(agent, tmp_path, files=["controller.json", "tracker.json"])
    for reading, wanted in ((7.1, "run"), (7.100001, "stop"), (1e9, "stop"), (None, "run")):
        assert agent.episode(reading).act() == wanted
        assert {runner(name)(tmp_path).begin([reading]) for name in ("controller", "tracker")} == {wanted}
    assert agent.act(agent.reset(2, torch.tensor([7.1, 7.100001]))).tolist() == [0, 1]
    assert "over 7.1 to" in json.dumps(agent.observations)
    with pytest.raises(ValueError, match="only what the agent's rules forbid"):
        agent.episode(9).act(allowed=["run"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rules": ["only listen", "never listen if observation == tiger-left"]}, "contradict.*only listen"),
        ({"rules": "only hide if observation == tiger-left"}, "has 'hide', but the actions"),
        ({"rules": "never listen if observation == tiger"}, "only ever tiger-left"),
        ({"rules": "never listen if growl > 3"}, "no sensor growl"),
        ({"rules": "never listen if observation > 3"}, "reads words"),
        ({"rules": "listen above 7"}, "a rule is like"),
        ({"rules": [3]}, "must be texts"),
        ({"horizon": 0}, "horizon"),
        ({"horizon": 10**6}, "past the limit"),
        ({"gamma": 1}, "may never end"),
        ({"horizon": 3, "planner": "greedy"}, "greedy planner"),
    ],
)
def test_a_bad_objective_names_its_cause(options, message):
    with pytest.raises(ValueError, match=message):
        torchwfa.solve(torchwfa.tiger(), 0.1, **options)


@pytest.mark.parametrize(
    ("mask", "message"),
    [([[1, 0, 0], [0, 0, 0]], "no action in episode 1"), ([1, 0], "shape"), ([2, 0, 1], "true where")],
)
def test_a_bad_mask_names_its_cause(tiger_agent, mask, message):
    with pytest.raises(ValueError, match=message):
        tiger_agent.act(tiger_agent.reset(2), torch.tensor(mask))
