"""Two usual baselines for PocMan: a memoryless Q-learner, and a compressed PSR with fitted Q iteration."""

import numpy as np
import torch
from torch import nn

import torchwfa

GAMMA, EPISODE_LENGTH, HORIZON = 0.95, 100, 180


def packed(bits: np.ndarray) -> np.ndarray:
    """[n, sensors] → [n]. An ended episode shows 0."""
    return bits.clip(min=0) @ 2 ** np.arange(bits.shape[1])


class Memoryless:
    """Tabular Q-learning on the last observation, acting ε-greedily as it learns."""

    def __init__(self, env, steps: int, rate: float, exploration: float, seed: int) -> None:
        rng, simulator = np.random.default_rng(seed), torchwfa.Simulator(env, seed=seed)
        self.q, batch = np.zeros((2 ** len(env.sensors), len(env.actions))), 32
        while steps > 0:
            seen, running = packed(simulator.reset(batch)), np.ones(batch, dtype=bool)
            for _ in range(EPISODE_LENGTH):
                random = rng.integers(len(env.actions), size=batch)
                action = np.where(rng.random(batch) < exploration, random, self.act(seen))
                bits, reward, ended = simulator.step(action)
                following = packed(bits)
                for i in np.flatnonzero(running)[: max(steps, 0)]:
                    target = reward[i] + GAMMA * self.q[following[i]].max() * (not ended[i])
                    self.q[seen[i], action[i]] += rate * (target - self.q[seen[i], action[i]])
                steps, seen, running = steps - running.sum(), following, ~ended

    def start(self, seen):
        return seen

    def act(self, state):
        return self.q[state].argmax(axis=1)

    def update(self, state, action, seen):
        return seen


class CompressedPSR:
    """After Hamilton, Fard and Pineau (2014), with a small network as fitted Q iteration's regressor."""

    def __init__(self, data: torchwfa.Trajectories, states: int, seed: int, size: int = 256) -> None:
        torch.manual_seed(seed)
        self.num_observations = 2 ** len(data.sensors)
        symbol = torch.from_numpy(data.action * self.num_observations + packed(data.observation))
        self._learn_operators(symbol, data, states, size)
        self._fit_q(symbol, data)

    def start(self, seen):
        return self.first.expand(len(seen), -1)

    @torch.no_grad()
    def act(self, state):
        return self.q(state).argmax(dim=1).numpy()

    def update(self, state, action, seen):
        return self._advance(state, torch.from_numpy(action * self.num_observations + seen))

    def _advance(self, state, symbol):
        """At length 1, which is steadier than dividing by an estimated probability."""
        moved = torch.bmm(state[:, None], self.B[symbol])[:, 0]
        norm = moved.norm(dim=1, keepdim=True) * (moved @ self.unit).sign()[:, None]
        return torch.where(norm != 0, moved / norm, self.first)

    def _learn_operators(self, symbol, data, k: int, size: int) -> None:
        """Histories and tests of one to three steps, each projected by random signs."""
        num_symbols, lengths = len(data.actions) * self.num_observations, torch.from_numpy(data.lengths)
        t = torch.arange(len(symbol)) - (lengths.cumsum(0) - lengths).repeat_interleave(lengths)
        usable = ((t >= 3) & (t + 4 <= lengths.repeat_interleave(lengths))).nonzero()[:, 0]
        signs = torch.randint(2, (2, 3, num_symbols, size)) * 2.0 - 1

        def project(at, side: int):
            places = [signs[side, j, symbol[at + j if side else at - 1 - j]] for j in range(3)]
            return 1 + places[0] * (1 + places[1] * (1 + places[2]))

        chunks = usable.split(20_000)
        U, D, Vt = torch.linalg.svd(sum(project(at, 0).T @ project(at, 1) for at in chunks))
        left, right = U[:, :k] / D[:k], Vt[:k].T
        self.B, self.unit = torch.zeros(num_symbols, k, k), torch.zeros(k)
        for at in chunks:
            before, after = project(at, 0) @ left, project(at + 1, 1) @ right
            self.B.index_add_(0, symbol[at], before[:, :, None] * after[:, None])
            self.unit += before.sum(dim=0)
        openings = ((t == 0) & (lengths.repeat_interleave(lengths) >= 3)).nonzero()[:, 0]
        self.first = nn.functional.normalize(project(openings, 1).mean(dim=0) @ right, dim=0)

    def _fit_q(self, symbol, data) -> None:
        lengths, k = torch.from_numpy(data.lengths), len(self.first)
        openings, before, after = lengths.cumsum(0) - lengths, *torch.empty(2, len(symbol), k)
        for t in range(int(lengths.max())):
            at = openings[lengths > t] + t
            before[at] = after[at - 1] if t else self.first
            after[at] = self._advance(before[at], symbol[at])
        goes_on = torch.ones(len(symbol))
        goes_on[(openings + lengths - 1)[data.terminated]] = 0
        action = torch.from_numpy(data.action).long()
        reward = torch.from_numpy(data.reward / data.reward.std()).float()

        self.q = nn.Sequential(
            nn.Linear(k, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 4)
        )
        optimizer, rounds = torch.optim.Adam(self.q.parameters(), 2e-3), 50
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, rounds)
        for _ in range(rounds):
            batches = torch.randint(len(symbol), (200, 512))
            with torch.no_grad():
                targets = reward[batches] + GAMMA * goes_on[batches] * self.q(after[batches]).amax(dim=2)
            for at, target in zip(batches, targets, strict=True):
                optimizer.zero_grad()
                (self.q(before[at]).gather(1, action[at, None])[:, 0] - target).square().mean().backward()
                optimizer.step()
            schedule.step()


def simulate(policy, env, episodes: int, seed: int) -> tuple[float, float]:
    """The mean discounted return, and its standard error."""
    simulator, returns = torchwfa.Simulator(env, seed=seed), np.zeros(episodes)
    state = policy.start(packed(simulator.reset(episodes)))
    for t in range(HORIZON):
        action = policy.act(state)
        bits, reward, _ = simulator.step(action)
        returns += GAMMA**t * reward
        state = policy.update(state, action, packed(bits))
    return returns.mean(), returns.std(ddof=1) / episodes**0.5
