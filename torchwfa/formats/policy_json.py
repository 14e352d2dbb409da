"""A policy as JSON that a few lines of any language can run. docs/exports.md defines the formats."""

import json
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from torchwfa.checks import check_cells
from torchwfa.data.gauges import Range
from torchwfa.data.names import PLAIN, Names
from torchwfa.models.model import OPENING
from torchwfa.planning.graphs.columns import Columns, Factor
from torchwfa.planning.graphs.rollouts import Rollouts
from torchwfa.planning.graphs.table import Graph
from torchwfa.policies.agent import Agent
from torchwfa.policies.codebook_agent import CodebookAgent
from torchwfa.policies.critics import ChanceCritic, TableCritic
from torchwfa.policies.shield import ShieldedAgent
from torchwfa.policies.value_agent import ValueAgent

VERSION, VERSION_WITH_A_HORIZON = 1, 2
_MARKUP = {ord(mark): f"\\u{ord(mark):04x}" for mark in "<>&"}


def controller_json(rollouts: Rollouts, graph: Graph) -> str:
    """A finite-state controller: a table of actions and successors."""
    actions = rollouts.vector_actions[graph.plans].tolist()
    nodes = [{"action": a, "next": row} for a, row in zip(actions, graph.successors.tolist(), strict=True)]
    returns = {"controller": graph.value, "agent": graph.agent_value}
    body = {"model_return": returns, "start": graph.starts.tolist(), "nodes": nodes}
    return _dumped(_headed("controller", rollouts.model.names, body))


def reflex_json(agent: Agent) -> str:
    """The controller of a memoryless policy on one sensor: a node for each action."""
    readings = torch.tensor([*range(agent._names.sizes[0]), -1])
    state = agent.reset(len(readings), readings)
    model, following = agent._model, agent.act(state).tolist()
    unread, chances = model.missing[0, OPENING], model.opened(readings[:-1, None].numpy()).sum(axis=1)
    value = float(np.append((1 - unread) * chances / chances.sum(), unread) @ agent.value(state).numpy())
    nodes = [{"action": action, "next": following} for action in range(len(agent.actions))]
    body = {"model_return": {"controller": value, "agent": value}, "start": following, "nodes": nodes}
    return _dumped(_headed("controller", agent._names, body))


def is_a_reflex(agent: Agent) -> bool:
    """Whether its action goes by one sensor's last reading, and nothing else."""
    planned = agent._planned
    waits = isinstance(planned, ShieldedAgent) and planned._shield.deadline is not None
    tabular = isinstance(agent, ValueAgent) and isinstance(agent._critic, TableCritic)
    return tabular and not agent._names.sensors and not waits


def tracker_json(agent: Agent, most: int) -> str:
    return _dumped(tracker_of(agent, most))


def tracker_of(agent: Agent, most: int) -> dict[str, Any]:
    """The agent's own arithmetic, if it has at most this many numbers."""
    model, factors = agent._model, Columns(agent._model).factors
    columns = sum(math.prod(size + 1 for size in factor.emission.shape[2:]) for factor in factors)
    rows = len(agent._vectors) + (len(model.transitions) + 1) * (model.num_states + columns)
    check_cells("the file", rows, model.num_states, limit=most)
    plans = zip(agent._vector_actions.tolist(), agent._vectors.tolist(), strict=True)
    body: dict[str, Any] = {
        "start": model.beta.tolist(),
        "typical": model.typical.tolist(),
        "transitions": model.transitions.tolist(),
        "plans": [{"action": action, "values": values} for action, values in plans],
    } | _reading(agent._on_bins, factors)
    if agent.horizon is not None:
        body["horizon"] = agent.horizon
        body["plans"] = [
            plan | {"step": int(step)} for plan, step in zip(body["plans"], agent._steps, strict=True)
        ]
    if agent.renewal:
        body["renewal"] = [agent.actions.index(action) for action in agent.renewal]
    if isinstance(agent, CodebookAgent):
        body["codebook"] = _codebook(agent)
    return _headed("tracker", model.names, body)


