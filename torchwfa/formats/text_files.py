"""A log's text, which may be compressed."""

import io
import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TextIO

from pandas.io.common import get_handle, infer_compression

_DAMAGE = (EOFError, OSError, lzma.LZMAError, tarfile.TarError, zipfile.BadZipFile, zlib.error)
_BLOCK_CHARACTERS = 2**18


@contextmanager
def opened_text(path: Path, encoding: str | None) -> Iterator[TextIO]:
    """Unpacked as its suffix says, with every kind of line end as \\n."""
    with ExitStack() as stack:
        raw = stack.enter_context(path.open("rb"))
        try:
            packed = get_handle(raw, "rb", compression=infer_compression(path, "infer"), is_text=False)
            file = io.TextIOWrapper(stack.enter_context(packed).handle, encoding or "utf-8-sig")
        except (LookupError, TypeError):
            raise ValueError(f"encoding must name one, such as cp1252 or utf-16; got {encoding!r}") from None
        except Exception as error:  # a foreign archive can fail in any way
            raise ValueError(f"{path} cannot be unpacked: {error}") from error
        try:
            yield file
        except UnicodeError as error:
            raise ValueError(
                f"{path} is not {encoding or 'UTF-8'} text ({error}); save it as CSV UTF-8, or name its "
                "encoding with the option encoding, as in encoding='cp1252' or env.encoding=utf-16"
            ) from None
        except _DAMAGE as error:
            raise ValueError(f"{path} is damaged or cut short: {error}") from error


def blocks(path: Path, encoding: str | None, most: int) -> Iterator[str]:
    """All of the text, unless it has more than `most` characters: a small archive can hold a vast file."""
    with opened_text(path, encoding) as file:
        size = 0
        while block := file.read(_BLOCK_CHARACTERS):
            if (size := size + len(block)) > most:
                raise ValueError(
                    f"the text in {path} is past the limit of {most:,} characters; store it as a folder of "
                    "Parquet files"
                )
            if "\0" in block:
                raise ValueError(
                    f"{path} holds NUL bytes, so it is damaged or is not {encoding or 'UTF-8'} text; mend "
                    "it, or name its encoding with the option encoding"
                )
            yield block
