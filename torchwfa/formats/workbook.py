"""Find the table in an Excel workbook."""

import warnings
import zipfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

import pandas as pd

from torchwfa.checks import check_cells, check_count
from torchwfa.formats.headers import HEAD_ROWS, header_names, likeness

SUFFIXES = (".xlsx", ".xlsm")
MAX_UNPACKED_BYTES, MAX_SHEET_CELLS = 2**29, 2**26


def workbook_frame(path: Path, expected: Collection[str]) -> pd.DataFrame:
    """The rows below the likeliest header of any sheet, numbered as Excel shows them."""
    with _explained(path), zipfile.ZipFile(path) as archive:
        size = sum(part.file_size for part in archive.infolist())
    check_count(f"the unpacked size of {path} in bytes", size, least=0, most=MAX_UNPACKED_BYTES)
    with _explained(path):
        book = pd.ExcelFile(path, engine="openpyxl")
    with book:
        with _explained(path):
            shapes = {tab.title: (tab.max_row or 0, tab.max_column or 0) for tab in book.book.worksheets}
            heads = pd.read_excel(book, None, header=None, dtype=object, na_filter=False, nrows=HEAD_ROWS)
        scores = {
            (sheet, row): likeness(header_names(cells, expected), expected)
            for sheet, head in heads.items()
            for row, cells in enumerate(head.to_numpy())
        }
        if not scores:
            raise ValueError(f"{path} is empty")
        sheet, row = max(scores, key=scores.__getitem__)
        advice = "delete the unused rows and columns, or save the sheet as CSV"
        check_cells(f"the sheet {sheet} of {path}", *shapes[sheet], limit=MAX_SHEET_CELLS, advice=advice)
        with _explained(path):
            cells = pd.read_excel(book, sheet, header=None, dtype=object, na_filter=False)
    alike = {name for (name, _), score in scores.items() if score[0] == scores[sheet, row][0] > 0}
    if others := sorted(alike - {sheet}):
        warnings.warn(
            f"{path}: only the sheet {sheet} is read, though {others[0]} has such columns too. For another, "
            "or several, pass a DataFrame from pandas.read_excel",
            stacklevel=4,
        )
    cells.index += 1
    return cells.iloc[row + 1 :].set_axis(list(cells.iloc[row]), axis="columns")


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except ImportError:
        raise ValueError(f"reading {path} needs openpyxl: pip install 'torchwfa[excel]'") from None
    except Exception as error:  # a foreign file can fail in any way
        raise ValueError(f"{path} is damaged, or is not an Excel workbook: {error}") from error
