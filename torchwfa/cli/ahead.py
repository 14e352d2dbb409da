"""On a machine's first run, a second process compiles the planner while this one searches for the states."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from torchwfa.cli.launch import inherited
from torchwfa.kernels import code_cache, jit
from torchwfa.planning import backups, point_based, sawtooth


@contextmanager
def compiling_ahead() -> Iterator[None]:
    """The two share only the cache, so whatever becomes of the other can cost nothing but time."""
    if torch.get_num_threads() == 1 or not _first_to_ask():
        yield
        return
    quiet = subprocess.DEVNULL
    with subprocess.Popen(
        [sys.executable, "-m", __name__], env=inherited(), stdout=quiet, stderr=quiet
    ) as other:
        try:
            yield
        finally:
            other.kill()


def _first_to_ask() -> bool:
    """False, too, where the cache cannot be written."""
    key = repr([jit.version_of(module.__name__) for module in (backups, sawtooth)])
    if code_cache.read(key) is not None:
        return False
    code_cache.write(key, b"")
    return code_cache.read(key) is not None


if __name__ == "__main__":
    point_based.compile_kernels()
