"""This processor: what it can do, and machine code for it, which is kept on disk for the next process."""

import ctypes
import functools
import hashlib
import os
import threading
from collections.abc import Callable
from pathlib import Path

import llvmlite
from llvmlite import binding, ir

from torchwfa.kernels import code_cache

FEATURES = binding.get_host_cpu_features()
REGISTER_BYTES = 64 if FEATURES.get("avx512f") else 32 if FEATURES.get("avx") else 16
REGISTERS = 16 if FEATURES.get("sse2") and not FEATURES.get("avx512f") else 32
ENTRY = "run"

_TARGET = binding.get_process_triple(), binding.get_host_cpu_name(), FEATURES.flatten()
_compiling = threading.Lock()
if hasattr(os, "register_at_fork"):  # a DataLoader's worker must not inherit half a compilation
    os.register_at_fork(
        before=_compiling.acquire, after_in_parent=_compiling.release, after_in_child=_compiling.release
    )


def compiled(description: str, write: Callable[[], ir.Module]) -> Callable[[int], None]:
    """The function `ENTRY` of the module. With this package's source, `description` must determine it."""
    with _compiling:
        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        machine = binding.Target.from_triple(_TARGET[0]).create_target_machine(*_TARGET[1:], opt=2, jit=True)
        context = binding.create_context()
        code = _cached(
            description, lambda: _object_code(binding.parse_assembly(str(write()), context), machine)
        )
        engine = binding.create_mcjit_compiler(binding.parse_assembly("", context), machine)
        engine.add_object_file(binding.ObjectFileRef.from_data(code))
        engine.finalize_object()
        entry = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(engine.get_function_address(ENTRY))
    entry.owners = engine, context, code  # type: ignore[attr-defined]
    return entry


def _object_code(module: binding.ModuleRef, machine: binding.TargetMachine) -> bytes:
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    tuning = binding.create_pipeline_tuning_options(speed_level=1)
    tuning.loop_unrolling = tuning.loop_vectorization = tuning.slp_vectorization = False
    passes = binding.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    return machine.emit_object(module)


def _cached(description: str, make: Callable[[], bytes]) -> bytes:
    if (code := code_cache.read(key := _fingerprint() + description)) is None:
        code_cache.write(key, code := make())
    return code


@functools.cache
def _fingerprint() -> str:
    sources = (path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    return hashlib.sha256(b"".join(sources) + repr((llvmlite.__version__, _TARGET)).encode()).hexdigest()
