"""Train a small controller: imitate the planner's policy, then climb the exact return."""

import logging
import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import one_hot

from torchwfa.automata.value import ValueHead
from torchwfa.checks import check_cells, check_count
from torchwfa.kernels.clusters import directions, k_means
from torchwfa.planning.agent import Agent
from torchwfa.planning.controller import Controller
from torchwfa.planning.dynamics import Dynamics
from torchwfa.planning.product import ProductWFA

log = logging.getLogger(__name__)

MAX_PAIRS, MAX_OBSERVATIONS = 4096, 1024
_EPISODES, _CLUSTERED, _MOST_TIME = 400, 5000, 100
_STEPS, _LEARNING_RATE, _FINAL_SHARPNESS = 150, 0.2, 6.0
# Small products are cheap to solve, so they get several starts.
_MOST_STARTS, _PAIRS_FOR_ONE_START = 6, 1200
_OPEN_MINDED, _FURTHEST_BEHIND = 0.1, 8.0  # a share of the probability at first; and logits
_UNVISITED = 1e-7


class _Process(NamedTuple):
    gamma: float
    operators: Tensor
    """[actions, observations, k, k]"""
    rewards: Tensor
    """[k, actions]"""
    starts: Tensor
    """[starts, k], scaled by their probabilities."""

    def values(self, acting: Tensor, moving: Tensor) -> Tensor:
        """Each node's ω, [nodes, k]."""
        product = ProductWFA(self.operators, self.rewards, acting, moving)
        return ValueHead(self.gamma)(product).view(len(acting), -1)

    def worth(self, values: Tensor) -> Tensor:
        """The return, with each episode begun in its best node."""
        return (self.starts @ values.T).max(dim=1).values.sum()

    def exact(self, actions: Tensor, successors: Tensor) -> Tensor:
        """`values` for actions [nodes] and successors [nodes, observations]."""
        acting, moving = one_hot(actions, len(self.operators)), one_hot(successors, len(actions))
        return self.values(acting.to(self.rewards.dtype), moving.to(self.rewards.dtype))


@torch.inference_mode(False)
def fit_controller(agent: Agent, nodes: int, *, seed: int = 0) -> Controller:
    """A finite-state controller with at most this many nodes, trained on the agent's own automaton.

    It starts as an imitation of the agent, and then climbs the gradient of its exact return.
    """
    process, rng = _process_of(agent, nodes), np.random.default_rng(check_count("seed", seed, least=0))
    # Single precision is twice as quick, and is enough to climb by unless the horizon is very long.
    rough = _Process(agent.gamma, *(x.float() for x in process[1:])) if agent.gamma <= 0.99 else process
    tours, found = _tours(agent, process, rng), []
    starts = int(np.clip((_PAIRS_FOR_ONE_START / (nodes * agent.num_states)) ** 2, 1, _MOST_STARTS))
    for _ in range(starts):
        acting, moving = _climbed(rough, *_imitation(tours, nodes, process, rng))
        found.append((acting.argmax(dim=1), moving.argmax(dim=2)))
    best = max(found, key=lambda own: float(process.worth(process.exact(*own))))
    actions, successors = _tidied(process, *best)
    values = process.exact(actions, successors)
    log.info("A controller of %d nodes, valued at %.4g", len(values), process.worth(values))
    return Controller(agent._dynamics, agent.gamma, values.numpy(), actions.numpy(), successors.numpy())


def _process_of(agent: Agent, nodes: int) -> _Process:
    if not isinstance(agent, Agent):
        raise ValueError(
            f"agent must be an Agent, such as fit, learn or solve returns; got {type(agent).__name__}"
        )
    model, k, sizes = agent._dynamics, agent.num_states, agent._names.sizes
    if isinstance(model, Dynamics) and model.signed:
        raise ValueError(
            "a controller would exploit the negative weights of a signed model; fit a stochastic one"
        )
    check_count("nodes × states", check_count("nodes", nodes) * k, most=MAX_PAIRS)
    count = check_count(
        "the number of observations for a controller to tell apart", math.prod(sizes), most=MAX_OBSERVATIONS
    )
    check_cells("the dense automaton", len(agent.actions), count, k, k)
    check_cells("the controller's steps", nodes, nodes, len(agent.actions), count)
    every = np.arange(count)[:, None]
    if model.num_factors > 1:
        every = np.column_stack(np.unravel_index(every[:, 0], sizes))
    states, readings = np.tile(np.eye(k), (count, 1)), every.repeat(k, axis=0)
    operators = [model.advanced(states, np.full(len(states), a), readings) for a in range(len(agent.actions))]
    starts = model.opened(np.vstack([every, np.full_like(every[:1], -1)]))
    starts = starts[starts.sum(axis=1) > 0] / starts.sum()
    stacked = np.stack(operators).reshape(-1, count, k, k)
    # Weights this small change nothing, and their products would be slow denormals.
    arrays = (stacked * (stacked > 1e-9), model.rewards, starts)
    return _Process(agent.gamma, *map(torch.from_numpy, arrays))


