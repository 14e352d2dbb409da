"""Compiled code, in a folder of the user's that all environments share. A fault here only costs time.

Each file begins with a checksum, since damaged code could crash every later run.
"""

import contextlib
import hashlib
import os
from pathlib import Path

from torchwfa.storage import atomic_write

_CHECKSUM_BYTES = hashlib.sha256().digest_size
_NO_FOLDER = OSError, RuntimeError  # the second, where the user has no home


def folder() -> Path:
    chosen = os.environ.get("NUMBA_CACHE_DIR") or os.environ.get("XDG_CACHE_HOME")
    return Path(chosen or Path.home() / ".cache", "torchwfa")


def write(key: str, code: bytes) -> None:
    """key: all that the code depends on."""
    with contextlib.suppress(*_NO_FOLDER):
        folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        with atomic_write(_path_of(key)) as file:
            file.write(_checksum(key, code) + code)


def read(key: str) -> bytes | None:
    """None unless the file is just as it was written."""
    try:
        stored = _path_of(key).read_bytes()
    except _NO_FOLDER:
        return None
    checksum, code = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
    return code if checksum == _checksum(key, code) else None


def _path_of(key: str) -> Path:
    return folder() / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.kernel"


def _checksum(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()
