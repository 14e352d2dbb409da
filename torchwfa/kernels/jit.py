"""numba, with a disk cache that the runs of a sweep can share, and that may be impossible to write."""

import contextlib
import functools
import hashlib
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache, IndexDataCacheFile

from torchwfa.kernels import simd
from torchwfa.kernels.code_cache import read_checked, write_checked


def kernel(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """`numba.njit`, without the GIL."""

    def compiled(function: Callable[..., Any]) -> Any:
        dispatcher = numba.njit(nogil=True, **options)(function)
        with contextlib.suppress(RuntimeError):  # no folder can be written, so each process compiles
            dispatcher._cache = _Cache(function)
        return dispatcher

    return compiled


class _Cache(FunctionCache):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        stamp = numba.__version__, self._impl.locator.get_source_stamp(), _inlined_source()
        self._cache_file = _FilesByKey(self._cache_path, self._impl.filename_base, stamp)

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with contextlib.suppress(OSError):  # a full disk
            super().save_overload(signature, compiled)


class _FilesByKey(IndexDataCacheFile):
    """numba numbers its files in an index, so two processes can give one number to different code."""

    def save(self, key: Any, data: Any) -> None:
        write_checked(self._path_of(key), self._dump(data))

    def load(self, key: Any) -> Any:
        content = read_checked(self._path_of(key))
        return None if content is None else pickle.loads(content)

    def _path_of(self, key: Any) -> Path:
        digest = hashlib.sha256(repr((key, self._source_stamp)).encode()).hexdigest()
        return Path(self._cache_path, f"{self._index_name.removesuffix('.nbi')}.{digest[:24]}.nbc")


@functools.cache
def _inlined_source() -> str:
    return hashlib.sha256(Path(simd.__file__).read_bytes()).hexdigest()
