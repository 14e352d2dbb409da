"""Short vectors for numba, which become the machine's SIMD registers.

LLVM's own vectoriser needs long loops to pay off, and a row of an automaton is short.
Nothing here checks bounds.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

# Sums may be reordered and fused, but NaN, infinity and signed zero keep their meaning.
_FLAGS = ("contract", "reassoc")


class Vector(types.Type):
    def __init__(self, dtype: Any, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        super().__init__(f"Vector({dtype}, {lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        element = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.lanes))


def _address(context: Any, builder: Any, array_type: Any, array: Any, offset: Any, vector: Vector) -> Any:
    data = context.make_array(array_type)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [offset]), context.get_value_type(vector).as_pointer())


def _broadcast(builder: Any, scalar: Any, vector_type: Any) -> Any:
    index = ir.IntType(32)
    first = builder.insert_element(vector_type(None), scalar, index(0))
    return builder.shuffle_vector(first, first, ir.VectorType(index, vector_type.count)(None))


def _call(builder: Any, name: str, vector: Vector, result: Any, *args: Any) -> Any:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    full_name = f"llvm.{name}.v{vector.lanes}f{vector.dtype.bitwidth}"
    function = cgutils.get_or_insert_function(builder.module, signature, full_name)
    return builder.call(function, args, fastmath=_FLAGS)


@intrinsic(prefer_literal=True)
def load(_: Any, array: Any, offset: Any, lanes: Any) -> Any:
    """`array.flat[offset : offset + lanes]`, for a constant number of lanes."""
    vector = Vector(array.dtype, lanes.literal_value)

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.load(_address(context, builder, array, args[0], args[1], vector), align=1)

    return vector(array, types.intp, lanes), emit


@intrinsic
def store(_: Any, array: Any, offset: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        builder.store(args[2], _address(context, builder, array, args[0], args[1], vector), align=1)

    return types.void(array, types.intp, vector), emit


@intrinsic
def total(_: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        element = args[0].type.element
        return _call(builder, "vector.reduce.fadd", vector, element, element(-0.0), args[0])

    return vector.dtype(vector), emit


@intrinsic
def largest(_: Any, vector: Any) -> Any:
    """Of a vector with no NaN."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        found = _call(builder, "vector.reduce.fmax", vector, args[0].type.element, args[0])
        found.fastmath.add("nnan")
        return found

    return vector.dtype(vector), emit


@intrinsic
def flush(_: Any, vector: Any, threshold: Any) -> Any:
    """The vector, with zero for each entry smaller in magnitude than the threshold."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        kind = args[0].type
        size = _call(builder, "fabs", vector, kind, args[0])
        small = builder.fcmp_ordered("<", size, _broadcast(builder, args[1], kind))
        return builder.select(small, kind(None), args[0])

    return vector(vector, vector.dtype), emit


def _clamp(comparison: str) -> Any:
    @intrinsic
    def clamp(_: Any, vector: Any, limit: Any) -> Any:
        def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
            limits = _broadcast(builder, args[1], args[0].type)
            return builder.select(builder.fcmp_ordered(comparison, args[0], limits), args[0], limits)

        return vector(vector, vector.dtype), emit

    return clamp


at_least, at_most = _clamp(">"), _clamp("<")


@intrinsic
def where_below(_: Any, keys: Any, threshold: Any, vector: Any) -> Any:
    """The vector, with zero for each entry whose key is not below the threshold."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        below = builder.fcmp_ordered("<", args[0], _broadcast(builder, args[1], args[0].type))
        return builder.select(below, args[2], args[2].type(None))

    return vector(keys, keys.dtype, vector), emit


@intrinsic
def widened(_: Any, vector: Any) -> Any:
    """From float32 to float64."""
    wide = Vector(types.float64, vector.lanes)
    return wide(vector), lambda context, builder, _, args: builder.fpext(
        args[0], context.get_value_type(wide)
    )


@intrinsic
def above(_: Any, vector: Any, threshold: Any) -> Any:
    """A uint64 whose bit i is set if entry i is above the threshold."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        flags = builder.fcmp_ordered(">", args[0], _broadcast(builder, args[1], args[0].type))
        return builder.zext(builder.bitcast(flags, ir.IntType(vector.lanes)), ir.IntType(64))

    return types.uint64(vector, vector.dtype), emit


def _define(symbol: Callable[..., Any], instruction: str) -> None:
    """Give `vector ∘ vector` and `vector ∘ scalar` a meaning."""

    @intrinsic
    def apply(_: Any, left: Any, right: Any) -> Any:
        def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
            other = args[1] if right == left else _broadcast(builder, args[1], args[0].type)
            return getattr(builder, instruction)(args[0], other, flags=("contract",))

        return left(left, right if right == left else left.dtype), emit

    @overload(symbol, strict=False)
    def _(left: Any, right: Any) -> Any:
        return (lambda left, right: apply(left, right)) if isinstance(left, Vector) else None


_define(operator.add, "fadd")
_define(operator.mul, "fmul")
_define(operator.truediv, "fdiv")
