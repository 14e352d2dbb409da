"""Put a log's rows in order, and find where its episodes end."""

import warnings
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from torchwfa.data.names import sorted_names
from torchwfa.formats.columns import Columns
from torchwfa.formats.table import Table, nones_among_numbers

# Where this share of the steps count up by one, the others suggest that rows are lost.
REGULAR = 0.8


class Episodes(NamedTuple):
    order: NDArray
    """[rows]: the rows by episode, and then by step."""
    ends: NDArray
    """[rows]: whether each, in that order, is the last of its episode."""

    @classmethod
    def of(cls, table: Table, columns: Columns, flagged: NDArray, labels: NDArray | None) -> "Episodes":
        """flagged: [rows], whether each is marked as an end. labels: as from `episode_ranks`."""
        counter = columns.parts.get("step")
        step = np.arange(len(table)) if counter is None else table.moments(counter)
        if labels is not None:
            episode = labels
        elif counter is not None and not pd.Index(step).is_unique:
            # Steps count within episodes, which the flags must then mark, from whichever end the log runs.
            newest_first = _falls(step, ~flagged[1:]) > max(_falls(-step, ~flagged[:-1]), 0.5)
            episode = -flagged.cumsum() if newest_first else flagged.cumsum() - flagged
        else:
            episode = np.zeros(len(table), dtype=np.int32)
        order = np.argsort(episode, kind="stable")
        goes_on = np.diff(episode[order]) == 0
        if (np.diff(step[order]) < 0)[goes_on].any():
            order = np.lexsort((step, episode))
        strides, distinct = np.diff(step[order]), np.ones(len(table), dtype=bool)
        distinct[order[1:]] = ~goes_on | (strides > 0)
        advice = "remove the repeat, or part the episodes with the option episode or terminated"
        table.require(distinct, f"occurs twice in one episode; {advice}", counter)
        episodes = cls(order, flagged[order] | np.append(~goes_on, True))
        episodes._warn_of_gaps(table, strides)
        return episodes

    @property
    def starts(self) -> NDArray:
        """[rows], like `ends`."""
        return np.roll(self.ends, 1)

    def _warn_of_gaps(self, table: Table, strides: NDArray) -> None:
        inner = ~self.ends[:-1]
        gaps = inner & (strides > 1)
        if gaps.any() and (inner & (strides == 1)).sum() >= REGULAR * inner.sum():
            warnings.warn(
                f"{table.place(self.order[gaps.argmax() + 1])}: the step skips a number, but is read as the "
                f"very next one ({gaps.sum():,} in all). If rows are lost, mark the row before as truncated",
                stacklevel=4,
            )


def _falls(step: NDArray, among: NDArray) -> float:
    """The share of those pairs of neighbouring rows [rows − 1] in which the step [rows] goes down."""
    return float((np.diff(step) < 0)[among].mean()) if among.any() else 0.0


def episode_ranks(table: Table, columns: Columns) -> NDArray | None:
    """[rows]: by label, so that the order of the rows makes no difference. None, without labels."""
    if (column := columns.parts.get("episode")) is None:
        return None
    codes, labels = table.labels(column)
    gaps = ["", *nones_among_numbers(labels)]
    table.require(
        np.array([label not in gaps for label in labels])[codes], "must label the row's episode", column
    )
    table.warn_of_lost_digits(column, labels)
    rank = {label: i for i, label in enumerate(sorted_names(labels))}
    return np.array([rank[label] for label in labels], dtype=np.int32)[codes]
