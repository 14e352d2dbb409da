"""report.html: its figures against closed forms, and the page itself in a browser."""

import html
import re
from html.parser import HTMLParser
from unittest import mock

import numpy as np
import pytest
import torch
from browser import BROWSER, in_a_browser
from oracles import TIGER_OPTIMUM, random_pomdp

import torchwfa
from torchwfa import write_report
from torchwfa.data.encoding import encode
from torchwfa.planning.graphs.outline import agreement, outline_of
from torchwfa.planning.graphs.rollouts import Rollouts
from torchwfa.policies.estimate import Coverage, Estimate, Interval
from torchwfa.report import held_out, page
from torchwfa.report.summary import worth_rows
from torchwfa.report.verdict import judged, verdict
from torchwfa.report.words import Units, readings_text

ACTIONS = ["<script>document.title='run'</script>", 'a"b', "=1+1 " + "WIDE_WORDS_" * 30]
READINGS = ["</svg><img src=x onerror=alert(1)>", "&amp; \u202e" + "long " * 100]
PROBE = """
const box = element => element.getBoundingClientRect(), words = texts => texts.map(text => text.textContent);
const meet = (a, b) => a.left < b.right && b.left < a.right && a.top + 3 < b.bottom && b.top + 3 < a.bottom;
const within = (a, b) => a.left > b.left - 1 && a.right < b.right + 1 && a.bottom < b.bottom + 1;
const room = text => text.closest(".node")?.querySelector(".body") ?? text.closest("svg");
function measured({ contentDocument: page }) {
  const texts = [...page.querySelectorAll("svg text")];
  return {
    title: page.title,
    nodes: page.querySelectorAll(".node").length,
    verdictInView: box(page.querySelector("h1")).bottom < 200,
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    scrolls: [...page.querySelectorAll(".scroll")].filter(e => e.scrollWidth > e.clientWidth + 1).length,
    tiny: words(texts.filter(text => box(text).height < 9)),
    outside: words(texts.filter(text => !within(box(text), box(room(text))))),
    collide: words(texts.filter(a => texts.some(b => a !== b && meet(box(a), box(b))))),
  };
}
onload = () => document.body.append(JSON.stringify([...document.querySelectorAll("iframe")].map(measured)));
"""


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text, self.links = set(), "", []
        self.feed(
            re.sub("<style>.*</style>|<script.*?</script>", "", path.read_text("utf-8"), flags=re.DOTALL)
        )

    def handle_starttag(self, name, attributes):
        self.tags.add(name)
        self.links += [value for key, value in attributes if key in ("src", "href")]

    def handle_data(self, data):
        self.text += data + "|"


def estimate_with(gain, warnings=()):
    coverage = Coverage([[5.0, 50.0, 50.0]] * 2, [[0.4, 0.05, 0.05]] * 2, [[False, True, True]] * 2)
    return Estimate(
        -40, -50, -30, Interval(-100, -110, -90), Interval(*gain), coverage, ("an assumption",), warnings
    )


@pytest.fixture(scope="module")
def odd_page(tiger_data, tmp_path_factory):
    """Tiger, by names that are markup, quoted, or far too long."""
    data = torchwfa.Trajectories(
        tiger_data.action, tiger_data.observation, tiger_data.reward, lengths=tiger_data.lengths,
        action_names=ACTIONS, observation_names=READINGS,
    )  # fmt: skip
    agent, path = (
        torchwfa.fit(data, max_epochs=0, estimate=False),
        tmp_path_factory.mktemp("page") / "report.html",
    )
    agent.estimate = estimate_with((60, 45, 75), ("mind <b>this</b>",))
    write_report(agent, path, data=data, title="</title><i>")
    return path


def test_the_page_has_the_verdict_first_and_names_as_text(odd_page):
    own = Page(odd_page)
    assert own.text.lstrip("\n|").startswith("</title><i>|The policy beats the decisions in the log.")
    for text in (*ACTIONS[:2], READINGS[0], "mind <b>this</b>", "−50 to −30", "80% of its steps", "Hankel"):
        assert text in own.text
    assert own.text.count("cannot be shown") == 1  # fine-tuning's curve
    assert not own.tags & {"img", "iframe"}
    assert odd_page.read_text("utf-8").count("<script") == 2  # the agent's numbers, and our own code
    plain = re.sub(
        r"<script.*?</script>|<details class=.specialists.*", "", odd_page.read_text("utf-8"), flags=re.S
    )
    assert not re.search("logger|Hankel|epoch", plain, flags=re.I)
    assert all(link.startswith(("#", "data:")) for link in own.links)


