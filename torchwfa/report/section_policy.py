"""The page's account of what the policy does."""

from string import ascii_uppercase
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchwfa.data.names import Names, counted
from torchwfa.models.model import OPENING
from torchwfa.planning.graphs.columns import Box
from torchwfa.planning.graphs.outline import Outline, agreement, agreement_by_action, outline_of
from torchwfa.planning.graphs.rollouts import Rollouts
from torchwfa.policies.masks import FORBIDDEN
from torchwfa.report import charts
from torchwfa.report.drawing import Node, drawn
from torchwfa.report.markup import Markup, tag
from torchwfa.report.run import Run
from torchwfa.report.words import action_label, listed, percent, readings_text, sensor_label

_MOST_ACTIONS = 8


def policy(run: Run) -> Any:
    shares = [_limits(run), tag("h3", "How often it takes each action"), _shares(run)]
    if run.agent.horizon is not None:
        return tag("p", "What it does depends on the time that is left, so no one graph can show it."), shares
    outline = outline_of(run.rollouts)
    guide = (
        "Begin at Start. In each box, take the action in its heading, look at what is read next, and follow "
        "the rule that fits. The graph assumes that its own advice is taken. For any other history, "
    )
    asking = [tag("a", "ask the policy itself", href="#ask"), "."]
    if run.rollouts.agent is not run.agent:
        asking.append(
            " The gauges are read together, as numbered patterns. Each is named by its typical readings."
        )
    words = [tag("p", guide, asking), _faithfulness(run, outline), shares]
    return tag("div.pair.policy", tag("div", words), tag("figure", drawn(_nodes(run, outline))))


def _nodes(run: Run, outline: Outline) -> list[Node]:
    model, shares = run.rollouts.model, outline.occupancy.sum(axis=1) / outline.occupancy.sum()
    nodes = [Node("", "Start", "", "grey", _rules(run.rollouts, outline, -1))]
    for n, action in enumerate(outline.actions):
        title, note = action_label(model.names, action), f"{percent(shares[n])} of steps"
        nodes.append(
            Node(ascii_uppercase[n], title, note, charts.colour(action), _rules(run.rollouts, outline, n))
        )
    return nodes


def _rules(rollouts: Rollouts, outline: Outline, source: int) -> list[tuple[str, int]]:
    """Each rule's text, and its target's position after the start's box."""
    model = rollouts.model
    action = OPENING if source < 0 else outline.actions[source]
    moved = model.beta if source < 0 else outline.occupancy[source] @ model.transitions[action]
    rules = sorted(
        (rule for rule in outline.rules if rule.source == source), key=lambda rule: _order(rule.box)
    )
    flows = np.bincount([rule.target for rule in rules], [rule.shown @ moved + 1e-300 for rule in rules])
    # Ranges of one sensor read best in order. Otherwise the usual node's rules become one, the last.
    ranges = all(len(rule.box) == 1 and rule.box.keys() <= dict(model.names.bins).keys() for rule in rules)
    usual = None if ranges else int(flows.argmax())
    missable = rollouts.columns.marginals[action, :, -1].max(axis=1) > 0
    texts = [
        (_condition(model.names, rule.box, missable), rule.target + 1)
        for rule in rules
        if rule.target != usual
    ]
    return texts if usual is None else [*texts, ("otherwise" if texts else "always", usual + 1)]


def _order(box: Box) -> list[int]:
    return [int(allowed.argmax()) for allowed in box.values()]


def _condition(names: Names, box: Box, missable: NDArray) -> str:
    """missable: [sensors]. A reading that is never missing goes unmentioned."""
    masks = {j: np.append(allowed[:-1], allowed[-1] and missable[j]) for j, allowed in box.items()}
    parts = (f"{sensor_label(names, j)} is {readings_text(names, j, own)}" for j, own in masks.items())
    return "if " + ", and ".join(parts)


def _faithfulness(run: Run, outline: Outline) -> Markup:
    rollouts, units = run.rollouts, run.units
    same, by_action = agreement(outline, rollouts), agreement_by_action(outline, rollouts)
    close = rollouts.shortfall(outline.value) <= 0.01 and min(by_action.values()) >= 0.9
    if same > 1 - 1e-9:
        kind, heading, steps = "good", "The graph matches the policy.", counted(rollouts.plan.size, "step")
        text = f"In the learned model, the two chose alike at all {steps} of a trial."
    else:
        kind = "good" if close else "unsure"
        heading = "The graph is a close summary." if close else "The graph is only a sketch."
        worst = sorted(by_action, key=by_action.__getitem__)[:_MOST_ACTIONS]
        parts = [
            f"{percent(by_action[own])} of its “{action_label(run.agent._names, own, 30)}”" for own in worst
        ]
        text = f"It agrees with the policy on {listed(parts, 'and')}. "
        if run.opinionated:
            text += (
                f"In the learned model it {units.verb} {units.amount(outline.value)}, where the policy "
                f"{units.verb} about {units.amount(run.model_value)}. "
            )
        text += "The policy itself keeps finer track of the past, and so does controller.json."
    return tag(f"p.callout.{kind}", tag("b", heading), " ", text)


def _limits(run: Run) -> Any:
    if (shield := run.rollouts.shield) is None:
        return None
    names = run.rollouts.model.names
    items = [
        f"Never “{action_label(names, action)}” if {sensor_label(names, sensor)} is "
        f"{readings_text(names, sensor, barred)}."
        for sensor, table in enumerate(shield.barred)
        for action, barred in enumerate((table % FORBIDDEN).T > 0)
        if barred.any()
    ]
    if shield.deadline is not None:
        action, steps = shield.deadline
        items.insert(
            0, f"“{action_label(names, action)}” after {counted(steps, 'step')} without it, at the latest."
        )
    if len(items) > _MOST_ACTIONS:
        items[_MOST_ACTIONS - 1 :] = [f"And {len(items) - _MOST_ACTIONS + 1:,} more."]
    items[:0] = [f"Your rule: {rule}." for rule in run.agent.rules]
    guide = "It keeps to what the log has tried. " * shield.cautious + "These limits come before all else."
    guide += " The shares below leave the deadline out." * (shield.deadline is not None)
    return tag("h3", "Its limits"), tag("p", guide), tag("ul", (tag("li", item) for item in items))


def _shares(run: Run) -> list[Markup | None]:
    own, logged = run.rollouts.use.sum(axis=0), None
    if run.split is not None:
        alphabet, *parts = run.split
        taken = np.concatenate([alphabet.events.action[own.symbols[own.mask()]].numpy() for own in parts])
        logged = np.bincount(taken) / len(taken)
    rows = []
    for action in np.argsort(-own, kind="stable")[:_MOST_ACTIONS]:
        rows.append(
            (tag("b", action_label(run.agent._names, action, 40)), own[action], charts.colour(action))
        )
        if logged is not None and action < len(logged):
            rows.append((tag("small", "in the log"), logged[action], "grey"))
    rest = len(own) - _MOST_ACTIONS
    note = f"Shares of the policy's {run.units.period}s in the model, weighted as in its {run.units.total}."
    return [charts.bars(rows), tag("p.note", note, f" And {counted(rest, 'rarer action')}." * (rest > 0))]
