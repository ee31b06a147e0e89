"""A vector of eight doubles for Numba, which LLVM maps onto the processor's registers.

Most rows in the solver hold 10 to 50 numbers: too few for a BLAS call or for LLVM's
automatic vectorisation to pay off. Padded to whole vectors they need no remainder loop.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core.cgutils import get_or_insert_function
from numba.extending import intrinsic, models, register_model

LANES = 8

_DOUBLES = ir.VectorType(ir.DoubleType(), LANES)


class _Vector(types.Type):
    def __init__(self) -> None:
        super().__init__(name=f"float64x{LANES}")


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _DOUBLES)


_vector = _Vector()


def _address(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    data = context.make_array(signature.args[0])(context, builder, args[0]).data
    return builder.bitcast(builder.gep(data, [args[1]]), _DOUBLES.as_pointer())


def _broadcast(builder: Any, scalar: Any) -> Any:
    lane = ir.IntType(32)
    blank = ir.VectorType(scalar.type, LANES)(ir.Undefined)
    first = builder.insert_element(blank, scalar, lane(0))
    return builder.shuffle_vector(first, blank, ir.VectorType(lane, LANES)(None))


@intrinsic
def load(typing: Any, array: Any, at: Any) -> Any:
    """Return ``array[at : at + LANES]``."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_address(context, builder, signature, args), align=8)

    return _vector(array, types.intp), emit


@intrinsic
def pick(typing: Any, array: Any, at: Any) -> Any:
    """Return ``array[at]``, without the test for a negative index."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data = context.make_array(signature.args[0])(context, builder, args[0]).data
        return builder.load(builder.gep(data, [args[1]]))

    return array.dtype(array, types.intp), emit


@intrinsic
def store(typing: Any, array: Any, at: Any, value: Any) -> Any:
    """Set ``array[at : at + LANES] = value``."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], _address(context, builder, signature, args), align=8)

    return types.void(array, types.intp, _vector), emit


@intrinsic
def splat(typing: Any, scalar: Any) -> Any:
    """Return ``scalar`` in every lane."""
    return _vector(types.float64), lambda _, builder, __, args: _broadcast(builder, args[0])


@intrinsic
def fma(typing: Any, a: Any, b: Any, c: Any) -> Any:
    """Return ``a * b + c``, lane by lane."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        product = builder.fmul(args[0], args[1], flags=["contract"])
        return builder.fadd(product, args[2], flags=["contract"])

    return _vector(_vector, _vector, _vector), emit


@intrinsic
def between(typing: Any, value: Any, start: Any, stop: Any) -> Any:
    """Return ``value`` with the lanes before ``start``, and from ``stop`` on, set to zero."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lanes = ir.VectorType(args[1].type, LANES)(list(range(LANES)))
        begun = builder.icmp_signed(">=", lanes, _broadcast(builder, args[1]))
        going = builder.icmp_signed("<", lanes, _broadcast(builder, args[2]))
        return builder.select(builder.and_(begun, going), args[0], _DOUBLES(None))

    return _vector(_vector, types.intp, types.intp), emit


@intrinsic
def total(typing: Any, value: Any) -> Any:
    """Return the sum of the lanes."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        double = ir.DoubleType()
        kind = ir.FunctionType(double, [double, _DOUBLES])
        name = f"llvm.vector.reduce.fadd.v{LANES}f64"
        reduce = get_or_insert_function(builder.module, kind, name)
        return builder.call(reduce, [double(-0.0), args[0]], fastmath=["reassoc"])

    return types.float64(_vector), emit
