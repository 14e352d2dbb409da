"""Find the table in a CSV or TSV file."""

import csv
import io
import itertools
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from torchwfa.checks import MAX_STEPS
from torchwfa.data.bins import FEW_VALUES
from torchwfa.data.names import NOT_A_NUMBER
from torchwfa.formats.columns import Columns
from torchwfa.formats.headers import HEAD_ROWS, header_names, likeness
from torchwfa.formats.row_shapes import RowShapes
from torchwfa.formats.table import EXACT_IN_A_FLOAT, NONE, Table
from torchwfa.formats.text_files import opened_text
from torchwfa.formats.unread import SUSPECT_ROWS, with_suspects

_SEPARATORS = ",;\t|"
_HEAD_CHARACTERS = 100_000
_SAMPLE_ROWS = 10_000
_GAPS = ["", "NaN", *NOT_A_NUMBER, *(word.upper() for word in NOT_A_NUMBER)]
_SURPLUS = " surplus"


class _Header(NamedTuple):
    likeness: tuple[int, ...]
    separator: str
    line: int
    height: int
    """A quoted header may be wrapped over several lines."""
    names: list[str]


class DelimitedFile:
    """A file whose separator and header are those that best fit the expected columns.

    Attributes:
        names: the headers, as by `header_names`.
    """

    def __init__(self, path: Path, expected: Collection[str], encoding: str | None) -> None:
        self._path, self._encoding = path, encoding
        with opened_text(path, encoding) as file:
            head = file.read(_HEAD_CHARACTERS).removeprefix("\ufeff")
        if not head.strip():
            raise ValueError(f"{path} is empty")
        lines = list(itertools.islice(io.StringIO(head), HEAD_ROWS))
        header, spaced = (_likeliest(lines, marks, expected) for marks in (_SEPARATORS, " "))
        if header.likeness[0] == 0 and spaced.likeness[0] > 1:  # any title has spaces, so they come last
            header = spaced
        self._separator, self.names = header.separator, header.names
        self._header_line, self._first_line = header.line, header.line + header.height
        self._decimal = "," if self._separator == ";" else "."
        self._shapes = RowShapes(path, encoding, self._separator, self._first_line - 1, len(self.names))

    def table(self, columns: Columns, missing: set[str]) -> tuple[Table, Columns]:
        """The columns that are read, and those of the others that are worth a look.

        Cells are kept as text, so that faults can be named. But in a long file, a column that begins with
        many different numbers is parsed as it is read, which is many times as fast and as small.
        """
        # With the header as its first row, lest pandas take the extra cells of a long first row for an index.
        frame = self._frame(columns.kept, self._header_line, _SAMPLE_ROWS).iloc[1:]
        frame.index = pd.RangeIndex(self._first_line, self._first_line + len(frame))
        table = self._checked(frame, columns)
        columns = with_suspects(columns, self._checked(frame.iloc[:SUSPECT_ROWS], columns))
        if len(frame) + 1 >= _SAMPLE_ROWS:
            frame = self._long_frame(table, columns, missing)
            table = self._checked(frame, columns)
        last = self.names[-1]
        parts = {column: part for part, column in columns.parts.items()}
        # Whatever is left of a flag still reads the same, or is refused.
        is_flag = parts.get(last) in ("terminated", "truncated") and len(table) and table.filled(last)[-1]
        self._shapes.check(table, len(frame), last if last in columns.used and not is_flag else None)
        return table, columns

    def _long_frame(self, sample: Table, columns: Columns, missing: set[str]) -> pd.DataFrame:
        counts = [*columns.numeric, *columns.unread]
        types = {
            name: kind
            for name in (*counts, *columns.readings)
            if (kind := _number_type(sample, name, missing, whole=name in counts))
        }
        texts = {name: sample.texts(name)[1] for name in types}
        marks = {mark for mark in ".," for cells in texts.values() if any(mark in cell for cell in cells)}
        gaps = {self.names.index(name): [""] for name in types}
        for name in set(types) & set(columns.readings):
            # A none that the sample holds has been pointed out.
            nones = [cell for cell in texts[name] if cell.lower() == NONE]
            gaps[self.names.index(name)] += [*_GAPS, *missing, *nones]
        try:
            return self._frame(
                columns.kept, self._first_line, MAX_STEPS, types, na_filter=bool(types), na_values=gaps,
                decimal=marks.pop() if len(marks) == 1 else self._decimal,
            )  # fmt: skip
        except _Unparsed:
            return self._frame(columns.kept, self._first_line, MAX_STEPS)

    def _frame(
        self, columns: list[str], line: int, rows: int, parsed: dict[str, str] | None = None, **options: Any
    ) -> pd.DataFrame:
        """From that line on. parsed: the type of each that is not text. A spare column catches long rows."""
        kept = [*map(self.names.index, columns), len(self.names)]
        # Of a column that is not used, such as an id or a note, only one byte is kept.
        types = dict.fromkeys(range(len(self.names)), "S1") | dict.fromkeys(kept, "object")
        types |= {self.names.index(name): kind for name, kind in (parsed or {}).items()}
        with opened_text(self._path, self._encoding) as file:
            for _ in range(line - 1):
                file.readline()
            if line == self._header_line and self._separator == " ":  # its # would be one cell more
                file = io.StringIO("".join(itertools.islice(file, rows)).lstrip("#%/ "))
            try:
                frame = pd.read_csv(
                    file, sep=self._separator, names=range(len(types)), dtype=types, nrows=rows,
                    keep_default_na=False, skip_blank_lines=False, skipinitialspace=True,
                    **{"na_filter": False} | options,
                )  # fmt: skip
            except pd.errors.ParserError as error:
                raise self._misfit(str(error), line) from None
            except (ValueError, OverflowError) as error:
                raise _Unparsed(f"{self._path}: {error}") from None
        frame = frame[kept].set_axis([*columns, _SURPLUS], axis="columns")
        frame.index = pd.RangeIndex(line, line + len(frame))
        return frame

    def _misfit(self, error: str, first_line: int) -> ValueError:
        if unclosed := re.search(r"EOF inside string starting at row (\d+)", error):
            place = f"{self._path}, line {int(unclosed[1]) + first_line}"
            return ValueError(f"{place}: a quote is never closed; close it, or remove it")
        cause = re.sub(r"(?<=line )\d+", lambda number: str(int(number[0]) + first_line - 1), error)
        return ValueError(f"{self._path}: a row does not fit the header: {cause.strip()}")

    def _checked(self, frame: pd.DataFrame, columns: Columns) -> Table:
        table = Table(str(self._path), frame, "line", self._decimal, unread=columns.unread)
        fault = "there are more cells than headers; quote any cell that holds the separator"
        table.require(~table.filled(_SURPLUS), fault)
        return table


