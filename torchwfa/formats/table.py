"""A table's cells as labels, numbers, times or flags, whatever it was read from."""

import contextlib
import math
import re
import warnings
from collections.abc import Callable, Collection, Iterable, Sequence
from decimal import Decimal

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from torchwfa.data.names import NOT_A_NUMBER, tidy
from torchwfa.formats.times import NOT_A_TIME, iso_times, months_or_numbers, parse_times
from torchwfa.formats.tokens import is_number

MAX_FILE_BYTES = 2**32
NONE = "none"
"""Among numbers it may be a value, as of a dose, or a gap."""
EXACT_IN_A_FLOAT = 2**53
_TRUE = (
    "true",
    "t",
    "yes",
    "y",
    "on",
    "wahr",
    "vrai",
    "verdadero",
    "verdadeiro",
    "vero",
    "waar",
    "ja",
    "oui",
)
_FALSE = ("", NONE, "false", "f", "no", "n", "off", "falsch", "faux", "falso", "onwaar", "nein", "nee", "non")
_WHOLE = re.compile(r"([+-]?\d+)[.,]0{1,2}|([+-]?\d+)\.0{4,}|(0)\.000")
_SCIENTIFIC = re.compile(r"[+-]?\d(?:\.\d+)?[eE][+-]\d\d?", re.ASCII)
_FLAG_NUMBER = re.compile(r"[+-]?([01])(?:[.,]0*)?")
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_IN_THOUSANDS = re.compile(
    r"[+−-]?[1-9]\d{0,2}(?:([.,])\d{3}(?:\1\d{3})*(?!\1)[.,]\d+|([\s'’])\d{3}(?:\2\d{3})*(?:[.,]\d+)?"
    r"|([.,])\d{3}(?:\3\d{3})+)"
)


