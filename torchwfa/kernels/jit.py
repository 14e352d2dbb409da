"""numba, set up to compile each loop once: for a whole kernel, and for every environment on the machine."""

import functools
import hashlib
import pickle
import sys
from collections.abc import Callable
from numbers import Real
from pathlib import Path
from typing import Any

import llvmlite
import numba
from numba.core.caching import NullCache
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler, CompileResult
from numba.core.registry import CPUDispatcher
from numba.core.serialize import dumps

from torchwfa.kernels import code_cache, simd

_OPTIONS = {"nopython": True, "nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}


def kernel(*, allocates: bool = False, **options: Any) -> Callable[[Callable[..., Any]], Any]:
    """Called from Python alone, without the GIL. One that makes arrays of its own is slow to compile."""

    def compiled(function: Callable[..., Any]) -> Any:
        dispatcher = CPUDispatcher(function, targetoptions=_OPTIONS | {"_nrt": allocates} | options)
        dispatcher._cache = _Cache(function)
        return dispatcher

    return compiled


def helper(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """Called from kernels and helpers alone. It is optimised as part of a kernel, and not at each level."""
    options = _OPTIONS | {"no_cpython_wrapper": True, "_nrt": False} | options
    return lambda function: _Helper(function, targetoptions=options, pipeline_class=_HelperCompiler)


class _Helper(CPUDispatcher):
    def __call__(self, *_: Any) -> None:
        raise TypeError(f"{self.py_func.__name__} has no machine code of its own; call it from a kernel")

    def get_call_template(self, args: Any, kws: Any) -> Any:
        """numba would compile it again for each constant that it is given."""
        return super().get_call_template(tuple(map(numba.types.unliteral, args)), kws)


class _HelperCompiler(Compiler):
    def compile_extra(self, function: Callable[..., Any]) -> Any:
        self.state.library = _Unoptimised(self.state.targetctx.codegen(), function.__qualname__)
        return super().compile_extra(function)


class _Unoptimised(JITCodeLibrary):
    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        self._shared_module = self._final_module.clone()
        for module, linkage in (
            (self._shared_module, "linkonce_odr"),
            (self._final_module, "available_externally"),
        ):
            for function in module.functions:
                if not function.is_declaration:
                    function.linkage = linkage


class _Cache(NullCache):
    """numba's own goes by the source's path, and two processes can give one file to different code."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def load_overload(self, signature: Any, context: Any) -> CompileResult | None:
        context.refresh()
        stored = code_cache.read(self._key(signature, context.codegen()))
        return None if stored is None else CompileResult._rebuild(context, *pickle.loads(stored))

    def save_overload(self, signature: Any, compiled: CompileResult) -> None:
        code_cache.write(self._key(signature, compiled.codegen), dumps(compiled._reduce()))

    def _key(self, signature: Any, codegen: Any) -> str:
        function = self._function
        sizes = [cell.cell_contents for cell in function.__closure__ or () if type(cell.cell_contents) is int]
        return repr(
            (function.__qualname__, sizes, signature, version_of(function.__module__), codegen.magic_tuple())
        )


def _is_record(member: object) -> bool:
    """A kernel knows a NamedTuple's fields only by their places."""
    return isinstance(member, type) and issubclass(member, tuple)


@functools.cache
def version_of(name: str) -> str:
    """A digest of all that a module's kernels can hold: its source, its numbers, and what it borrows."""
    module = sys.modules[name]
    members = vars(module).values()
    borrowed = [
        getattr(own, "py_func", own) for own in members if isinstance(own, _Helper) or _is_record(own)
    ]
    others = {own.__module__ for own in borrowed} - {name}
    sources = [Path(str(own)).read_bytes() for own in (module.__file__, simd.__file__, __file__)]
    numbers = [own for own in members if isinstance(own, Real)]
    tools = sys.version_info[:2], numba.__version__, llvmlite.__version__
    return hashlib.sha256(
        repr((tools, sources, numbers, [*map(version_of, sorted(others))])).encode()
    ).hexdigest()
