"""Columns that no option names, but whose content shows that they end the episodes or give their order."""

import contextlib
import warnings

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from torchwfa.formats.columns import Columns
from torchwfa.formats.episodes import REGULAR, Episodes
from torchwfa.formats.table import Table

SUSPECT_ROWS = 2000
"""Enough to clear most columns."""
# An end may be told by a flag, or by one of a few outcomes.
_MOST_MARKS = 5
_LEAST_CASES = 2


def with_suspects(columns: Columns, sample: Table) -> Columns:
    """Keep only the unread columns that the first rows cannot clear, since reading them all would be slow."""
    suspects, may_end = [], []
    with warnings.catch_warnings(action="ignore"):  # nothing is learned from these cells
        episode = np.zeros(len(sample), int)
        if "episode" in columns.parts:
            episode = sample.texts(columns.parts["episode"])[0]
        for name in columns.unread if len(sample) else ():
            with contextlib.suppress(ValueError):  # it holds lists, or nothing that has an order
                if _may_end(sample, name, columns, episode):
                    may_end.append(name)
                if name in may_end or _may_order(sample, name, columns, episode):
                    suspects.append(name)
    return columns._replace(unread=tuple(suspects), may_end=tuple(may_end))


def warn_of_unread(table: Table, columns: Columns, episodes: Episodes, cut_short: NDArray) -> None:
    """cut_short: [rows], whether each is marked as truncated."""
    if episodes.ends.all():
        return
    for name in columns.may_end:
        with contextlib.suppress(ValueError):
            _warn_of_end(table, name, columns, episodes, cut_short)
    if "step" not in columns.parts:
        _warn_of_disorder(table, columns.clock, columns.unread, episodes)


def _lacks_a_flag(columns: Columns) -> bool:
    """Where episodes have labels, one that ends unmarked is rightly taken as truncated."""
    return "terminated" not in columns.parts or not {"episode", "truncated"} & set(columns.parts)


def _may_end(sample: Table, name: str, columns: Columns, episode: NDArray) -> bool:
    """Whether it leaves its usual value at most once in an episode."""
    if not _lacks_a_flag(columns):
        return False
    codes, texts = sample.texts(name)
    if len(texts) > _MOST_MARKS:
        return False
    if "episode" not in columns.parts:
        return len(texts) == 1 or _never_twice_running(sample.flags(name))
    changes = pd.Series(codes).groupby(episode).diff().abs().to_numpy() > 0
    # Shuffled rows show no stretches, but an end is still in only one row.
    candidates = [changes, *(codes != usual for usual in range(len(texts)))]
    return any(pd.Index(episode[rows]).is_unique for rows in candidates)


def _may_order(sample: Table, name: str, columns: Columns, episode: NDArray) -> bool:
    """Whether it could be a count or a time that goes backwards."""
    if "step" in columns.parts:
        return False
    moments = sample.moments(name)
    strides = pd.Series(moments).groupby(episode).diff().dropna().to_numpy()
    if len(strides) and (strides >= 0).all():
        return False
    whole = moments.dtype.kind == "i" or (moments % 1 == 0).all()
    counts = whole and not pd.MultiIndex.from_arrays([episode, moments]).has_duplicates
    return bool(counts or sample.holds_times(name) or _mostly(strides < 0))


def _warn_of_end(table: Table, name: str, columns: Columns, episodes: Episodes, cut_short: NDArray) -> None:
    order, ends = episodes
    mapping = (
        f"give the option terminated={name} if the process ends there, or truncated={name} if it is cut short"
    )
    if "episode" not in columns.parts:
        flags = table.flags(name)[order]
        if (flags & ~ends).any() and _never_twice_running(flags):
            warnings.warn(
                f"{table.source}: the {name} column is not read. If it marks where episodes end, {mapping}",
                stacklevel=5,
            )
        return
    codes, labels = table.labels(name)
    usual = codes[order[ends.argmin()]]
    marked = codes != usual
    early = marked[order] & ~ends
    advice = "add a column named terminated that is true wherever the process ends"
    try:
        if np.array_equal(table.flags(name), marked):
            # In a padded episode, the flag turns true and then stays so.
            advice, early = mapping, early & (episodes.starts | ~np.roll(marked[order], -1))
    except ValueError:
        if np.count_nonzero(marked) < _LEAST_CASES:  # one note is no outcome
            return
    if (marked & ~cut_short).any() and not early.any():
        warnings.warn(
            f"{table.source}: the {name} column is not read, so every episode is taken as cut short, but it "
            f"differs from {labels[usual]!r} only in episodes' last rows. If it marks their ends, {advice}",
            stacklevel=5,
        )


def _warn_of_disorder(table: Table, clock: str | None, names: tuple[str, ...], episodes: Episodes) -> None:
    """clock: a column named like one. If that goes forwards, another that falls is only a countdown."""
    order, ends = episodes
    for name in [*filter(None, [clock]), *names]:
        try:
            with warnings.catch_warnings(action="ignore"):
                moments = table.moments(name)[order]
        except ValueError:  # then it is no clock
            continue
        strides = np.diff(moments)[~ends[:-1]]
        if name == clock and (strides >= 0).all() and _mostly(strides > 0):
            return
        if (strides < 0).any() and (
            name == clock or table.holds_times(name) or _mostly(strides < 0) or _counts(moments, episodes)
        ):
            place = table.place(order[1:][~ends[:-1]][(strides < 0).argmax()])
            warnings.warn(
                f"{place}: {name} goes backwards, but rows are read as they stand. To order them by it, "
                f"give the option step={name}",
                stacklevel=5,
            )
            return


def _counts(moments: NDArray, episodes: Episodes) -> bool:
    """Whether they would go up by one, and never repeat, if each episode's were sorted."""
    starts = np.flatnonzero(episodes.starts)
    spans = np.maximum.reduceat(moments, starts) - np.minimum.reduceat(moments, starts)
    if spans.sum(dtype=float) > 2 * len(moments):  # which saves the sort
        return False
    strides = np.diff(moments[np.lexsort((moments, episodes.starts.cumsum()))])[~episodes.ends[:-1]]
    return bool(strides.all()) and _mostly(strides == 1)


def _mostly(holds: NDArray) -> bool:
    return bool(np.count_nonzero(holds) >= max(_LEAST_CASES, REGULAR * len(holds)))


def _never_twice_running(flags: NDArray) -> bool:
    return not (flags[1:] & flags[:-1]).any()
