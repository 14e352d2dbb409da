"""Parquet files that hold one log between them, read a batch of rows at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import pandas as pd

from torchwfa.formats.columns import Columns
from torchwfa.formats.headers import header_name
from torchwfa.formats.minari_dataset import minari_data
from torchwfa.formats.parquet_folder import NEEDS_PYARROW, files_below
from torchwfa.formats.table import Table
from torchwfa.formats.unread import SUSPECT_ROWS, with_suspects

_BATCH_ROWS, _BUFFER_BYTES = 65_536, 2**16


def holds_parquet(path: Path) -> bool:
    """Whether it is a folder that can only be read as Parquet files."""
    return path.is_dir() and minari_data(path) is None


class ParquetFiles:
    """One file; or those in a folder and below it, in the order of their names, with numbers by value.

    A folder named like `machine=7` gives the files in it that column, as Spark and pyarrow intend.
    """

    def __init__(self, path: Path, options: dict[str, Any]) -> None:
        """options: those of `read_log` that name columns."""
        self._root, self.source = path, str(path)
        self._paths = [path] if path.is_file() else files_below(path)
        if not self._paths:
            raise ValueError(f"{path} holds no Parquet files, and is not a Minari dataset")
        counts, found = [], dict[tuple[str, ...], Columns]()
        bulky: set[str] = set()
        for own in self._paths:
            with opened(own) as file:
                counts.append(file.metadata.num_rows)
                bulky |= _bulky(file.schema_arrow)
                names = (*map(header_name, file.schema_arrow.names), *self._partition(own, file))
            if names not in found:
                found[names] = Columns.find(str(own), list(names), options)
            first = next(iter(found.values()))
            if odd := set(found[names].used) ^ set(first.used):
                raise ValueError(f"only one of {self._paths[0]} and {own} has a {min(odd)} column")
        shared = set.intersection(*(set(each.unread) for each in found.values())) - bulky
        self.columns = first._replace(unread=tuple(name for name in first.unread if name in shared))
        self._firsts = np.cumsum([0, *counts])
        self.num_rows = int(self._firsts[-1])
        if not self.num_rows:
            raise ValueError(f"{path} is empty: it has columns, but no steps")
        self.columns = with_suspects(self.columns, self.table(next(self.frames(SUSPECT_ROWS))))

    def frames(self, batch_rows: int = _BATCH_ROWS) -> Iterator[pd.DataFrame]:
        """The columns that are kept. The index counts rows from the beginning of the first file."""
        for path, row in zip(self._paths, self._firsts.tolist(), strict=False):
            with opened(path) as file:
                stored = [name for name in file.schema_arrow.names if header_name(name) in self.columns.kept]
                constants = {
                    n: own for n, own in self._partition(path, file).items() if n in self.columns.kept
                }
                for batch in file.iter_batches(batch_rows, columns=stored, use_threads=False):
                    frame = as_frame(batch, ignore_metadata=True, use_threads=False)
                    frame.index = pd.RangeIndex(row, row := row + len(frame))
                    yield frame.rename(columns=header_name).assign(**constants)

    def table(self, frame: pd.DataFrame) -> Table:
        """Of some rows from `frames`. Its messages name the file, and the row within that."""
        return Table(self.source, frame, locate=self._place, unread=self.columns.unread)

    def _place(self, row: int) -> str:
        file = int(np.searchsorted(self._firsts, row, side="right")) - 1
        return f"{self._paths[file]}, row {row - self._firsts[file]}"

    def _partition(self, path: Path, file: Any) -> dict[str, str]:
        pairs = (name.split("=", 1) for name in path.relative_to(self._root).parts[:-1] if "=" in name)
        stored = set(map(header_name, file.schema_arrow.names))
        columns = {header_name(unquote(name)): unquote(value) for name, value in pairs}
        return {
            n: own.replace("__HIVE_DEFAULT_PARTITION__", "") for n, own in columns.items() if n not in stored
        }


def _bulky(schema: Any) -> set[str]:
    """Columns of lists or bytes, such as images, which are not worth a look."""
    from pyarrow import types

    tests = (types.is_nested, types.is_binary, types.is_large_binary, types.is_fixed_size_binary)
    return {header_name(field.name) for field in schema if any(test(field.type) for test in tests)}


def as_frame(rows: Any, **options: Any) -> pd.DataFrame:
    """Of pyarrow's table or batch, whose whole numbers would become floats wherever there is a null."""
    from pyarrow import types

    nullable = {
        column.type: pd.api.types.pandas_dtype(str(column.type).replace("u", "U").replace("int", "Int"))
        for column in rows.columns
        if column.null_count and types.is_integer(column.type)
    }
    return rows.to_pandas(types_mapper=nullable.get, **options)


@contextmanager
def opened(path: Path) -> Iterator[Any]:
    """pyarrow's ParquetFile."""
    try:
        from pyarrow import parquet

        with parquet.ParquetFile(path, buffer_size=_BUFFER_BYTES, pre_buffer=False) as file:
            yield file
    except ImportError:
        raise ValueError(NEEDS_PYARROW.format(path)) from None
    except Exception as error:  # a foreign file can fail in any way
        with path.open("rb") as file:
            ours = b"PAR1".startswith(file.read(4))
        fault = "is damaged or cut short" if ours else "is not a Parquet file"
        raise ValueError(f"{path} {fault}: {error}") from error