class Table:
    """A frame's rows, without the empty ones. A column holds text, or has a type of its own.

    Args:
        source: what messages call the table.
        frame: its columns are named as by `header_name`, and its index names each row for messages.
        unit: what messages call a row.
        decimal: the mark that this kind of file usually takes for decimals.
        locate: where a row is, from its index, if the source and the unit do not say.
        unread: columns that do not keep a row from being empty.
    """

    def __init__(
        self,
        source: str,
        frame: pd.DataFrame,
        unit: str = "row",
        decimal: str = ".",
        locate: Callable[[int], str] | None = None,
        unread: Collection[str] = (),
    ) -> None:
        self.source, self.decimal = source, decimal
        self._locate = locate or (lambda label: f"{source}, {unit} {label}")
        self._frame = frame
        self.faults: dict[int, str] | None = None
        """If it is set, `require` notes each row's first fault here, and does not raise."""
        self._factors: dict[str, tuple[NDArray, list[str]]] = {}
        first, *others = (name for name in frame.columns if name not in unread)
        empty = np.flatnonzero(~self.filled(first))
        for name in others:
            empty = empty[_blank(frame[name].iloc[empty])]
        if len(empty):
            self.keep(~np.isin(np.arange(len(frame)), empty))

    def keep(self, rows: NDArray) -> None:
        """Drop the rows at which this [rows] is false."""
        self._frame, self._factors = self._frame.iloc[np.flatnonzero(rows)], {}

    @property
    def index(self) -> NDArray:
        """[rows]: what messages call each."""
        return self._frame.index.to_numpy()

    def __len__(self) -> int:
        return len(self._frame)

    def __contains__(self, name: object) -> bool:
        return name in self._frame

    def place(self, row: int) -> str:
        return self._locate(self._frame.index[row : row + 1].tolist()[0])

    def require(self, holds: NDArray, fault: str, column: str | None = None) -> None:
        """Name the first row at which a condition [rows] fails, and its cell in that column."""
        for row in (
            () if holds.all() else np.flatnonzero(~holds)[: 1 if self.faults is None else None].tolist()
        ):
            cell = ""
            if column is not None:
                text = _text(self._frame[column].iloc[row])
                cell = f"{column} {text[:40]!r} " if text else f"the empty {column} "
            if self.faults is None:
                raise ValueError(f"{self.place(row)}: {cell}{fault}")
            self.faults.setdefault(row, f"{self.place(row)}: {cell}{fault}")

    def filled(self, name: str) -> NDArray:
        """[rows]"""
        if self._frame[name].dtype.kind != "O":
            return self._frame[name].notna().to_numpy()
        codes, texts = self.texts(name)
        return np.array([bool(text) for text in texts], dtype=bool)[codes]

    def holds_numbers(self, name: str) -> bool:
        """Whether the column's own type is a number."""
        return self._frame[name].dtype.kind in "iuf"

    def holds_times(self, name: str) -> bool:
        """Whether the `moments` of the column would be times, and not plain numbers."""
        return not self.holds_numbers(name) and not is_written_number(_text(self._frame[name].iloc[0]))

    def labels(self, name: str, missing: Collection[str] = ()) -> tuple[NDArray, list[str]]:
        """Each row's index [rows] into the column's labels. "1.0" is "1", and NA among numbers is ""."""
        codes, texts = self.texts(name)
        texts = [text if text.isdigit() else _without_zero_fraction(text) for text in texts]
        texts = ["" if text in missing else text for text in texts]
        gaps = {text for text in texts if text.lower() in NOT_A_NUMBER}
        if gaps and _all_numbers(set(texts) - gaps):
            texts = ["" if text in gaps else text for text in texts]
        merged, labels = pd.factorize(np.array(texts, dtype=object))
        return merged.astype(np.int32)[codes], list(labels)

    def warn_of_lost_digits(self, name: str, labels: list[str]) -> None:
        """Long ids that were stored as floats, here or by a spreadsheet, may have become equal."""
        dtype = self._frame[name].dtype
        exact = 2**24 if getattr(dtype, "itemsize", 8) == 4 else EXACT_IN_A_FLOAT
        if dtype.kind == "f":
            rounded = [label for label in labels if label and exact <= abs(float(label))]
        else:
            written = (text for text in self.texts(name)[1] if "+" in text and _SCIENTIFIC.fullmatch(text))
            rounded = [text for text in written if abs(float(text)) >= min(exact, 10 ** len(text))]
        if rounded:
            warnings.warn(
                f"{self.source}: the {name} column holds {rounded[0]} as a float, which has too few digits "
                "for it, so different values may have become one. Store them as integers or as text",
                stacklevel=5,
            )

    def numbers(self, name: str, missing: Collection[str] | None = None) -> NDArray:
        """[rows] of finite floats. Given `missing`, those cells are NaN, as are empty ones and NA."""
        column, gaps = self._frame[name], ("", NONE, *NOT_A_NUMBER)
        if column.dtype.kind in "biuf":
            single = column.dtype.kind == "f" and getattr(column.dtype, "itemsize", 8) == 4
            values = column.to_numpy(np.float32 if single else np.float64, na_value=np.nan, copy=True)
            absent = np.isnan(values)
        else:
            codes, texts = self.texts(name)
            absent = np.array([text.lower() in gaps or text in (missing or ()) for text in texts])[codes]
            values = self._parsed(name, codes, texts)
            nones = [text for text in texts if text.lower() == NONE and text not in (missing or ())]
            if nones and missing is not None:
                warnings.warn(
                    f"{self.source}: among the measurements in the {name} column, {nones[0]!r} is taken as "
                    "no reading. If it means 0, write that; if not, list it in the option missing",
                    stacklevel=6,
                )
        if missing is None:
            self.require(
                np.isfinite(values), "is not a finite number; write it like -1250.5, with no unit", name
            )
            return values
        absent |= np.isin(
            values, np.array([float(text) for text in missing if is_number(text)], values.dtype)
        )
        advice = "if it stands for no reading, list it in the option missing"
        self.require(np.isfinite(values) | absent, f"is not a finite number; {advice}", name)
        values[absent] = np.nan
        return values

    def moments(self, name: str) -> NDArray:
        """[rows] of numbers in the order of the column, which holds numbers, dates or times."""
        column = self._frame[name]
        periods = isinstance(column.dtype, pd.PeriodDtype)
        if periods or column.dtype.kind in "iumM":
            self.require(column.notna().to_numpy(), "gives no order", name)
            if column.dtype.kind in "iu":
                return column.to_numpy(np.int64 if column.max() < 2**63 else np.float64)
            index = pd.DatetimeIndex if column.dtype.kind == "M" else pd.TimedeltaIndex
            return (pd.PeriodIndex if periods else index)(column).asi8
        if not self.holds_times(name):
            numbers = self.numbers(name)
            if not self.holds_numbers(name) and np.abs(numbers).max() >= EXACT_IN_A_FLOAT:
                codes, labels = self.labels(name)
                with contextlib.suppress(ValueError, OverflowError):  # floats may tie, but never swap
                    return np.array(list(map(int, labels)), np.int64)[codes]
            return months_or_numbers(numbers)
        if isinstance(column.iloc[0], str) and (iso := iso_times(column.to_numpy(object))) is not None:
            return iso  # without a look at each text, since every row may have its own
        codes, texts = self.texts(name)
        readings = parse_times(np.array(texts, dtype=object))
        advice = "write dates as 2024-12-31 or 2024-12-31 23:59"
        self.require((readings[0] != NOT_A_TIME)[codes], f"is not a number, a date or a time; {advice}", name)
        if len(readings) > 1:
            alike = np.equal(*(np.unique(own, return_inverse=True)[1] for own in readings))
            self.require(alike[codes], f"may have the day or the month first; {advice}", name)
        return readings[0][codes]

    def flags(self, name: str | None) -> NDArray:
        """[rows], all false if there is no such column."""
        if name is None:
            return np.zeros(len(self), dtype=bool)
        codes, labels = self.labels(name)
        truths = list(map(_truth, labels))
        known = np.array([truth is not None for truth in truths])
        self.require(known[codes], "is neither true nor false; write true, false, 1 or 0", name)
        return np.array(truths, dtype=bool)[codes]

    def texts(self, name: str) -> tuple[NDArray, list[str]]:
        """Each row's index [rows] into the texts that occur."""
        if name not in self._factors:
            codes, cells = _factorized(self._frame[name])
            self._factors[name] = codes.astype(np.min_scalar_type(-len(cells) - 1)), list(map(_text, cells))
        return self._factors[name]

    def _parsed(self, name: str, codes: NDArray, texts: list[str]) -> NDArray:
        """[rows], with NaN for a text that is no number."""
        # The mark that this kind of file does not usually take for decimals might be grouping thousands.
        usual, odd = self.decimal, ".,".replace(self.decimal, "")
        numbers = [text.replace("−", "-") if is_written_number(text) else _ungrouped(text) for text in texts]
        marked = [text for text in numbers if odd in text]
        if marked and (any(usual in text for text in numbers) or all(map(_GROUPED.fullmatch, marked))):
            plain = np.array([odd not in text for text in numbers])
            advice = f"write decimals with {usual!r}, and thousands with nothing"
            self.require(plain[codes], f"is ambiguous: {advice}", name)
        if not marked:
            self._warn_of_thousands(name, numbers)
        return np.array([float(text.replace(",", ".")) if text else math.nan for text in numbers])[codes]

    def _warn_of_thousands(self, name: str, numbers: list[str]) -> None:
        """Whoever writes 1.200 for 1.2 would write 950.000 too."""
        if not all(_GROUPED.fullmatch(text) for text in numbers if self.decimal in text):
            return
        padded = [text for text in numbers if self.decimal in text and text.endswith("0")]
        if padded and any(self.decimal not in text and abs(float(text or 0)) >= 100 for text in numbers):
            warnings.warn(
                f"{self.source}: in the {name} column, the mark in {padded[0]} is read as a decimal one. "
                "If it groups thousands, remove it",
                stacklevel=6,
            )


