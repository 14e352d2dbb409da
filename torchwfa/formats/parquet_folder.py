"""Which files in a folder hold its log."""

import re
import warnings
from pathlib import Path

NEEDS_PYARROW = "reading {} needs pyarrow: pip install 'torchwfa[parquet]'"
_SUFFIXES = (".parquet", ".pq", ".parq")
_MARK = b"PAR1\x15"
# Their folders keep the files of earlier versions, and only their own records say which are current.
_TABLE_FORMATS = {
    "Delta Lake": "_delta_log",
    "Hudi": ".hoodie",
    "Iceberg": "metadata/*.metadata.json*",
    "Paimon": "snapshot/snapshot-*",
}


def is_parquet(path: Path) -> bool:
    """By its suffix, so that a damaged one is not passed over; or else by its first bytes."""
    if path.suffix.lower() in _SUFFIXES:
        return True
    with path.open("rb") as file:
        return file.read(len(_MARK)) == _MARK


def files_below(folder: Path) -> list[Path]:
    """In the order of their names, with numbers by value. A file to which several links lead counts once."""
    if not folder.is_dir():
        raise ValueError(f"there is no file or folder {folder}")
    listed = sorted(_listed(folder), key=_by_value)
    folders = {folder, *(folder / inner for path in listed for inner in path.relative_to(folder).parents)}
    _refuse_table_formats(folder, folders)
    entries = (path for place in sorted(folders) for path in place.iterdir() if path.name[0] not in "._")
    if lost := next((path for path in entries if not path.exists()), None):
        warnings.warn(
            f"{lost} is a link that leads nowhere, so any rows behind it are not read", stacklevel=5
        )
    distinct = {path.resolve(): path for path in reversed(listed)}
    files = sorted(filter(is_parquet, distinct.values()), key=_by_value)
    if 0 < len(others := [path for path in files if path.suffix.lower() not in _SUFFIXES]) < len(files):
        warnings.warn(
            f"{others[0]} is Parquet despite its suffix, and is read too ({len(others):,} in all). If it is "
            "a spare copy, move it, or begin its name with _",
            stacklevel=5,
        )
    return files


def _listed(folder: Path) -> list[Path]:
    """pyarrow follows links, and passes over the writer's own notes, whose names begin with . or _."""
    try:
        from pyarrow import dataset, schema
    except ImportError:
        raise ValueError(f"{folder} is not a Minari dataset, and {NEEDS_PYARROW.format('Parquet')}") from None
    root = folder.resolve()
    try:
        files = dataset.dataset(root, schema([]), format="parquet").files
    except OSError as error:
        raise ValueError(
            f"the files in {folder} cannot be listed; mend or remove this one: {error}"
        ) from error
    return [folder / Path(file).relative_to(root) for file in files]


def _refuse_table_formats(folder: Path, below: set[Path]) -> None:
    """The folder may hold such a table, or be a part of one."""
    places, outer = set(below), folder.resolve()
    while "=" in outer.name or outer.name == "data":
        places.add(outer := outer.parent)
    for place in sorted(places):
        for name, pattern in _TABLE_FORMATS.items():
            if any(place.glob(pattern)):
                raise ValueError(
                    f"{place} is a table of {name}, whose files include rows that were removed or replaced. "
                    "Read it with its own library, and pass the DataFrame or write plain Parquet files"
                )


def _by_value(path: Path) -> list[int | str]:
    return [int(text) if n % 2 else text for n, text in enumerate(re.split(r"(\d+)", path.as_posix()))]
