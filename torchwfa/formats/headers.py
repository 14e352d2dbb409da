"""The names of a table's columns, and which row holds them."""

import re
from collections.abc import Collection, Iterable

from torchwfa.data.names import tidy

HEAD_ROWS = 100
"""The header is among this many first rows."""

_COMMENT_MARK = re.compile(r"^(?:#+|%+|//)_?(?=.)")


def header_name(cell: object) -> str:
    """In lower case, and with underscores for spaces."""
    return re.sub(r"[\s_-]+", "_", tidy(cell).lower())


def header_names(cells: Iterable[object], expected: Collection[str]) -> list[str]:
    """Without a comment's mark before the first, as numpy.savetxt writes, unless it is part of the name."""
    names = list(map(header_name, cells))
    if names and names[0] not in expected and (bare := _COMMENT_MARK.sub("", names[0])) not in names:
        names[0] = bare
    return names


def likeness(names: list[str], expected: Collection[str]) -> tuple[int, int]:
    """The header is the first row that names the most expected columns, and then has the most words."""
    return len(set(expected) & set(names)), sum(name[:1].isalpha() for name in names)