@pytest.mark.skipif(BROWSER is None, reason="needs Chromium")
def test_in_a_browser_no_name_runs_and_nothing_overflows_or_collides(odd_page, tmp_path):
    source = html.escape(odd_page.read_text("utf-8"))
    frames = "".join(f'<iframe width={width} height=700 srcdoc="{source}"></iframe>' for width in (375, 1200))
    found = in_a_browser(f"<script>{PROBE}</script>{frames}", tmp_path)
    fine = {"title": "</title><i>", "nodes": 9, "verdictInView": True, "overflow": 0}
    assert found[0].pop("scrolls") == 0
    found[1].pop("scrolls")
    assert found == [fine | {"tiny": [], "outside": [], "collide": []}] * 2


def test_tigers_graph_and_states(tiger_agent, tmp_path):
    write_report(
        tiger_agent, tmp_path / "report.html", evaluation=torchwfa.evaluate(tiger_agent, torchwfa.tiger())
    )
    text = Page(tmp_path / "report.html").text
    for part in (
        "beats acting at random",
        "The graph matches the policy",
        "tiger-left (",
        "|−100|",
        "−606.7",
        "“listen”|",
    ):
        assert part in text
    outline = outline_of(rollouts := Rollouts(tiger_agent))
    assert (len(outline.actions), agreement(outline, rollouts)) == (5, 1)
    assert (outline.value, rollouts.value) == pytest.approx([TIGER_OPTIMUM] * 2, abs=2e-3)


@pytest.mark.parametrize("model", ["tt", "stochastic"])
def test_rules_over_two_sensors_earn_what_is_stated(model):
    """The same process, with its four observations as two readings."""
    pomdp = random_pomdp(5, states=3, actions=3, observations=4, discount=0.7, sharpness=3)
    plain = torchwfa.sample(pomdp, 4000)
    seen = np.column_stack(np.divmod(plain.observation, 2))
    data = torchwfa.Trajectories(plain.action, seen, plain.reward, lengths=plain.lengths)
    agent = torchwfa.fit(data, 0.7, model=model, max_epochs=0, estimate=False)
    outline, own = outline_of(Rollouts(agent)), agent._model
    assert max(len(rule.box) for rule in outline.rules) == 2

    def following(node, readings):
        boxes = (rule for rule in outline.rules if rule.source == node)
        (target,) = (rule.target for rule in boxes if all(mask[readings[j]] for j, mask in rule.box.items()))
        return target

    B = agent.wfa.B.detach().numpy().reshape(3, 2, 2, own.num_states, -1) * 3
    values = np.zeros((len(outline.actions), own.num_states))
    for _ in range(60):
        values = np.array([
            own.rewards[:, a] + 0.7 * sum(B[a][o] @ values[following(n, o)] for o in np.ndindex(2, 2))
            for n, a in enumerate(outline.actions)
        ])  # fmt: skip
    assert outline.value == pytest.approx(own.beta @ values[following(-1, (-1, -1))], rel=1e-4)


def test_rollouts_that_draw_their_readings_agree_with_those_that_list_them(monkeypatch):
    data = torchwfa.sample(torchwfa.with_noise(torchwfa.tiger(), 2), 10_000)
    for model in ("tt", "stochastic"):
        agent = torchwfa.fit(data, model=model, num_states=2, max_epochs=0, estimate=False)
        listed = Rollouts(agent).reckoned(agent._vectors.numpy(), agent._vector_actions.numpy())[1]
        assert listed > 0  # so the policy heeds its readings: to listen for ever earns -20
        with monkeypatch.context() as patch:
            patch.setattr("torchwfa.planning.graphs.rollouts._MOST_LISTED", 0)
            stderr, drawn = Rollouts(agent).reckoned(agent._vectors.numpy(), agent._vector_actions.numpy())
        assert drawn == pytest.approx(listed, abs=4 * stderr)
        assert 0 < stderr < 0.5