def joined(frames: Iterable[pd.DataFrame]) -> pd.DataFrame:
    """pandas would make floats of signed integers beside unsigned ones or floats, and so merge long ids."""
    parts = list(frames)
    for name in parts[0].columns:
        columns = [part[name] for part in parts if name in part]
        if len({column.dtype.kind for column in columns}) > 1 and any(map(_too_long_for_floats, columns)):
            parts = [part.astype({name: object}) if name in part else part for part in parts]
    return pd.concat(parts)


def _too_long_for_floats(column: pd.Series) -> bool:
    return column.dtype.kind in "iu" and bool((column.astype(float).abs() >= EXACT_IN_A_FLOAT).any())


def nones_among_numbers(labels: Collection[str]) -> list[str]:
    nones = [label for label in labels if label.lower() == NONE]
    return nones if nones and _all_numbers(labels) else []


def _all_numbers(texts: Iterable[str]) -> bool:
    stated = [text for text in texts if text.lower() not in ("", NONE)]
    return bool(stated) and all(map(is_written_number, stated))


def _without_zero_fraction(text: str) -> str:
    """1.0 and 1.0e+00 as 1."""
    if match := _WHOLE.fullmatch(text):
        return match[match.lastindex or 0]
    if _SCIENTIFIC.fullmatch(text) and (number := Decimal(text)) == int(number):
        return str(int(number))
    return text


def _truth(label: str) -> bool | None:
    if number := _FLAG_NUMBER.fullmatch(label):
        return number[1] == "1"
    return label.lower() in _TRUE if label.lower() in _TRUE + _FALSE else None


def is_written_number(text: str) -> bool:
    """With either mark for decimals, and either minus sign."""
    return is_number(text.replace(",", ".").replace("−", "-"))


def _ungrouped(text: str) -> str:
    """1,250.75 or 1 250 without its separator of thousands, which cannot be mistaken; or else nothing."""
    match = _IN_THOUSANDS.fullmatch(text)
    return text.replace(match[1] or match[2] or match[3], "").replace("−", "-") if match else ""


def _factorized(column: pd.Series) -> tuple[NDArray, Sequence[object]]:
    try:
        codes, cells = pd.factorize(column)
    except (TypeError, NotImplementedError):
        raise ValueError(
            f"the {column.name} column holds lists; give each entry a column of its own"
        ) from None
    # Through tolist, a float32 0.1 would become 0.10000000149.
    found = list(cells.to_numpy()) if cells.dtype.kind == "f" else cells.tolist()
    return codes, [*found, ""] if (codes < 0).any() else found


def _blank(column: pd.Series) -> NDArray:
    if column.dtype.kind != "O" or not len(column):
        return column.isna().to_numpy()
    codes, cells = _factorized(column)
    return np.array([isinstance(cell, str) and not cell.strip() for cell in cells], dtype=bool)[codes]


def _text(cell: object) -> str:
    if isinstance(cell, str):
        return tidy(cell)
    if pd.isna(cell) is True:
        return ""
    if isinstance(cell, Decimal):  # a database pads it to its column's scale
        return re.sub(r"\.0*$|(\.\d*[1-9])0+$", r"\1", f"{cell:f}")
    return str(cell).removesuffix(".0") if isinstance(cell, float | np.floating) else tidy(cell)