class _Tours(NamedTuple):
    """The agent's episodes in its own automaton. Each field is [time, episodes, …]."""

    belief: NDArray
    action: NDArray
    observation: NDArray
    weight: NDArray
    """The discounted probability that the episode is still under way."""


def _tours(agent: Agent, process: _Process, rng: np.random.Generator) -> _Tours:
    operators, starts = process.operators.numpy(), process.starts.numpy()
    shown, rows = operators.sum(axis=3), []
    belief, weight = starts[rng.choice(len(starts), _EPISODES, p=starts.sum(axis=1))], np.ones(_EPISODES)
    for _ in range(min(_MOST_TIME, 2 + round(3 / (1 - agent.gamma)))):
        belief = (belief + 1e-30) / (belief + 1e-30).sum(axis=1, keepdims=True)
        action = Agent.act(agent, torch.from_numpy(belief)).numpy()
        chances = np.einsum("bs,bos->bo", belief, shown[action]).cumsum(axis=1)
        observation = (chances < chances[:, -1:] * rng.random((_EPISODES, 1))).sum(axis=1)
        rows.append((belief, action, observation, weight))
        belief = np.stack(
            [own @ operators[a, o] for own, a, o in zip(belief, action, observation, strict=True)]
        )
        weight = weight * agent.gamma * chances[:, -1]
    return _Tours(*map(np.stack, zip(*rows, strict=True)))


def _imitation(
    tours: _Tours, nodes: int, process: _Process, rng: np.random.Generator
) -> tuple[Tensor, Tensor]:
    """Counts for ψ and η, with a node for each cluster of the agent's states and actions."""
    num_actions, num_observations = process.operators.shape[:2]
    points = np.concatenate([np.sqrt(tours.belief), np.eye(num_actions)[tours.action]], axis=2)
    points, weight = directions(points.reshape(-1, points.shape[2])), tours.weight.ravel()
    centres = k_means(rng.choice(points, _CLUSTERED, p=weight / weight.sum()), nodes, rng)
    node = (points @ centres.T).argmax(axis=1).reshape(tours.action.shape)
    acting, moving = np.zeros((nodes, num_actions)), np.zeros((nodes, num_observations, nodes))
    np.add.at(acting, (node, tours.action), tours.weight)
    np.add.at(moving, (node[:-1], tours.observation[:-1], node[1:]), tours.weight[1:])
    return torch.from_numpy(acting), torch.from_numpy(moving)


@torch.enable_grad()
def _climbed(process: _Process, *counts: Tensor) -> list[Tensor]:
    """Logits for ψ and η, from gradient ascent. Their softmax is made ever sharper, ready for rounding."""
    shares = (own / own.sum(dim=-1, keepdim=True).clamp(min=1e-30) for own in counts)
    logits = [
        (own + _OPEN_MINDED / own.shape[-1]).log().to(process.rewards.dtype).requires_grad_()
        for own in shares
    ]
    optimizer = torch.optim.Adam(logits, _LEARNING_RATE, betas=(0.5, 0.9), eps=1e-20, maximize=True)
    for step in range(_STEPS):
        sharpness = _FINAL_SHARPNESS ** max(0, 2 * step / _STEPS - 1)
        optimizer.zero_grad()
        process.worth(process.values(*((sharpness * own).softmax(dim=-1) for own in logits))).backward()
        optimizer.step()
        with torch.no_grad():
            for own in logits:  # no choice falls so far behind that it cannot come back
                own.sub_(own.amax(dim=-1, keepdim=True)).clamp_(min=-_FURTHEST_BEHIND / sharpness**0.5)
    return logits


def _tidied(process: _Process, actions: Tensor, successors: Tensor) -> tuple[Tensor, Tensor]:
    """Only the nodes that are used, the first met first. An observation that cannot occur goes unnamed."""
    nodes, values = len(actions), process.exact(actions, successors)
    present = process.starts.new_zeros(values.shape).index_add(
        0, (process.starts @ values.T).argmax(dim=1), process.starts
    )
    steps, order, flow = process.operators[actions], [], torch.zeros(successors.shape, dtype=torch.float64)
    for _ in range(math.ceil(math.log(_UNVISITED) / math.log(max(process.gamma, 0.1)))):
        mass = present.sum(dim=1)
        order += [n for n in mass.argsort(descending=True).tolist() if mass[n] > 0 and n not in order]
        moved = process.gamma * torch.einsum("ns,nost->not", present, steps)
        flow += moved.sum(dim=2)
        present = torch.zeros_like(present).index_add(0, successors.flatten(), moved.flatten(0, 1))
    renumbered = torch.zeros(nodes, dtype=torch.long).index_put(
        (torch.tensor(order),), torch.arange(len(order))
    )
    usual = successors.gather(1, flow.argmax(dim=1, keepdim=True))
    return actions[order], renumbered[successors.where(flow > 0, usual)[order]]
