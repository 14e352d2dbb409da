"""Find the table in a text file, and read its cells as labels, numbers or flags."""

import csv
import io
import itertools
import math
import re
from collections.abc import Collection
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from torchwfa.checks import MAX_STEPS, check_count
from torchwfa.data.names import tidy
from torchwfa.formats.tokens import is_number

MAX_FILE_BYTES = 2**32
_SEPARATORS = ",;\t|"
_HEAD_CHARACTERS, _HEAD_ROWS = 100_000, 100
_FLAGS = dict.fromkeys(("1", "true", "t", "yes", "y"), True) | dict.fromkeys(
    ("", "0", "false", "f", "no", "n"), False
)
_NOT_A_NUMBER = ("na", "n/a", "#n/a", "nan", "null", "none", "<na>")
_WHOLE = re.compile(r"([+-]?\d+)[.,]0{1,2}|([+-]?\d+)\.0{4,}|(0)\.000")
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")


class Table:
    """The rows under a file's header, without the empty ones.

    Attributes:
        names: the headers, in lower case and with underscores for spaces.
    """

    def __init__(self, path: Path, required: Collection[str]) -> None:
        """The header is the first row that names all the required columns."""
        self.path = path
        check_count(f"the size of {path} in bytes", path.stat().st_size, least=0, most=MAX_FILE_BYTES)
        try:
            with path.open(encoding="utf-8-sig") as file:
                self._separator, header_line, self.names = self._find_header(
                    file.read(_HEAD_CHARACTERS), required
                )
                file.seek(0)
                for _ in range(header_line - 1):
                    file.readline()
                # A spare column catches rows with a cell too many, which pandas would take for an index.
                frame = pd.read_csv(
                    file, sep=self._separator, names=range(len(self.names) + 1), dtype="category",
                    na_filter=False, skip_blank_lines=False, skipinitialspace=True, nrows=MAX_STEPS + 2,
                )  # fmt: skip
        except UnicodeDecodeError as error:
            raise ValueError(f"{path} is not UTF-8 text; save it as CSV UTF-8 ({error})") from None
        except pd.errors.ParserError as error:
            cause = re.sub(r"(?<=line )\d+", lambda line: str(int(line[0]) + header_line - 1), str(error))
            raise ValueError(f"{path}: a row does not fit the header: {cause.strip()}") from None
        check_count(f"the number of rows in {path}", len(frame) - 1, least=0, most=MAX_STEPS)

        self._texts = [[tidy(text) for text in frame[column].cat.categories] for column in frame]
        codes = [frame[column].cat.codes.to_numpy()[1:] for column in frame]
        filled = [
            np.array([*map(bool, texts), False])[own] for texts, own in zip(self._texts, codes, strict=True)
        ]
        rows = np.flatnonzero(np.any(filled, axis=0))
        self._codes, self._lines = [own[rows] for own in codes], rows + header_line + 1
        self.require(
            ~filled[-1][rows], "there are more cells than headers; quote any cell that holds the separator"
        )

    def __len__(self) -> int:
        return len(self._lines)

    def require(self, holds: NDArray, fault: str, column: str | None = None) -> None:
        """Name the line of the first row at which a condition [rows] fails, and its cell in that column."""
        if not holds.all():
            row, cell = int(holds.argmin()), ""
            if column is not None:
                codes, texts = self._column(column)
                cell = (
                    f"{column} {texts[codes[row]][:40]!r} " if texts[codes[row]] else f"the empty {column} "
                )
            raise ValueError(f"{self.path}, line {self._lines[row]}: {cell}{fault}")

    def labels(self, name: str) -> tuple[NDArray, list[str]]:
        """Each row's index [rows] into the column's labels. "1.0" is "1", and NA among numbers is ""."""
        codes, texts = self._column(name)
        texts = [match[match.lastindex or 0] if (match := _WHOLE.fullmatch(text)) else text for text in texts]
        words = {text for text in texts if text and not is_number(text)}
        if len(words) < len(set(texts) - {""}) and all(word.lower() in _NOT_A_NUMBER for word in words):
            texts = ["" if text in words else text for text in texts]
        merged, labels = pd.factorize(np.array(texts, dtype=object))
        return merged[codes], list(labels)

    def numbers(self, name: str) -> NDArray:
        """[rows], finite."""
        codes, texts = self._column(name)
        texts = [text.replace("−", "-") for text in texts]
        # The mark that this kind of file does not usually take for decimals might be grouping thousands.
        odd, usual = ".," if self._separator == ";" else ",."
        marked = [text for text in texts if odd in text]
        if marked and (any(usual in text for text in texts) or all(map(_GROUPED.fullmatch, marked))):
            plain = np.array([odd not in text for text in texts])
            advice = f"write decimals with {usual!r}, and thousands with nothing"
            self.require(plain[codes], f"is ambiguous: {advice}", name)
        texts = [text.replace(",", ".") for text in texts]
        values = np.array([float(text) if is_number(text) else math.nan for text in texts])[codes]
        self.require(np.isfinite(values), "is not a finite number", name)
        return values

    def flags(self, name: str) -> NDArray:
        """[rows], all false if there is no such column."""
        if name not in self.names:
            return np.zeros(len(self), dtype=bool)
        codes, labels = self.labels(name)
        known = np.array([label.lower() in _FLAGS for label in labels])
        self.require(known[codes], "is neither true nor false; write true, false, 1 or 0", name)
        return np.array([_FLAGS.get(label.lower(), False) for label in labels])[codes]

    def _column(self, name: str) -> tuple[NDArray, list[str]]:
        """Each row's index [rows] into the texts that occur."""
        if self.names.count(name) > 1:
            raise ValueError(f"{self.path} has two columns named {name}; remove or rename one")
        index = self.names.index(name)
        codes, used = pd.factorize(self._codes[index])
        return codes, [self._texts[index][code] if code >= 0 else "" for code in used]

    def _find_header(self, head: str, required: Collection[str]) -> tuple[str, int, list[str]]:
        """The separator, the header's line, and its names."""
        rows = [
            (separator, line, [_header_name(cell) for cell in cells])
            for line, text in enumerate(itertools.islice(io.StringIO(head), _HEAD_ROWS), start=1)
            for separator in _SEPARATORS
            for cells in csv.reader([text], delimiter=separator, skipinitialspace=True)
        ]
        if not head.strip():
            raise ValueError(f"{self.path} is empty")
        best = max(rows, key=lambda row: (len(set(required) & set(row[2])), len(row[2]) > 1))
        if absent := [name for name in required if name not in best[2]]:
            found = ", ".join(name[:40] for name in best[2][:20])
            raise ValueError(
                f"{self.path} has no {absent[0]} column; line {best[1]} names: {found}. Rename one"
            )
        return best


def _header_name(cell: str) -> str:
    return re.sub(r"[\s_-]+", "_", cell.strip().lower())
