"""Rules, from Python and as typed."""

import json
import sys

import logged_worlds as worlds
import numpy as np
import pytest
import torch

import torchwfa
from torchwfa import Rule, cli
from torchwfa.cli.rules import parsed_rule

DATA = torchwfa.Trajectories(
    ["run", "fix it", "look"],
    np.array([[0.5, "hum", "3"], [1.5, "knock", "10"], [2.5, "hum", "3"]], dtype=object),
    [0, 0, 0],
    sensor_names=["Heat (C)", "sound", "gear"],
    bins={"Heat (C)": [1, 2]},
)


def test_a_rule_in_a_simulator_earns_its_closed_form():
    tiger = torchwfa.tiger()
    assert torchwfa.evaluate(Rule("listen"), tiger, episodes=2).mean == pytest.approx(-20, abs=0.01)
    hasty = Rule(lambda reading: "open-right" if reading["observation"] == "tiger-left" else "listen")
    assert torchwfa.evaluate(hasty, tiger, episodes=2, gamma=0).mean == -1


def test_a_rule_is_given_numbers_names_and_none():
    seen = []
    rule = Rule(lambda reading: seen.append(reading) or "run").on(DATA)
    assert isinstance(rule, torchwfa.Policy)
    rule.act(rule.reset(2, torch.tensor([[1, 1, 1], [-1, 0, -1]])))
    assert seen == [
        {"Heat (C)": 1.5, "sound": "knock", "gear": 10},
        {"Heat (C)": None, "sound": "hum", "gear": None},
    ]
    with pytest.raises(ValueError, match=r"rule\.on"):
        Rule("run").reset(1)


@pytest.mark.parametrize(
    ("text", "actions"),
    [
        ("look", ["look"] * 4),
        ("fix it if Heat (C) > 1.2 else run", ["run", "fix it", "fix it", "run"]),
        ("'fix it' if sound == knock else look if Heat (C)<=1 else run", ["look", "fix it", "run", "run"]),
        ("look if gear == 10.0 else run", ["run", "look", "run", "run"]),
    ],
)
def test_a_typed_rule(text, actions):
    rule = parsed_rule(text, DATA).on(DATA)
    state = rule.reset(4, torch.tensor([*DATA.observation.tolist(), [-1] * 3]))
    assert [DATA.actions[action] for action in rule.act(state)] == actions


@pytest.mark.parametrize(
    "text", ["", "run if heat > 5", "run if heat else look", "run if gear > 5,5 else look"]
)
def test_a_mistyped_rule_is_shown_an_example(text):
    with pytest.raises(ValueError, match=r"5\.5"):
        parsed_rule(text, DATA)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("look if sound == knok else run", "'knok', but sound is only ever hum, knock"),
        ("look if sound == knock and gear > 5 else run", "'knock and gear > 5', but sound is only ever"),
        ("look if Heat (C) == high else run", "== needs a number"),
        ("fix if gear > 99 else run", "'fix', but the actions are"),
        ("run if gear > 0 else look if heat > 1 else run", "no sensor heat, only Heat"),
    ],
)
def test_a_branch_that_is_never_taken_is_checked_too(text, message):
    with pytest.raises(ValueError, match=message):
        parsed_rule(text, DATA)


@pytest.mark.usefixtures("hasty")
def test_the_command_judges_a_saved_agent_against_a_rule(tmp_path, monkeypatch, capsys):
    world, rng = worlds.ExploredWear(), np.random.default_rng(1)
    world.steps = 3000
    torchwfa.fit(worlds.log_of(world, 0), max_epochs=0, estimate=False).save(tmp_path / "agent.pt")
    worlds.play(world, world.behaviour, 100, 50, rng).to_csv(tmp_path / "new.csv", index=False)
    words = ["evaluate", tmp_path, "env=log", f"env.path={tmp_path / 'new.csv'}", "--json"]
    monkeypatch.setattr(
        sys, "argv", ["torchwfa", *map(str, words), "--against", "1 if observation > 5.5 else 0"]
    )
    cli.main()
    metrics = json.loads(capsys.readouterr().out)
    assert metrics["verdict"] == "The policy beats the baseline."
    true = worlds.worth(world, lambda seen, *_: (seen > 5.5) * 1)[0]
    assert metrics["estimate"]["baseline"]["low"] < true < metrics["estimate"]["baseline"]["high"]
