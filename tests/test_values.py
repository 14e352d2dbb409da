"""Policies from returns, and the choice among candidates. Each world's best return is known."""

import itertools
import json
import math

import gymnasium
import numpy as np
import pytest
import torch
from test_exports import runner
from torch.testing import assert_close

import torchwfa
from torchwfa import Trajectories
from torchwfa.data.features import Features, Moments
from torchwfa.evaluation.off_policy.least_squares import lstd
from torchwfa.learning.values import training
from torchwfa.learning.values.automaton import ValueAutomaton
from torchwfa.learning.values.returns import lambda_returns
from torchwfa.learning.values.screening import replayed
from torchwfa.learning.values.table import table_of
from torchwfa.spectral.rewards import reward_system

pytestmark = pytest.mark.usefixtures("hasty")

GAMMA, LAG = 0.9, 5
BEST = GAMMA**LAG / (1 - GAMMA)  # of `recall`, where the first few steps pay nothing


def recall(episodes=200, seed=0, scale=1.0, gauge=False, skill=0.0):
    """Name the card of five steps ago: 3⁶ hidden states, or 10 signed ones."""
    rng = np.random.default_rng(seed)
    cards, actions = rng.integers(3, size=(episodes, 41)), rng.integers(3, size=(episodes, 40))
    right = np.roll(cards, LAG, axis=1)[:, :-1]
    actions = np.where(rng.random(actions.shape) < skill * (np.arange(40) >= LAG), right, actions)
    rewards = scale * (actions == right) * (np.arange(40) >= LAG)
    seen, options = cards, {}
    if gauge:
        seen = np.stack([cards, rng.normal(50, 3, cards.shape)], axis=2)
        seen[rng.random(cards.shape) < 0.1, 1] = np.nan
        options = {"sensor_names": ["card", "heat"], "bins": ["heat"], "sees_rewards": True}
    return Trajectories(actions, seen[:, 1:], rewards, first_observations=seen[:, 0], **options)


def share_recalled(agent):
    cards = torch.randint(3, (200, 20))
    state, right = agent.reset(200, cards[:, 0]), []
    for t in range(19):
        action = agent.act(state)
        right += [action == cards[:, t - LAG]] * (t >= LAG)
        state = agent.update(state, action, cards[:, t + 1])
    return torch.stack(right).float().mean().item()


@pytest.fixture(scope="module")
def winner():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("torchwfa.learning.search.ASCENT_STEPS", 15)
        return torchwfa.fit(recall(400), GAMMA, max_epochs=0)


@pytest.fixture
def brief(monkeypatch):
    monkeypatch.setattr(training, "_FEWEST_UPDATES", 3)
    monkeypatch.setattr(training, "_EPOCHS", 0)


def test_lambda_returns_mix_the_n_step_returns():
    reward, value = np.random.default_rng(0).normal(size=(2, 1, 6))
    n_step = [reward[0, :n] @ 0.9 ** np.arange(n) + 0.9**n * value[0, n] for n in range(1, 6)]
    mixed = 0.3 * 0.7 ** np.arange(4) @ n_step[:4] + 0.7**4 * n_step[4]
    returns = lambda_returns(reward, np.full((1, 6), 0.9), value, value, np.full((1, 6), 0.7))
    assert returns[0, 0] == pytest.approx(mixed)


def test_lambda_returns_keep_the_optimal_values_whatever_was_explored():
    pays, actions = np.array([1.0, -3.0, 0.5]), np.random.default_rng(0).integers(3, size=(4, 9))
    best = np.full((4, 9), pays.max() / (1 - 0.9))
    optimal = pays[actions] + 0.9 * best
    returns = lambda_returns(pays[actions], np.full((4, 9), 0.9), best, optimal, np.full((4, 9), 0.7))
    assert returns == pytest.approx(optimal[:, :-1])


