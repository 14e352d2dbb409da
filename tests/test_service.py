"""Renewal, forecasts, decoding, a fleet's advice, and change."""

import itertools

import numpy as np
import pandas as pd
import pytest
import torch
from browser import BROWSER, random_histories, typed_in
from oracles import random_pomdp

import torchwfa

pytestmark = pytest.mark.filterwarnings("ignore:a reading of")

STAGES, WEAR, GAMMA = ["new", "worn", "bad"], 0.2, 0.9
OPTIONS = {"episode": "Unit", "step": "Day", "observation": "Look", "cost": "Cost EUR"}


def lives(count, seed=0, pulled=0.0):
    """Each stage is seen, and passes with chance 0.2. Running in the last may fail, which costs 10."""
    rng, rows = np.random.default_rng(seed), []
    for unit in range(count):
        stage = 0
        for day in itertools.count():
            if rng.random() < pulled:
                rows.append((f"U{unit}", day, STAGES[stage], "swap", 1, False))
                break
            after = stage + (rng.random() < WEAR)
            rows.append((f"U{unit}", day, STAGES[stage], "run", 10 * (after == 3), after == 3))
            if (stage := after) == 3:
                break
    return pd.DataFrame(rows, columns=["Unit", "Day", "Look", "action", "Cost EUR", "terminated"])


def line(swaps_at, swap=-1.0, failure=-10.0):
    """The closed form for an endless line of units. None never swaps."""
    stage = GAMMA * WEAR / (1 - GAMMA * (1 - WEAR))
    if swaps_at is None:
        return failure * stage**3 / GAMMA / (1 - stage**3)
    return swap * stage**swaps_at / (1 - GAMMA * stage**swaps_at)


@pytest.fixture(scope="module")
def log():
    return torchwfa.read_log(lives(300), **OPTIONS)


@pytest.fixture(scope="module")
def agent(log):
    return torchwfa.fit(log, GAMMA, renewal={"swap": -1}, max_epochs=0)


def holds(interval, value):
    return interval.low <= value <= interval.high and interval.value == pytest.approx(value, rel=0.15)


def test_lives_that_all_failed_give_a_policy_of_replacement_and_its_worth(agent, tmp_path):
    agent.save(tmp_path / "agent.pt")
    agent = torchwfa.load(tmp_path / "agent.pt")
    assert [agent.episode(stage, midway=True).act() for stage in STAGES] == ["run", "run", "swap"]
    assert agent.episode("new").value() == pytest.approx(line(2), rel=0.1)
    estimate = agent.estimate
    assert (holds(estimate, line(2)), holds(estimate.logger, line(None)), estimate.established) == (True,) * 3
    assert estimate.rates == pytest.approx([-1 / 11, 0], rel=0.1)
    assert estimate.logger_rates == pytest.approx([-10 / 15, 1 / 15], rel=0.1)
    (episode := agent.episode("bad", midway=True)).update("swap", "new")
    assert episode.value() == pytest.approx(agent.episode("new").value(), rel=1e-3)


def test_rules_are_judged_on_lives_that_were_cut_short_or_replaced(agent):
    log = lives(600, seed=1, pulled=0.03)
    data = torchwfa.read_log(log[log.Day < 12], **OPTIONS)
    early = torchwfa.Rule(lambda reading: "run" if reading["Look"] == "new" else "swap")
    estimate = torchwfa.estimate(agent, data, against=early)
    assert (holds(estimate, line(2)), holds(estimate.baseline, line(1)), estimate.established) == (True,) * 3
    assert holds(torchwfa.estimate(torchwfa.Rule("run"), data, GAMMA, renewal={"swap": -1}), line(None))


def test_a_log_that_always_replaces_in_time_cannot_judge_running_on():
    log = lives(100).query("Look != 'bad'")
    log.loc[log.Unit != log.Unit.shift(-1), ["Look", "action"]] = "bad", "swap"
    estimate = torchwfa.estimate(
        torchwfa.Rule("run"), torchwfa.read_log(log, **OPTIONS), GAMMA, renewal={"swap": -1}
    )
    assert not estimate.usable
    assert "where the log renewed them" in estimate.warnings[0]


def test_a_line_of_units_in_a_simulator(agent):
    import gymnasium

    class Unit(gymnasium.Env):
        observation_space, action_space = gymnasium.spaces.Discrete(3), gymnasium.spaces.Discrete(1)

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.stage = 0
            return 0, {}

        def step(self, action):
            self.stage += int(self.np_random.random() < WEAR)
            return min(self.stage, 2), -10.0 * (self.stage == 3), self.stage == 3, False, {}

    own = torchwfa.fit(torchwfa.sample(Unit, 2000), GAMMA, renewal={"swap": -1}, max_epochs=0, estimate=False)
    measured = torchwfa.evaluate(own, Unit, episodes=600)
    assert measured.mean == pytest.approx(line(2), abs=4 * measured.stderr)
    assert measured.rates == pytest.approx([-1 / 11, 0], rel=0.1)


