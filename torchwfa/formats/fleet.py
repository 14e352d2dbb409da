"""Today's table of a fleet: a log in which each unit's last row still waits for its action."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from torchwfa.checks import check_cells, check_choice
from torchwfa.data.histories import Histories, as_written
from torchwfa.data.names import Names, as_name, position, positions, sorted_names
from torchwfa.data.readings import raw_values
from torchwfa.data.series import firsts
from torchwfa.data.trajectories import MISSING
from torchwfa.formats.actions import actions_of, allowed_of, mentions
from torchwfa.formats.columns import OPTIONS, Columns
from torchwfa.formats.episodes import Episodes, episode_ranks
from torchwfa.formats.sources import open_log
from torchwfa.formats.steps import gaps_of
from torchwfa.formats.table import Table

_OBSERVED = ("observation", "next_observation")


class Fleet(NamedTuple):
    """Each field has an entry for each unit."""

    units: list[str]
    histories: Histories
    """Of its present episode. Whatever could not be read is missing."""
    allowed: NDArray | None
    """[units, actions], now."""
    faults: list[str]
    """Why it can have no advice; or nothing."""


def read_fleet(
    source: Any,
    names: Names,
    renewals: Collection[str],
    given: dict[str, Any],
    missing: Any,
    encoding: str | None,
) -> Fleet:
    """names: the agent's. given: options of `read_log`, which are by default those of the agent's log."""
    gaps = gaps_of(missing) | set(map(as_name, names.gaps))
    table, columns = open_log(source, _options(names, given), gaps, encoding)
    if not len(table):
        raise ValueError(f"{table.source} is empty: it has a header, but no rows")
    if len(columns.sensors) != len(names.shown.sizes):
        raise ValueError(f"name a column for each of the agent's sensors: {', '.join(names.shown.labels)}")
    check_cells("the fleet's readings", len(table), len(columns.sensors))
    table.faults, parts = {}, columns.parts
    ranks, over = episode_ranks(table, columns), table.flags(parts.get("terminated"))
    units = [""] if ranks is None else sorted_names(table.labels(parts["episode"])[1])
    order, ends = Episodes.of(table, columns, over, ranks)
    unit = (np.zeros(len(table), dtype=int) if ranks is None else ranks)[order]
    episode, last = np.cumsum(ends) - ends, np.append(np.diff(unit) != 0, True)
    present = episode == episode[last][unit]
    rows, lengths = order[present], np.bincount(unit[present])
    newest = np.isin(np.arange(len(table)), order[last])
    after = not all(sensor.before for sensor in columns.sensors.values())
    action = _actions(table, columns, names, renewals, ~newest | after)
    reward = np.full(len(table), np.nan)
    if names.sees_rewards and (paid := parts.get("reward") or parts.get("cost")):
        reward = table.numbers(paid, gaps) * (1 if "reward" in parts else -1)
    observation = _observations(table, columns, names.shown, gaps, after)[rows]
    action, reward = action[rows], reward[rows]
    if after:  # nothing was seen before the first action
        observation = np.insert(
            observation, firsts(lengths), np.nan if names.shown.edges else MISSING, axis=0
        )
        action, reward = (np.insert(own, lengths.cumsum(), MISSING) for own in (action, reward))
    # Beside a reading from after the action, the log's own mask is that of a step already taken.
    column = None if after and given.get("allowed") is None else parts.get("allowed")
    allowed = None if column is None else _allowed(table, column, names.actions, renewals)[order[last]]
    table.require(~(over & newest), "the unit's episode has ended")
    faults, unit_of = [""] * len(units), np.empty_like(unit)
    unit_of[order] = unit
    for row, text in sorted(table.faults.items(), reverse=True):
        faults[unit_of[row]] = text
    midway = np.bincount(unit, ends) == 1
    histories = Histories(observation, action, reward, lengths + after, midway)
    return Fleet(units, histories, allowed, faults)


def _options(names: Names, given: dict[str, Any]) -> dict[str, Any]:
    for name in given:
        check_choice("each option for a column", name, OPTIONS)
    given, labels = {name: own for name, own in given.items() if own is not None}, names.shown.labels
    logged = dict(names.columns) or {"observation": labels}
    usual: dict[str, Any] = {name: own[0] if len(own) == 1 else list(own) for name, own in logged.items()}
    if "observation" in usual:
        usual.pop("next_observation", None)
    for names_of_a_kind in (_OBSERVED, ("reward", "cost")):
        if given.keys() & names_of_a_kind:
            usual = {name: own for name, own in usual.items() if name not in names_of_a_kind}
    optional = {*usual, "action", "reward"} - {*given, *_OBSERVED}
    return dict.fromkeys(OPTIONS) | usual | given | {"optional": optional}


def _actions(
    table: Table, columns: Columns, names: Names, renewals: Collection[str], needed: NDArray
) -> NDArray:
    """[rows]. needed: [rows], whether another reading follows."""
    alone = len(names.actions) - len(renewals) == 1
    if (column := columns.parts.get("action")) is None:
        if needed.any() and not alone:
            raise ValueError(f"{table.source} has no action column; name it with the option action")
        return np.zeros(len(table), dtype=int)
    codes, found = actions_of(table, columns, needed)
    action = np.array([*(position(name, names.actions) for name in found), 0 if alone else MISSING])[codes]
    table.require(
        (action >= 0) | ~needed, f"is none of the agent's actions, {', '.join(names.actions[:8])}", column
    )
    return action


def _allowed(table: Table, column: str, actions: Sequence[str], renewals: Collection[str]) -> NDArray:
    """[rows, actions]. A column that knows nothing of the actions that renew leaves them allowed."""
    own = [action for action in actions if action not in renewals]
    listed = own if not renewals or not mentions(table, column, own, renewals) else sorted_names(actions)
    allowed = np.ones((len(table), len(actions)), dtype=bool)
    allowed[:, positions(listed, actions)] = allowed_of(table, column, listed, np.full(len(table), MISSING))
    return allowed


def _observations(table: Table, columns: Columns, names: Names, gaps: set[str], after: bool) -> NDArray:
    """[rows, sensors], as in `Histories`."""
    found, edges = np.empty((len(table), len(names.sizes)), float if names.edges else int), names.edges
    for j, sensor in enumerate(columns.sensors.values()):
        if (column := sensor[after]) is None:
            raise ValueError("every sensor must be read before the action, or every one after it")
        if j in edges:
            found[:, j] = as_written(table.numbers(column, gaps))
            continue
        (codes, labels), known = table.labels(column, gaps), names.readings[j]
        index = np.array([position(label, known) for label in labels])
        fine = (index >= 0) | np.equal(labels, "")
        table.require(fine[codes], f"is none of the logged readings: {', '.join(known[:8])}", column)
        found[:, j] = (np.append(raw_values(known), np.nan)[index] if edges else index)[codes]
    return found
