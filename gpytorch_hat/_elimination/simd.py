"""A vector of eight doubles for Numba, which LLVM maps onto the processor's registers.

Most rows in the solver hold 10 to 50 numbers: too few for a BLAS call or for LLVM's
automatic vectorisation to pay off. Padded to whole vectors they need no remainder loop.
"""

import math
from typing import Any

from llvmlite import ir
from numba import types
from numba.core.cgutils import get_or_insert_function
from numba.extending import intrinsic, models, register_model

LANES = 8

_DOUBLES = ir.VectorType(ir.DoubleType(), LANES)
_LOG_2 = 0.693147180369123816490, 1.90821492927058770002e-10  # In two parts; the first is short.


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


@intrinsic
def decay(typing: Any, value: Any) -> Any:
    """Return ``exp(-value)`` for lanes that are not negative; it stops falling at 1e-304."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def lanes(number: float) -> Any:
            return _DOUBLES([number] * LANES)

        def multiply_add(a: Any, b: Any, c: Any) -> Any:
            return builder.fadd(builder.fmul(a, b, flags=["contract"]), c, flags=["contract"])

        limit = lanes(700.0)
        x = builder.fneg(builder.select(builder.fcmp_ordered(">", args[0], limit), limit, args[0]))
        # With x = k log 2 + r, adding this leaves the whole number k in the lowest bits.
        shifted = multiply_add(x, lanes(1 / math.log(2)), lanes(1.5 * 2**52))
        k = builder.fsub(shifted, lanes(1.5 * 2**52))
        r = multiply_add(k, lanes(-_LOG_2[1]), multiply_add(k, lanes(-_LOG_2[0]), x))
        series = lanes(1 / math.factorial(12))
        for order in range(11, -1, -1):
            series = multiply_add(series, r, lanes(1 / math.factorial(order)))
        words = ir.VectorType(ir.IntType(64), LANES)
        exponent = builder.shl(builder.bitcast(shifted, words), words([52] * LANES))
        return builder.bitcast(builder.add(builder.bitcast(series, words), exponent), _DOUBLES)

    return _vector(_vector), emit