def test_the_spectral_start_holds_just_the_past_that_pays():
    data = recall(500)
    features = Features.fit(data)
    moments = Moments.of(data, features)
    A, C, offset = reward_system(moments, features, torch.Generator())
    assert 2 * (LAG + 1) <= len(A) <= 3 * (LAG + 1)
    x, h, states = features.dense(*map(torch.from_numpy, moments[:2]))[:3000], torch.zeros(len(A)), []
    for step in x:
        states.append(h := h @ A + step @ C + offset)
    known = np.column_stack([torch.stack(states), np.ones(3000)])

    def unexplained(lag):
        card = np.roll(moments.indices[:3000, 0] == 0, lag).astype(float)
        return np.linalg.lstsq(known, card)[1][0] / (3000 * card.var())

    assert unexplained(LAG) < 0.1
    assert unexplained(LAG + 3) > 0.9


def chain(seed, states=6, episodes=300):
    """A fully observed process, its log, and its moves [actions, s, s′] and rewards [s, actions]."""
    rng = np.random.default_rng(0)
    moves, rewards = rng.dirichlet(np.full(states, 2 / states), (2, states)), rng.normal(size=(states, 2))
    rng = np.random.default_rng(seed)
    action, state = rng.integers(2, size=(episodes, 30)), np.zeros((episodes, 31), int)
    for t in range(30):
        state[:, t + 1] = (moves[action[:, t], state[:, t]].cumsum(axis=1) < rng.random((episodes, 1))).sum(
            axis=1
        )
    paid = rewards[state[:, :-1], action]
    return Trajectories(action, state[:, 1:], paid, first_observations=state[:, 0]), moves, rewards


def exact(moves, rewards, policy):
    states = np.arange(len(rewards))
    return np.linalg.solve(np.eye(len(states)) - 0.9 * moves[policy, states], rewards[states, policy])[0]


def test_the_table_is_the_best_of_every_memoryless_policy():
    data, moves, rewards = chain(1)
    table = table_of(Moments.of(data, Features.fit(data)), 0.9)
    best = max(exact(moves, rewards, list(policy)) for policy in itertools.product(range(2), repeat=6))
    assert exact(
        moves, rewards, table.values[table.rows(np.arange(6)[:, None])].argmax(axis=1)
    ) == pytest.approx(best)


def test_the_least_squares_interval_holds_nine_times_in_ten():
    policy, held, widths = np.array([0, 1, 1, 0, 1, 0]), [], []
    for seed in range(60):
        data, moves, rewards = chain(seed, episodes=100)
        moments = Moments.of(data, Features.fit(data))
        state, opens = moments.indices[:, 0], np.flatnonzero(moments.first)
        valued = lstd(moments, np.eye(6)[state], moments.action == policy[state], opens, 0.9)
        _, low, high = valued.estimate.interval(-math.inf, math.inf, 0)
        held.append(low <= exact(moves, rewards, policy) <= high)
        widths.append(high - low)
    assert np.mean(held) >= 0.85
    assert np.mean(widths) < 1
    assert valued.length == pytest.approx(10, rel=1e-3)


def test_many_observations_that_are_states_get_a_table(tmp_path):
    data, moves, rewards = chain(1, states=150, episodes=600)
    agent = torchwfa.fit(data, 0.9)
    assert (agent.choice.winner, agent.num_states) == ("memoryless", 4)
    policy = agent.act(agent.reset(150, torch.arange(150))).numpy()
    assert agent.estimate.low <= exact(moves, rewards, policy) <= agent.estimate.high
    assert agent.estimate.established
    torchwfa.export(agent, tmp_path, files=["critic.json", "controller.json"])
    for exported in (runner("critic")(tmp_path), runner("controller")(tmp_path)):
        assert [exported.begin([0]), *(exported.step([state]) for state in range(1, 150))] == list(
            map(str, policy)
        )


def test_a_sound_model_is_not_challenged(tiger_data, monkeypatch):
    monkeypatch.setattr(training, "QLearner", None)
    assert torchwfa.fit(tiger_data, max_epochs=0, estimate=False).choice.winner == "model"