def test_the_true_model_predicts_held_out_steps_as_theory_says(tiger_agent):
    """A tiger that never moves is heard on its side 85% of the time, and on either side half of the time."""
    rng = np.random.default_rng(0)
    heard = rng.integers(2, size=(100, 1)) ^ (rng.random((100, 100)) < 0.15)
    actions = np.tile([0] * 98 + [1, 2], (100, 1))
    alphabet, strings = encode(torchwfa.Trajectories(actions, heard, np.full((100, 100), -1.0)))
    steps = held_out.replay(tiger_agent, alphabet, strings, 10_000)
    ((model, plain),) = held_out.reading_scores(tiger_agent, steps, alphabet, strings).values()
    # Finding the side costs one bit in each episode.
    assert (model, plain) == pytest.approx(((0.85**0.85 * 0.15**0.15) ** 0.98 * 0.5**0.03, 0.5), abs=0.01)


@pytest.mark.parametrize(
    ("metrics", "gain", "tone", "words"),
    [
        ({}, (60, 45, 75), "good", "cost is probably 30 to 50"),
        ({}, (60, -1, 121), "unsure", "does not show"),
        ({}, (-60, -75, -45), "bad", "Do not switch"),
        ({"model_value": 1e9}, None, "unsure", "not been judged"),
        ({"return_mean": -9, "return_stderr": 1, "random_return": -5}, (60, 45, 75), "bad", "costs 9"),
        ({"return_mean": -4, "return_stderr": 1, "random_return": -5}, None, "unsure", "not clearly"),
    ],
)
def test_verdicts(metrics, gain, tone, words):
    own = verdict(metrics, gain and estimate_with(gain), Units(costs=True))
    assert own.tone == tone
    assert words in own.headline + own.detail


def test_neighbouring_bins_read_as_one_range():
    names = torchwfa.Trajectories([0], [0.5], [0], bins=[0, 1.5, 2, 3])._names
    assert readings_text(names, 0, np.array([1, 1, 0, 1, 1, 1], bool)) == "below 1.5, 2 or more or missing"
    assert readings_text(names, 0, np.array([0, 1, 1, 0, 0, 0], bool)) == "0 to 2"


def test_a_part_that_fails_leaves_the_rest(tiger_agent, tmp_path, monkeypatch):
    monkeypatch.setattr(page, "policy", mock.Mock(side_effect=IndexError("oops")))
    with pytest.warns(UserWarning, match="oops"):
        write_report(tiger_agent, tmp_path / "report.html")
    assert "2 hidden states" in Page(tmp_path / "report.html").text


def test_the_page_leaves_the_callers_random_numbers_alone_and_refuses_other_data(
    tiger_agent, tiger_data, tmp_path
):
    before = torch.get_rng_state()
    write_report(tiger_agent, tmp_path / "report.html", data=tiger_data)
    assert torch.get_rng_state().equal(before)
    with pytest.raises(ValueError, match="what fit was given"):
        write_report(tiger_agent, tmp_path / "report.html", data=torchwfa.sample(random_pomdp(0), 100))


def test_a_log_that_cannot_judge_shows_no_return_and_says_why_once(tmp_path):
    data = torchwfa.Trajectories([0] * 12, [0, 1] * 6, [1.0] * 12)
    with pytest.warns(UserWarning, match="only one action"):
        agent = torchwfa.fit(data, max_epochs=0)
    write_report(agent, tmp_path / "report.html", data=data)
    text = Page(tmp_path / "report.html").text
    assert text.count(agent.estimate.warnings[0]) == 1
    assert "opinion" not in text
    assert "says nothing of any other" in text
    assert worth_rows(judged({"model_value": 20}, agent)) == {"Why": agent.estimate.warnings[0]}


@pytest.mark.usefixtures("hasty")
def test_a_states_card_gives_the_chance_that_the_episode_ends(odd_page, tmp_path):
    action = np.tile([0, 0, 1, 1], 200)  # every other 1 is an episode's last
    data = torchwfa.Trajectories(action, 0 * action, 1.0 + action, lengths=[4] * 200, terminated=[True] * 200)
    write_report(torchwfa.fit(data, num_states=1, max_epochs=20, estimate=False), tmp_path / "report.html")
    assert re.search(
        r"\|Ends\|.*action 0\|1\|(0|<1)%\|.*action 1\|2\|[45]\d%", Page(tmp_path / "report.html").text
    )
    assert "Ends" not in Page(odd_page).text
