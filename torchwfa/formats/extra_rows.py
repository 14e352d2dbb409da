"""Rows that are no steps: totals, and whatever follows an episode's end."""

import contextlib
import itertools
import re
import warnings

import numpy as np
from numpy.typing import NDArray

from torchwfa.formats.columns import Columns
from torchwfa.formats.episodes import Episodes
from torchwfa.formats.table import Table

_TOTAL = re.compile(r"\b(?:(?:sub)?total[es]?|sum(?:me|a)?|somme|gesamt\w*|totaal|average|mean)\b", re.I)


def drop_totals(table: Table, columns: Columns) -> None:
    """A total has no action of its own, and either says what it is or is the last row and sums the others."""
    codes, actions = table.texts(columns.parts["action"])
    totals = np.zeros(len(table), dtype=bool)
    if (idle := np.array([not action for action in actions])[codes]).any():
        for name in itertools.filterfalse(table.holds_numbers, columns.used):
            cells, texts = table.texts(name)
            totals |= idle & np.array([bool(_TOTAL.search(text)) for text in texts])[cells]
    named = _TOTAL.search(actions[codes[-1]]) and np.count_nonzero(codes == codes[-1]) == 1
    if idle[-1] or named:
        with contextlib.suppress(ValueError):  # the rewards' faults are named later
            paid = table.numbers(columns.parts.get("reward") or columns.parts["cost"])
            totals[-1] |= np.isclose(paid[-1], paid[:-1].sum(), rtol=1e-4)
    if totals.any() and not totals.all():
        warnings.warn(
            f"{table.place(int(totals.argmax()))} is a total and not a step, so it is left out "
            f"({totals.sum():,} in all)",
            stacklevel=4,
        )
        table.keep(~totals)


def padding(table: Table, episodes: Episodes, flagged: NDArray, labels: NDArray | None) -> NDArray:
    """[rows]: whether each only repeats its episode's end. Other rows after an end are pointed out.

    flagged: [rows], whether each is marked as an end. labels: [rows], if episodes have them.
    """
    order, padded = episodes.order, np.zeros(len(table), dtype=bool)
    flags = flagged[order]
    if labels is None:
        _warn_of_repeated_ends(table, order, flags)
        return padded
    goes_on = np.append(False, np.diff(labels[order]) == 0)
    after_end = goes_on & np.roll(flags, 1)
    if not after_end.any():
        return padded
    place = table.place(order[after_end.argmax()])
    # A flag that turns true and then stays so. One that is true throughout may describe the whole episode.
    turns, stays = (flags & goes_on & ~after_end).any(), flags[after_end].all()
    if turns and stays and after_end.sum() > 1:
        padded[order] = after_end
        effect = f"All {padded.sum():,} such rows are marked as ends too, so they are left out as padding"
    else:
        effect = (
            f"It begins a new episode ({after_end.sum():,} in all). If such rows are padding, remove them; "
            "if the newest come first, give the option step; if they are new episodes, give each a label"
        )
    warnings.warn(f"{place} follows the end of its episode. {effect}", stacklevel=4)
    return padded


def _warn_of_repeated_ends(table: Table, order: NDArray, flags: NDArray) -> None:
    """Without labels, padding shows only in that an end is far likelier after an end than elsewhere."""
    repeats, fresh = flags[1:][flags[:-1]], flags[1:][~flags[:-1]]
    if repeats.sum() > 1 and len(fresh) and repeats.mean() >= max(0.5, 2 * fresh.mean()):
        place = table.place(order[1:][flags[:-1]][repeats.argmax()])
        warnings.warn(
            f"{place} is marked as an end, like the row before, "
            f"and is read as an episode of one step ({repeats.sum():,} in all). If such rows are padding, "
            "remove them",
            stacklevel=5,
        )