def test_the_value_automaton_wins_where_memory_is_a_product_of_facts(winner):
    assert winner.choice.winner == "value"
    assert winner.choice.returns.keys() == {"model", "value", "memoryless", "behaviour"}
    assert share_recalled(winner) > 0.98 > 0.6 > share_recalled(winner._planned)
    for estimate in (winner.estimate, torchwfa.estimate(winner, recall(seed=1))):
        assert estimate.low <= BEST <= estimate.high
        assert estimate.logger.low <= BEST / 3 <= estimate.logger.high


def test_the_winner_is_an_agent_like_any_other(winner, tmp_path):
    winner.save(tmp_path / "agent.pt")
    agent = torchwfa.load(tmp_path / "agent.pt")
    assert (agent.choice, agent.estimate) == (winner.choice, winner.estimate)
    assert share_recalled(agent) > 0.98
    episode = agent.episode("1", midway=True)
    values = episode.action_values()
    assert episode.value() == max(values.values())
    assert episode.act(allowed=sorted(values, key=values.get)[:2]) == sorted(values, key=values.get)[1]
    assert episode.belief().sum() == pytest.approx(1)
    assert len(episode.forecast("0", steps=3)) == 3
    assert agent.wfa.num_states == agent.num_states
    assert len(torchwfa.decode(agent, recall(3))) == 120
    with pytest.warns(UserWarning, match="not the agent's policy"):
        torchwfa.export(agent, tmp_path, files=["tracker.json"])
    with pytest.warns(UserWarning, match="fit again"):
        assert torchwfa.replan(agent, gamma=0.3).choice is None
    torchwfa.write_report(agent, tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "This policy is the value automaton" in page
    assert "through a fault" not in page


@pytest.mark.usefixtures("brief")
@pytest.mark.parametrize(("candidate", "model"), [("value", "auto"), ("behaviour", "auto"), ("value", "tt")])
def test_the_module_the_agent_and_its_export_agree(candidate, model, tmp_path):
    data = recall(gauge=True)
    agent = torchwfa.fit(
        data, GAMMA, candidate=candidate, model=model, rules="never 0 if card == 1", estimate=False
    )
    assert ("cell.G" in agent._critic.weights) == (model == "tt")
    moments = Moments.of(data, agent._critic.features)
    reading, weights = ValueAutomaton.of(agent._critic).along(moments), agent._critic.weights
    replay = replayed(agent, data, moments)
    chosen = reading.values.double().gather(1, torch.from_numpy(replay.action)[:, None])[:, 0]
    assert_close(
        weights["centre"] + weights["scale"] * chosen, torch.from_numpy(replay.value), atol=1e-5, rtol=0
    )
    assert not ((replay.action == 0) & (moments.indices[:, 0] == 1)).any()

    torchwfa.export(agent, tmp_path, files=["critic.json"])
    critic = runner("critic")(tmp_path)
    said = [critic.begin([data.first_observation[0, 0], data.first_raw["heat"][0], None])]
    for t in range(40):
        said.append(
            critic.step([data.observation[t, 0], data.raw["heat"][t], data.reward[t]], str(data.action[t]))
        )
    assert said == list(map(str, replay.action[:41]))


def test_a_general_core_learns_and_leaves_the_diagonal(monkeypatch, tmp_path):
    monkeypatch.setattr(training, "_FEWEST_UPDATES", 100)
    torchwfa.fit(recall(), GAMMA, candidate="value", model="tt", estimate=False).save(tmp_path / "agent.pt")
    agent = torchwfa.load(tmp_path / "agent.pt")
    assert share_recalled(agent) > 0.9
    assert agent._critic.weights["cell.G"].triu(1).abs().max() > 0.01


@pytest.mark.parametrize("scale", [1e-6, 1e9])
def test_the_scale_of_the_rewards_does_not_matter(scale, monkeypatch):
    monkeypatch.setattr(training, "_FEWEST_UPDATES", 100)
    assert share_recalled(torchwfa.fit(recall(scale=scale), GAMMA, candidate="value", estimate=False)) > 0.9


@pytest.mark.usefixtures("brief")
def test_constant_rewards_claim_nothing():
    estimate = torchwfa.fit(recall(scale=0), GAMMA, candidate="value").estimate
    assert (estimate.value, estimate.established) == (0, False)


@pytest.mark.usefixtures("brief")
def test_a_diverging_automaton_loses_and_is_reported(monkeypatch):
    monkeypatch.setattr(training, "_LEARNING_RATE", math.inf)
    with pytest.warns(UserWarning, match="diverged"):
        agent = torchwfa.fit(recall(60), GAMMA, candidate="value", estimate=False)
    assert (agent.choice.winner, agent.choice.returns) == ("model", {"value": None})


def test_a_skilled_logger_does_not_keep_a_poor_plan_in_place():
    assert share_recalled(torchwfa.fit(recall(400, skill=0.9), GAMMA, max_epochs=0, estimate=False)) > 0.9


def test_the_table_does_not_plan_through_what_is_forbidden():
    """Action 1 leads to state 1, where it alone pays. In state 0, action 0 pays a little."""
    action = np.random.default_rng(0).integers(2, size=(100, 20))
    state = np.pad(action, ((0, 0), (1, 0)))[:, :-1]
    data = Trajectories(action, action, (action == state) * (1 + 9 * state), first_observations=state[:, 0])
    agent = torchwfa.fit(
        data, GAMMA, candidate="memoryless", rules="never 1 if observation == 1", estimate=False
    )
    assert agent.episode("0").act() == "0"
    assert agent.episode("0").value() == pytest.approx(10, rel=1e-3)


@pytest.mark.usefixtures("brief")
def test_one_long_episode_and_a_tiny_log_are_judged_honestly():
    def copying(episodes, time):
        seen, action = np.random.default_rng(0).integers(3, size=(2, episodes, time + 1))
        return Trajectories(
            action[:, :-1], seen[:, 1:], (action == seen)[:, :-1], first_observations=seen[:, 0]
        )

    agent = torchwfa.fit(copying(1, 4000), GAMMA, candidate="memoryless")
    assert agent.estimate.low <= 9.99 <= agent.estimate.high
    with pytest.warns(UserWarning, match="too small"):
        tiny = torchwfa.refit(agent, copying(10, 2))
    assert (tiny.choice.winner, tiny.estimate.usable) == ("memoryless", False)


class Recall(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cards, self.time = self.np_random.integers(3, size=41), 0
        return self.cards[0], {}

    def step(self, action):
        right = self.time >= LAG and action == self.cards[self.time - LAG]
        self.time += 1
        return self.cards[self.time], float(right), False, self.time == 40, {}


gymnasium.register("Recall-v0", Recall)


def test_measured_returns_choose_and_a_killed_run_resumes(command, killed, tmp_path):
    run = "env=gym", "env.id=Recall-v0", "data.steps=16000", "data.rounds=2", "gamma=0.8", "hydra.run.dir=run"
    killed("round-1", *run)
    (metrics,) = command("resume=run")
    assert (metrics["choice"]["winner"], metrics["steps"]) == ("value", 16000)
    assert json.loads((tmp_path / "run" / "critic.json").read_text())["format"] == "torchwfa.critic"
    assert share_recalled(torchwfa.load(tmp_path / "run" / "agent.pt")) > 0.95


def test_with_no_time_left_learn_gives_its_first_agent():
    agent = torchwfa.learn(Recall, 10**6, seconds=0)
    assert len(agent.curve) == 2
    assert 200 <= agent.curve[1].steps < 1000


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: torchwfa.fit(recall(5), candidate="network"), "candidate must be one of"),
        (lambda: torchwfa.fit(recall(5), candidate="value", horizon=9), "takes no horizon"),
        (lambda: torchwfa.learn(Recall, candidate="behaviour"), "is for a log"),
        (lambda: torchwfa.learn(Recall, seconds=-1), "seconds"),
        (lambda: torchwfa.export(torchwfa.solve(torchwfa.tiger()), ".", files=["critic.json"]), "no critic"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