def test_a_forecast_and_a_remaining_life_are_the_closed_forms(agent):
    episode = agent.episode("bad", midway=True)
    ahead = episode.forecast("run", steps=8)
    assert ahead.survival.tolist() == pytest.approx(0.8 ** np.arange(1, 9), abs=0.04)
    assert ahead.reward.tolist() == pytest.approx(-2 * 0.8 ** np.arange(8), rel=0.15)
    assert ahead["Look=bad"].min() > 0.98
    survival, life = episode.forecast("run", steps=300).survival, episode.remaining_life()
    assert life == pytest.approx([survival.sum(), (survival > 0.95).sum(), (survival > 0.05).sum()])
    assert life.mean == pytest.approx(4, rel=0.15)
    assert episode.forecast(["swap", "run"])["Look=new"].tolist() == pytest.approx([1, 0.8], abs=0.06)
    with pytest.raises(ValueError, match="do not end under 'listen'"):
        torchwfa.solve(torchwfa.tiger(), 0.1).episode().remaining_life()


def test_decoding_is_the_sum_and_the_best_over_every_path():
    pomdp = random_pomdp(1, states=3, actions=2, observations=3, sharpness=2)
    data = torchwfa.sample(pomdp, 12, episode_length=4)
    frame = torchwfa.decode(torchwfa.solve(pomdp, 0.01), data)
    for (_, rows), actions, seen in zip(
        frame.groupby("episode"), data.action.reshape(3, 4), data.observation.reshape(3, 4), strict=True
    ):
        paths = np.array(list(itertools.product(range(3), repeat=5)))
        steps = pomdp.T[paths[:, :-1], actions, paths[:, 1:]] * pomdp.O[paths[:, 1:], actions, seen]
        weights = pomdp.start[paths[:, 0]] * steps.prod(axis=1)
        assert rows.state.tolist() == paths[weights.argmax(), :4].tolist()
        smoothed = np.einsum("p,pts->ts", weights / weights.sum(), np.eye(3)[paths[:, :4]])
        assert rows[["p0", "p1", "p2"]].to_numpy() == pytest.approx(smoothed)


def test_decoded_rows_join_their_table(agent):
    log = lives(20).sample(frac=1, random_state=0)
    joined = log.join(torchwfa.decode(agent, torchwfa.read_log(log, **OPTIONS)).state)
    assert joined.groupby("state").Look.nunique().max() == 1


def test_a_fleet_is_advised_as_each_episode_would_be_and_a_bad_row_costs_only_its_unit(
    agent, command, tmp_path, capsys
):
    looks = {
        "=1+1": ["new", "worn"],
        "b": ["bad"],
        "c": ["new", "wron"],
        "d": ["worn", None],
        "e": ["new", "new"],
    }
    rows = [(unit, day * (unit != "e"), look) for unit, own in looks.items() for day, look in enumerate(own)]
    table = pd.DataFrame(rows, columns=["Unit", "Day", "Look"])[::-1]
    with pytest.warns(UserWarning, match="2 of 5 units have no advice"):
        advice = torchwfa.advise(agent, table, within=3)
    assert advice.action.tolist() == ["run", "swap", "", "run", ""]
    assert "row 4: look 'wron' is none of the logged" in advice.note["c"]
    assert "occurs twice" in advice.note["e"]
    (episode := agent.episode("worn", midway=True)).update("run", None)
    values, risk = episode.action_values(), 1 - episode.forecast("run", 3).survival[3]
    wanted = values["run"] - values["swap"], risk, *episode.remaining_life()
    assert advice.loc["d", "margin":"life_high"].tolist() == pytest.approx(wanted)
    agent.save(tmp_path / "agent.pt")
    table.to_csv("today.csv", index=False, sep=";")
    with pytest.warns(UserWarning, match="no advice"):
        command("advise", "agent.pt", "today.csv")
    assert capsys.readouterr().out.splitlines()[1].startswith(" =1+1,run,")


def test_a_large_batch_looks_ahead_with_fewer_vectors_and_all_but_the_same_values():
    agent = torchwfa.solve(random_pomdp(3, states=6, actions=3, observations=3, sharpness=3), 0.3)
    beliefs = torch.distributions.Dirichlet(torch.ones(6).double()).sample([2000])
    assert len(agent._vectors) > 100
    assert torch.allclose(agent.action_values(beliefs)[:100], agent.action_values(beliefs[:100]), atol=0.01)


