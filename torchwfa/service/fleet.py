"""`advise`: what to do with each unit of a fleet, today."""

import contextlib
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchwfa.checks import check_count
from torchwfa.data.gauges import RangeWarning
from torchwfa.data.histories import Histories
from torchwfa.data.trajectories import check_flag
from torchwfa.formats.fleet import read_fleet
from torchwfa.policies.agent import Agent, check_agent
from torchwfa.policies.forecasts import MAX_FORECAST, Outlook, can_end, trend_after
from torchwfa.policies.masks import FORBIDDEN
from torchwfa.policies.monitor import MEMORY, Monitor
from torchwfa.policies.replay import Innovations, watched
from torchwfa.storage import PathLike

_UNUSUAL = 0.995
_RECENT = 3 * MEMORY


def advise(
    agent: Agent,
    table: PathLike | pd.DataFrame,
    *,
    within: int = 10,
    midway: bool = True,
    missing: str | float | Sequence[str | float] | None = None,
    encoding: str | None = None,
    **columns: Any,
) -> pd.DataFrame:
    """A row for each unit of a table like the log, in which a unit's last row needs no action and no reward.

    The columns are action, margin, risk, life, life_low, life_high, surprise, unusual and note.
    A unit with a bad row has only a note, and one with a single row has no surprise.

    Args:
        within: the steps over which to reckon the risk.
        midway: whether a unit may have been in service before its first row.
        missing, encoding, columns: as in `read_log`; by default, those of the agent's log.
    """
    model, within = check_agent(agent)._model, check_count("within", within, most=MAX_FORECAST)
    units, histories, allowed, faults = read_fleet(
        table, agent._names, agent.renewal, columns, missing, encoding
    )
    notes = np.array(faults, dtype=object)
    if agent.horizon is not None:
        notes[(histories.lengths > agent.horizon) & (notes == "")] = "it has reached the agent's horizon"
    advice = pd.DataFrame(index=pd.Index(units, name=dict(agent._names.columns).get("episode", ["unit"])[0]))
    histories = _of_units(
        histories._replace(midway=histories.midway & check_flag("midway", midway)), fine := notes == ""
    )
    state, average, trend = _tracked(agent, histories)
    objections = agent._objections(state) + (0 if allowed is None else FORBIDDEN * ~allowed[fine])
    possible = (objections < FORBIDDEN).any(axis=1)
    notes[fine] = np.where(
        possible, _strays(agent, histories), "it allows only what the agent's rules forbid"
    )
    state, average, objections, fine[fine] = (
        state[possible],
        average[possible],
        objections[possible],
        possible,
    )

    def column(values: Any, dtype: Any = float) -> pd.Series:
        return pd.Series(values, advice.index[fine], dtype)

    action, margin = _choices(agent, state, objections < FORBIDDEN) if len(state) else np.empty((2, 0), int)
    outlook = Outlook(agent, state[:, : agent.num_states].numpy(), trend[possible])
    advice["action"], advice["margin"] = (
        column([agent.actions[own] for own in action], object),
        column(margin),
    )
    advice["risk"] = column(outlook.risks(agent._routine, within))
    if can_end(model):
        with contextlib.suppress(ValueError):  # they may end only on some other action
            for name, steps in zip(
                ("life", "life_low", "life_high"), outlook.lives(agent._routine).T, strict=True
            ):
                advice[name] = column(steps)
    if (monitor := agent._monitor) is not None:
        surprise = monitor.surprise(average, steps := histories.lengths[possible] - 1)
        advice["surprise"] = column(np.where(steps > 0, surprise, np.nan))  # a first reading had no forecast
        advice["unusual"] = column(surprise > _UNUSUAL, bool).reindex(advice.index, fill_value=False)
        for unit, sensor in zip(
            np.flatnonzero(advice.unusual),
            monitor.culprit(average[surprise > _UNUSUAL], agent._names),
            strict=True,
        ):
            notes[unit] = "; ".join(
                filter(None, [f"{agent._names.label_of(sensor)} is unusual", notes[unit]])
            )
    if count := np.count_nonzero(~fine):
        warnings.warn(
            f"{count:,} of {len(units):,} units have no advice. The first: {notes[~fine][0]}", stacklevel=2
        )
    return advice.assign(action=advice.action.fillna(""), note=notes)


def _of_units(histories: Histories, kept: NDArray) -> Histories:
    if kept.all():
        return histories
    rows = kept.repeat(histories.lengths)
    return Histories(*(own[rows] for own in histories[:3]), *(own[kept] for own in histories[3:]))


def _tracked(agent: Agent, histories: Histories) -> tuple[Tensor, NDArray, NDArray]:
    """Each unit's state now; and the moving averages of its innovations [units, d] and beliefs."""
    count, monitor = len(histories.lengths), agent._monitor
    innovations = monitor and Innovations(agent, monitor.centres)
    now, average = (
        torch.empty(count, agent._width, dtype=torch.float64),
        np.zeros((count, len(Monitor.sensors(agent._names)))),
    )
    belief, trend = np.empty(0), np.zeros((count, agent.num_states))
    with warnings.catch_warnings(action="ignore", category=RangeWarning):  # each unit gets its own note
        for t, (units, moments, state) in enumerate(watched(agent, agent._names, histories) if count else ()):
            left = histories.lengths[units] - t
            if t and monitor and innovations and len(rows := np.flatnonzero(left <= _RECENT)):
                step = histories.action[moments[rows] - 1], histories.observation[moments[rows]]
                average[units[rows]] = monitor.averaged(
                    average[units[rows]], innovations(belief[rows], *step)
                )
            if agent._prognosis is not None:
                trend[units] = trend_after(agent, trend[units], histories.action[moments - 1], state)
            now[units[left == 1]], belief = state[left == 1], state[:, : agent.num_states].numpy()
    return now, average, trend


def _choices(agent: Agent, state: Tensor, allowed: NDArray) -> tuple[NDArray, NDArray]:
    """[units], each: the action, and how much more it is worth than the next best that is allowed."""
    action, values = agent.act(state, torch.from_numpy(allowed)).numpy(), agent._action_values(state)
    own = action[:, None] == np.arange(len(agent.actions))
    return action, (values[own] - np.where(allowed & ~own, values, -np.inf).max(axis=1)).clip(min=0)


def _strays(agent: Agent, histories: Histories) -> NDArray:
    """[units]: a note on the first sensor whose newest reading is outside its logged range."""
    notes, newest = np.full(len(histories.lengths), "", dtype=object), histories.observation[histories.lasts]
    for j, logged in reversed(agent._names.ranges):
        label, wild = agent._names.label_of(j), logged.wild(newest[:, j]) & (j in agent._names.gauges)
        outside = f"{label} is outside its logged range, {logged.low:g} to {logged.high:g}"
        notes[(newest[:, j] < logged.low) | (newest[:, j] > logged.high)] = outside
        notes[wild] = f"{outside}, and so far that it is taken as missing"
    return notes