class _Unparsed(ValueError):
    """A cell is no number, in a column that was being parsed as it was read."""


def _likeliest(lines: list[str], separators: str, expected: Collection[str]) -> _Header:
    headers = []
    for above, separator in itertools.product(range(len(lines)), separators):
        first = lines[above].lstrip("#%/ ") if separator == " " else lines[above]
        reader = csv.reader([first, *lines[above + 1 :]], delimiter=separator, skipinitialspace=True)
        names = header_names(next(reader), expected)
        # A comment may list the columns above the real header.
        score = (*likeness(names, expected), not lines[above].startswith(("#", "%", "/")))
        headers.append(_Header(score, separator, above + 1, reader.line_num, names))
    return max(headers, key=lambda header: header.likeness)


def _number_type(sample: Table, name: str, missing: set[str], *, whole: bool) -> str | None:
    """If a column holds many different numbers, and nothing else. whole: whether whole ones count."""
    if len(sample.texts(name)[1]) <= FEW_VALUES:
        return None
    try:
        numbers = sample.numbers(name, missing)
    except ValueError:
        return None
    if len(pd.unique(numbers if whole else numbers[numbers % 1 > 0])) <= FEW_VALUES:
        return None
    return "int64" if whole and (abs(numbers) >= EXACT_IN_A_FLOAT).any() else "float64"