def test_other_costs_and_another_discount_need_no_refitting(agent, log):
    cheap = torchwfa.replan(agent, log, scale={"run": 0.05})
    assert cheap.episode("bad", midway=True).act() == "run"
    assert holds(cheap.estimate, line(None, failure=-0.5))
    back = torchwfa.replan(cheap, ending=-9.5, renewal={"swap": -2})
    assert (back.estimate, back.renewal) == (None, {"swap": -2})
    assert back.episode("new").value() == pytest.approx(line(2, swap=-2), rel=0.1)
    assert holds(torchwfa.estimate(back, log).logger, line(None))
    once = torchwfa.replan(agent, gamma=1, renewal=None)
    assert once.episode("new").value() == pytest.approx(-10, rel=0.02)
    with pytest.raises(ValueError, match="no action 'swap' to reprice"):
        torchwfa.replan(agent, add={"swap": 1})
    with pytest.raises(ValueError, match="never ends"):
        torchwfa.replan(agent, gamma=1)


def test_a_known_model_is_planned_again_as_it_would_be_solved(tiger_agent):
    tiger = torchwfa.tiger()
    dearer = torchwfa.POMDP(tiger.start, tiger.T, tiger.O, tiger.R - [2, 0, 0])
    wanted = torchwfa.solve(dearer, gamma=0.9).bounds.lower
    assert torchwfa.replan(tiger_agent, gamma=0.9, add={"listen": -2}).episode().value() == pytest.approx(
        wanted, abs=0.01
    )


def test_refitting_keeps_the_objective_and_learns_what_is_new(agent):
    later = lives(150, seed=2).assign(Unit=lambda log: "V" + log.Unit)
    later["Look"] = later.Look.mask(later.Look.eq("bad") & (later.Day % 2 == 0), "cracked")
    new = torchwfa.refit(agent, torchwfa.read_log(pd.concat([lives(300), later]), **OPTIONS))
    (episode := new.episode("worn", midway=True)).update("run", "cracked")
    assert (episode.act(), new.renewal, holds(new.estimate, line(2))) == ("swap", agent.renewal, True)
    with pytest.raises(ValueError, match="which this log lacks"):
        torchwfa.refit(
            agent, torchwfa.read_log(lives(9).assign(a=1, b=2), **OPTIONS | {"observation": ["a", "b"]})
        )


@pytest.mark.skipif(BROWSER is None, reason="needs Chromium")
def test_the_page_answers_as_the_agent_does_and_what_is_typed_stays_text(tmp_path):
    from test_gauges import pumps, quick_fit, read

    data = read(pumps(40))
    agent = quick_fit(data, sees_rewards=True, horizon=6, rules="never run if hum > 1")
    torchwfa.write_report(agent, tmp_path / "page.html")
    histories, answers = random_histories(agent, data, 150, np.random.default_rng(0))
    bad = {"midway": False, "steps": [[None, "<img src=x>", "", "", "", ""]]}
    found = typed_in(tmp_path / "page.html", [*histories, bad])
    assert found["answers"] == [*answers, "Enter the first readings."]
    assert ("got “<img src=x>”" in found["remark"], found["images"]) == (True, 0)


def test_a_shifted_sensor_is_flagged_and_named():
    from test_gauges import pumps, quick_fit, read

    agent, table = quick_fit(read(pumps(60, 60))), pumps(40, 50, seed=1)
    assert torchwfa.advise(agent, table).unusual.mean() <= 0.05
    advice = torchwfa.advise(agent, table.assign(hum=table.hum + 1))
    assert advice.note.str.startswith("hum is unusual").mean() >= 0.9


@pytest.mark.parametrize(
    ("cell", "action"), [("run", "swap"), ("1", "swap"), ("1 0", "run"), ("swap", "swap")]
)
def test_a_fleets_mask_bars_a_renewal_only_if_it_knows_of_one(agent, cell, action):
    table = pd.DataFrame({"Unit": ["a"], "Day": 0, "Look": "bad", "Free": cell})
    assert torchwfa.advise(agent, table, allowed="Free").action.tolist() == [action]


@pytest.mark.usefixtures("hasty")
def test_a_codebook_beside_words_is_judged_again_with_a_renewal_a_rule_and_masks():
    from test_gauges import pumps, quick_fit, read

    log = pumps(80).assign(terminated=lambda own: own.index % 30 == 29)
    data = read(log.assign(Free=log.action.where(log.index % 3 == 0)), allowed="Free")
    agent = quick_fit(data, model="codebook", rules="only ease if lamp == red", estimate=True)
    renewing = torchwfa.replan(agent, data, renewal={"swap": -100})
    assert renewing.estimate.value == pytest.approx(agent.estimate.value, rel=0.1)


def test_a_unit_with_one_row_has_advice_but_no_surprise(agent):
    table = pd.DataFrame({"Unit": ["a"], "Day": 0, "Look": "bad"})
    advice = torchwfa.advise(agent, table)
    assert (advice.action.tolist(), advice.unusual.tolist()) == (["swap"], [False])
    assert advice.surprise.isna().all()
