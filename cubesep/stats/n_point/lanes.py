"""Sixteen float32 values that numba treats as one number, so that sums over realizations stay in vector registers.

LLVM vectorizes only innermost loops, which would send every partial sum through memory.
"""

from __future__ import annotations

import operator
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic, models, overload, register_model

LANES = 16
_VECTOR = ir.VectorType(ir.FloatType(), LANES)


class _Lanes(numba.types.Type):
    """The numba type of such a number."""


_lanes = _Lanes("Lanes")
register_model(_Lanes)(lambda manager, kind: models.PrimitiveModel(manager, kind, _VECTOR))


def _address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    return builder.gep(builder.bitcast(data, _VECTOR.as_pointer()), [arguments[1]])


@intrinsic
def load(_: Any, array: Any, row: Any) -> Any:
    """One row of a contiguous float32 array, seen as (row, lane)."""
    return _lanes(array, numba.intp), lambda *call: call[1].load(_address(*call), align=4, typ=_VECTOR)


@intrinsic
def store(_: Any, array: Any, row: Any, value: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], _address(context, builder, signature, arguments), align=4)

    return numba.void(array, numba.intp, value), build


@intrinsic
def spread(_: Any, value: Any) -> Any:
    """One value in every lane."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        first = builder.insert_element(_VECTOR(ir.Undefined), arguments[0], ir.IntType(32)(0))
        return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), LANES)(None))

    return _lanes(numba.float32), build


def _define(instruction: str, *operators: Any) -> None:
    @intrinsic
    def apply(_: Any, left: Any, right: Any) -> Any:
        return _lanes(left, right), lambda _, builder, __, pair: getattr(builder, instruction)(
            *pair, flags=["contract"]
        )

    for symbol in operators:
        overload(symbol)(lambda a, b: (lambda a, b: apply(a, b)) if a == b == _lanes else None)


_define("fadd", operator.add, operator.iadd)
_define("fsub", operator.sub)
_define("fmul", operator.mul)


def aligned_zeros(*shape: int) -> np.ndarray:
    """float32 (*shape, lane), in which no row straddles two cache lines."""
    size = int(np.prod(shape)) * LANES
    spare = np.zeros(size + LANES, np.float32)
    return spare[-spare.ctypes.data % (4 * LANES) // 4 :][:size].reshape(*shape, LANES)
