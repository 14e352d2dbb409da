"""Rows of a CSV file that pandas reads without a word, though they are short, cut or run together."""

import csv
import itertools
import warnings
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from torchwfa.checks import MAX_STEPS, check_cells, check_count
from torchwfa.formats.table import MAX_FILE_BYTES, Table, is_written_number
from torchwfa.formats.text_files import blocks, opened_text


class RowShapes:
    """One pass over the lines below the header, which also refuses a file that is too large to parse."""

    def __init__(self, path: Path, encoding: str | None, separator: str, above: int, width: int) -> None:
        """above: the number of lines up to the first row. width: the number of headers."""
        self._path, self._encoding, self._separator = path, encoding, separator
        self._above, self._width = above, width
        others = bytes(set(range(256)) - set(f"{separator}\n".encode()))
        counts, lines, pending, block = [np.zeros(0, np.int32)], 0, 0, ""
        for block in blocks(path, encoding, MAX_FILE_BYTES):
            marks = np.frombuffer(block.encode().translate(None, others), np.uint8)
            ends = np.append(-1 - pending, np.flatnonzero(marks == ord("\n")))
            counts.append(np.diff(ends).astype(np.int32))
            lines, pending = lines + len(ends) - 1, len(marks) - 1 - ends[-1]
            check_count(f"the number of rows in {path}", max(lines - above, 0), least=0, most=MAX_STEPS)
        check_cells(f"the table in {path}", lines, width, limit=MAX_FILE_BYTES)
        self._finished = block.endswith("\n")
        self._cells = np.concatenate([*counts, np.array([pending + 1] * (not self._finished), np.int32)])[
            above:
        ]

    def check(self, table: Table, rows: int, last_column: str | None) -> None:
        """rows: as parsed, with the empty ones. last_column: the file's, if a cut there would matter."""
        aligned = len(self._cells) == rows and self._separator != " "
        cells = (self._cells if aligned else self._counted_with_quotes(rows))[table.index - self._above - 1]
        short = cells < self._width
        in_last_row = not self._finished and len(table) > 0 and table.index[-1] == self._above + rows
        if short.any():
            row = int(short.argmax())
            fault = f"{table.place(row)} has only {cells[row]} of the header's {self._width} cells"
            if in_last_row and row == len(table) - 1:
                raise ValueError(
                    f"{fault}, and no line end: the file seems cut short. Complete the row, or remove it"
                )
            warnings.warn(
                f"{fault} ({short.sum():,} such rows in all). The last ones are taken as empty; if the row "
                "was cut short or has lost a cell, mend or remove it",
                stacklevel=5,
            )
        elif in_last_row and last_column is not None and _ends_oddly(table, last_column):
            warnings.warn(
                f"{table.place(len(table) - 1)} has no line end, so its {last_column} may be cut short. If "
                "it is whole, end the line",
                stacklevel=5,
            )

    def _counted_with_quotes(self, rows: int) -> NDArray:
        """[rows] of cells. Two stray quotes, such as ditto marks, make one cell of all between them."""
        counts, done, stray = np.full(rows, self._width), 0, None
        with opened_text(self._path, self._encoding) as file:
            lines = itertools.islice(file, self._above, None)
            reader = csv.reader(lines, delimiter=self._separator, skipinitialspace=True)
            try:
                for row, cells in enumerate(itertools.islice(reader, rows)):
                    counts[row] = len(cells)
                    if stray is None and reader.line_num > done + 1 and any(map(self._holds_rows, cells)):
                        stray = done
                    done = reader.line_num
            except csv.Error:  # a cell too long for it is as suspect
                stray = done if stray is None else stray
        if stray is not None:
            warnings.warn(
                f"{self._path}, line {self._above + stray + 1}: a quote opens a cell that seems to hold the "
                "rows below, which are then not read. If it is a stray one, remove it",
                stacklevel=6,
            )
        return counts

    def _holds_rows(self, cell: str) -> bool:
        return "\n" in cell and cell.count(self._separator) >= self._width - 1


def _ends_oddly(table: Table, column: str) -> bool:
    """Whether no other row has the last one's cell, which is a number or the beginning of another."""
    if table.holds_numbers(column):
        return True
    codes, texts = table.texts(column)
    last = texts[codes[-1]]
    if np.count_nonzero(codes == codes[-1]) > 1:
        return False
    return is_written_number(last) or any(text != last and text.startswith(last) for text in texts)
