"""Files of compiled code. Each begins with a checksum, since damaged code could crash every later run."""

import contextlib
import hashlib
from pathlib import Path

from torchwfa.storage import atomic_write

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def write_checked(path: Path, code: bytes) -> None:
    """Where the folder is read-only or the disk is full, nothing is kept."""
    with contextlib.suppress(OSError), atomic_write(path) as file:
        file.write(_checksum(path, code) + code)


def read_checked(path: Path) -> bytes | None:
    """None unless the file is just as it was written."""
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    checksum, code = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
    return code if checksum == _checksum(path, code) else None


def _checksum(path: Path, code: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + code).digest()
