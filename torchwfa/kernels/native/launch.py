"""Run a kernel on torch's threads."""

import array
import contextlib
import contextvars
import ctypes
import functools
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from llvmlite import ir
from torch import Tensor

from torchwfa.kernels.native import machine
from torchwfa.kernels.native.language import (
    BUILDER,
    INDEX,
    INT32,
    POINTER,
    Array,
    Value,
    Variable,
    as_value,
    intrinsic,
    on_stack,
    repeat,
    when,
)

Kernel = Callable[..., Value | None]

_FLOATS = {torch.float32: ir.FloatType(), torch.float64: ir.DoubleType()}
_FLUSH_DENORMALS, _UNDERFLOW_FLAG = 0x8040, 0x10  # bits of x86's MXCSR

# Threads of our own would fight torch's, which spin for a while after each operation.
_in_openmp_team = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)


def _leave_the_team() -> None:
    """A forked child would wait for ever for its parent's threads."""
    global _in_openmp_team
    _in_openmp_team = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_the_team)


def launch(kernel: Kernel, workers: int, *arguments: Tensor | int | None, **constants: Any) -> bool:
    """Run `kernel(worker, workers, *arguments, **constants)` for each worker, at once and without the GIL.

    The kernel gets an `Array` for a tensor and a `Value` for an integer. It is compiled for its constants,
    the dtypes, and which arguments are None. The result is whether it returned true for any worker.
    """
    words = array.array("q", (0, 0, workers))
    kinds: list[Any] = []
    for argument in arguments:
        if argument is None:
            kinds.append(None)
        elif type(argument) is int:
            kinds.append(int)
            words.append(argument)
        else:
            tensor: Any = argument
            words.append(tensor.data_ptr())
            words.extend(tensor.stride())
            kinds.append((tensor.dtype, tensor.ndim))
    entry, address = _compiled(kernel, tuple(kinds), **constants), words.buffer_info()[0]
    if workers == 1:
        entry(address)
    elif _in_openmp_team:
        _in_openmp_team(entry, ctypes.c_void_p(address), torch.get_num_threads(), 0)
    else:
        with ThreadPoolExecutor(workers) as pool:
            pool.map(entry, [address] * workers)
    return words[1] != 0


@functools.lru_cache(maxsize=512)
def _compiled(kernel: Kernel, kinds: tuple[Any, ...], **constants: Any) -> Callable[[int], None]:
    return machine.compiled(
        repr((kernel.__module__, kernel.__name__, kinds, constants)),
        lambda: contextvars.Context().run(_written, functools.partial(kernel, **constants), kinds),
    )


def _written(kernel: Kernel, kinds: tuple[Any, ...]) -> ir.Module:
    """The function that each thread calls, on a count of workers claimed, the result, and the arguments."""
    function = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), [POINTER]), machine.ENTRY)
    builder = ir.IRBuilder(function.append_basic_block())
    BUILDER.set(builder)
    packed = Array(function.args[0], INDEX, [1])
    words = (packed[position] for position in range(2, 1000))
    workers = next(words)
    arguments = [
        _array(words, *kind) if isinstance(kind, tuple) else next(words) if kind is int else None
        for kind in kinds
    ]

    def claim() -> Value:
        return Value(builder.atomic_rmw("add", packed.pointer, INDEX(1), "monotonic"))

    with _denormals_flushed():
        worker = Variable(claim())
        for _ in repeat(lambda: worker < workers):
            if (result := kernel(Value(worker.ir), workers, *arguments)) is not None:
                with when(result):
                    packed[1] = 1
            worker.set(claim())
    builder.ret_void()
    return function.module


def _array(words: Iterator[Value], dtype: torch.dtype, ndim: int) -> Array:
    pointer = BUILDER.get().inttoptr(next(words).ir, POINTER)
    element = _FLOATS.get(dtype) or ir.IntType(8 * dtype.itemsize)
    return Array(pointer, element, [next(words) for _ in range(ndim)])


@contextlib.contextmanager
def _denormals_flushed() -> Iterator[None]:
    """On x86 a denormal costs a hundred cycles. The thread gets its own setting back."""
    if not machine.FEATURES.get("sse2"):
        yield
        return
    callers, ours = on_stack(INT32, 1), on_stack(INT32, 1)
    intrinsic("x86.sse.stmxcsr", ir.VoidType(), callers.pointer)
    ours[0] = callers[0] & ~_UNDERFLOW_FLAG | _FLUSH_DENORMALS
    intrinsic("x86.sse.ldmxcsr", ir.VoidType(), ours.pointer)
    yield
    intrinsic("x86.sse.ldmxcsr", ir.VoidType(), callers.pointer)


def underflowed() -> Value:
    """Whether this thread's arithmetic has, since the launch. On any processor but x86, it may have."""
    if not machine.FEATURES.get("sse2"):
        return as_value(1, ir.IntType(1))
    flags = on_stack(INT32, 1)
    intrinsic("x86.sse.stmxcsr", ir.VoidType(), flags.pointer)
    return flags[0] & _UNDERFLOW_FLAG != 0