def critic_json(agent: ValueAgent) -> str:
    critic, body = agent._critic, dict[str, Any]()
    if isinstance(critic, ChanceCritic):
        body["chance"] = True
    elif isinstance(critic, TableCritic):
        keys = [*critic.observations.tolist(), None]
        rows = zip(keys, critic.values.tolist(), critic.unsupported.astype(int).tolist(), strict=True)
        body["table"] = [dict(zip(("readings", "values", "barred"), row, strict=True)) for row in rows]
    else:
        features = critic.features
        body |= {"words": features.words, "numbers": features.numbers, "scales": features.scales.T.tolist()}
        body |= {
            "support": critic.support,
            "weights": {name: own.tolist() for name, own in critic.arrays.items()},
        }
    shield = {key: own for key, own in _reading(agent._on_bins, []).items() if key == "shield"}
    return _dumped(_headed("critic", agent._names, body | shield))


def _reading(agent: Agent, factors: Sequence[Factor]) -> dict[str, Any]:
    """The keys that depend on what the sensors are."""
    tables = [{"sensors": own.sensors, "likelihood": own.likelihoods().tolist()} for own in factors]
    if not isinstance(agent, ShieldedAgent):
        return {"factors": tables}
    barred, deadline = [own.astype(int).tolist() for own in agent._shield.barred], agent._shield.deadline
    return {"factors": tables, "shield": {"barred": barred, "deadline": deadline and deadline._asdict()}}


def _codebook(agent: CodebookAgent) -> dict[str, Any]:
    coding, symbolic = agent._coding, agent._on_symbols
    symbol, *others = Columns(symbolic._model).factors
    gauges = zip(coding.gauges, *(field.tolist() for field in coding.scaling), strict=True)
    return {
        "gauges": [
            {"sensor": j, "knee": knee, "centre": centre, "gain": gain, "limits": _limits(Range(low, high))}
            for j, knee, centre, gain, low, high in gauges
        ],
        "means": coding.codebook.means.tolist(),
        "covariance": coding.codebook.covariance.tolist(),
        "shares": coding.codebook.shares.tolist(),
        "shown": symbol.emission.tolist(),
        "coded": {"sensors": _sensors(symbolic._names)} | _reading(symbolic, others),
    }


def _sensors(names: Names) -> list[dict[str, Any]]:
    sensors, binned, ranges = list[dict[str, Any]](), dict(names.bins), dict(names.ranges)
    for j, (name, readings) in enumerate(zip(names.sensors or [PLAIN], names.readings, strict=True)):
        sensors.append({"name": name, "readings": readings, "edges": binned.get(j)})
        if j in names.gauges and j not in binned:
            sensors[-1]["midpoints"] = names.edges[j]
        if j in names.gauges and j in ranges:
            sensors[-1]["limits"] = _limits(ranges[j])
    return sensors


def _limits(logged: Range) -> Range | None:
    return logged.fences if all(map(math.isfinite, logged.fences)) else None


def _headed(kind: str, names: Names, body: dict[str, Any]) -> dict[str, Any]:
    version = VERSION_WITH_A_HORIZON if "horizon" in body else VERSION
    return {
        "format": f"torchwfa.{kind}",
        "version": version,
        "actions": names.actions,
        "sensors": _sensors(names),
    } | body


def _dumped(entries: dict[str, Any]) -> str:
    """With a line for each entry of a list of objects."""
    lines = []
    for key, value in entries.items():
        if isinstance(value, list) and value and isinstance(value[0], dict):
            lines.append(f'"{key}": [\n  ' + ",\n  ".join(map(as_json, value)) + "\n ]")
        else:
            lines.append(f'"{key}": {as_json(value)}')
    return "{\n " + ",\n ".join(lines) + "\n}"


def as_json(value: object) -> str:
    """Safe to paste into a web page, too."""
    return json.dumps(value, allow_nan=False).translate(_MARKUP)
