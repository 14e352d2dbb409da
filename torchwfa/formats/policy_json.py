"""A policy as JSON that a few lines of any language can run. docs/exports.md defines both formats."""

import json
import math
from typing import Any

from torchwfa.checks import check_cells
from torchwfa.data.names import Names
from torchwfa.planning.graphs.rollouts import Rollouts
from torchwfa.planning.graphs.table import Graph

VERSION = 1
_MARKUP = {ord(mark): f"\\u{ord(mark):04x}" for mark in "<>&"}


def controller_json(rollouts: Rollouts, graph: Graph) -> str:
    """A finite-state controller: a table of actions and successors."""
    actions = rollouts.vector_actions[graph.plans].tolist()
    nodes = [{"action": a, "next": row} for a, row in zip(actions, graph.successors.tolist(), strict=True)]
    returns = {"controller": graph.value, "agent": graph.agent_value}
    body = {"model_return": returns, "start": graph.starts.tolist(), "nodes": nodes}
    return _dumped("controller", rollouts.model.names, body)


def tracker_json(rollouts: Rollouts, most: int) -> str:
    """The agent's own arithmetic, if it has at most this many numbers."""
    model = rollouts.model
    columns = sum(
        math.prod(size + 1 for size in factor.emission.shape[2:]) for factor in rollouts.columns.factors
    )
    rows = len(rollouts.vectors) + (len(model.transitions) + 1) * (model.num_states + columns)
    check_cells("the file", rows, model.num_states, limit=most)
    plans = zip(rollouts.vector_actions.tolist(), rollouts.vectors.tolist(), strict=True)
    body: dict[str, Any] = {
        "start": model.beta.tolist(),
        "typical": model.typical.tolist(),
        "transitions": model.transitions.tolist(),
        "factors": [
            {"sensors": own.sensors, "likelihood": own.likelihoods().tolist()}
            for own in rollouts.columns.factors
        ],
        "plans": [{"action": action, "values": values} for action, values in plans],
    }
    if (shield := rollouts.shield) is not None:
        barred = [table.astype(int).tolist() for table in shield.barred]
        body["shield"] = {"barred": barred, "deadline": shield.deadline and shield.deadline._asdict()}
    return _dumped("tracker", model.names, body)


def _dumped(kind: str, names: Names, body: dict[str, Any]) -> str:
    """With a line for each entry of a list of objects."""
    edges = dict(names.bins)
    sensors = [
        {"name": name, "readings": readings, "edges": edges.get(j)}
        for j, (name, readings) in enumerate(
            zip(names.sensors or ["observation"], names.readings, strict=True)
        )
    ]
    head = {"format": f"torchwfa.{kind}", "version": VERSION, "actions": names.actions, "sensors": sensors}
    lines = []
    for key, value in (head | body).items():
        if isinstance(value, list) and isinstance(value[0], dict):
            lines.append(f'"{key}": [\n  ' + ",\n  ".join(map(_json, value)) + "\n ]")
        else:
            lines.append(f'"{key}": {_json(value)}')
    return "{\n " + ",\n ".join(lines) + "\n}"


def _json(value: object) -> str:
    """Safe to paste into a web page, too."""
    return json.dumps(value, allow_nan=False).translate(_MARKUP)
