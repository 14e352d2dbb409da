"""A log with one JSON object on each line."""

import io
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd

from torchwfa.checks import MAX_STEPS, check_cells, check_count
from torchwfa.formats.text_files import blocks, opened_text

SUFFIXES = {".json", ".jsonl", ".ndjson"}
MAX_CHARACTERS = 2**29
_BATCH_LINES = 2000


def json_frame(path: Path, encoding: str | None) -> pd.DataFrame:
    """Its index is the number of each line."""
    count = sum(block.count("\n") for block in blocks(path, encoding, MAX_CHARACTERS))
    check_count(f"the number of lines in {path}", count, least=0, most=MAX_STEPS)
    records: dict[int, dict[str, Any]] = {}
    with opened_text(path, encoding) as file:
        lines = ((number, line.lstrip("\ufeff")) for number, line in enumerate(file, 1) if line.strip())
        while batch := dict(islice(lines, _BATCH_LINES)):
            records |= _parsed(path, batch)
    if not records:
        raise ValueError(f"{path} is empty")
    check_cells(f"the table in {path}", len(records), len(set().union(*records.values())))
    return pd.DataFrame(list(records.values()), index=list(records), dtype=object)


def _parsed(path: Path, lines: dict[int, str]) -> dict[int, dict[str, Any]]:
    """As a Series of dicts: in a frame, one null would turn a column's whole numbers into floats."""
    try:
        objects = pd.read_json(
            io.StringIO("".join(lines.values())),
            lines=True,
            typ="series",
            dtype=False,
            precise_float=True,
        )
        if not all(isinstance(each, dict) for each in objects):
            raise ValueError("it holds something else")
        return dict(zip(lines, objects, strict=True))
    except (ValueError, TypeError) as error:
        if len(lines) > 1:  # pandas does not say which line it was
            return {number: _parsed(path, {number: line})[number] for number, line in lines.items()}
        raise ValueError(
            f"{path}, line {min(lines)}: expected one whole JSON object ({error}); mend or remove the line"
        ) from None
