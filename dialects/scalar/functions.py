"""The functions of elements: what each accepts, and its reference semantics.

No function but `select` takes 16-bit or 8-bit floats. Arithmetic on them is a cast, the function in float32
and a cast back, so every rounding is visible in the IR.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from functools import partial
from typing import Any

import numpy as np

from stepwell.dialects.core.arrays import NUMPY, Array
from stepwell.dialects.core.types import DType

FLOATS = frozenset({DType.F32, DType.F64})
INTEGERS = frozenset(dtype for dtype in DType if not dtype.is_float and dtype is not DType.BOOL)
NUMBERS = FLOATS | INTEGERS
BITS = INTEGERS | {DType.BOOL}


@dataclass(frozen=True)
class Signature:
    arity: int
    dtypes: frozenset[DType]
    reference: Callable[..., Any]
    compares: bool = False


def _quotient(a: Array, b: Array) -> Any:
    """Integers round towards zero, and give 0 for a divisor of 0."""
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _through_math(function: Callable[[float], float], at_pole: float = math.inf) -> Callable[[Array], Array]:
    def total(x: float) -> float:
        try:
            return function(x)
        except (ValueError, OverflowError):
            return at_pole

    return np.vectorize(total, otypes=[np.float64])


def _in_double(name: str) -> Callable[..., Any]:
    """NumPy's float32 routines err more than eager's, and by how much depends on the processor."""
    return partial(getattr(np, name), dtype=np.float64)


def _round_to_tf32(x: Array) -> Any:
    """To ten bits of fraction, with ties away from zero."""
    rounded = (np.asarray(x).view(np.int32) + np.int32(0x1000)) & np.int32(-0x2000)
    return np.where(np.isnan(x), x, np.asarray(rounded).view(np.float32))


PHILOX_ROUNDS, PHILOX_MULTIPLIER, PHILOX_KEY_STEP = 10, 0xD256D193, 0x9E3779B9


def _philox(counter: Array, key: Array) -> Any:
    """Philox2x32-10: 64 random bits for each counter, under the low half of the key."""
    word, bits = np.uint64(0xFFFFFFFF), np.uint64(32)
    counter, key = (np.asarray(x).astype(np.uint64) for x in (counter, key))
    left, right = counter & word, counter >> bits
    for _ in range(PHILOX_ROUNDS):
        wide = left * np.uint64(PHILOX_MULTIPLIER)
        left, right = ((wide >> bits) ^ key ^ right) & word, wide & word
        key = key + np.uint64(PHILOX_KEY_STEP)
    return np.asarray(left << bits | right).astype(np.int64)


def _fused_multiply_add(a: Array, b: Array, c: Array) -> Any:
    return a.astype(np.float64) * b + c


_FLOAT_UNARY: dict[str, Callable[..., Any]] = {
    **{name: _in_double(name) for name in ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p")},
    **{name: _in_double(name) for name in ("sin", "cos", "tan", "asin", "acos", "atan")},
    **{name: _in_double(name) for name in ("sinh", "cosh", "tanh", "asinh", "acosh", "atanh")},
    **{name: getattr(np, name) for name in ("floor", "ceil", "trunc", "rint", "sqrt")},
    **{name: _through_math(getattr(math, name)) for name in ("erf", "erfc", "lgamma")},
    "exp2_flush": _in_double("exp2"),  # may give zero for a result that is subnormal
    "recip_flush": np.reciprocal,  # may be one unit in the last place off, and take subnormals for zero
    "rsqrt": lambda x: 1 / np.sqrt(x),
}

FUNCTIONS: dict[str, Signature] = {
    **{name: Signature(1, FLOATS, reference) for name, reference in _FLOAT_UNARY.items()},
    **{name: Signature(2, FLOATS, _in_double(name)) for name in ("pow", "atan2", "hypot")},
    **{name: Signature(2, FLOATS, getattr(np, name)) for name in ("copysign", "nextafter")},
    "round_tf32": Signature(1, frozenset({DType.F32}), _round_to_tf32),
    "fma": Signature(3, FLOATS, _fused_multiply_add),
    "neg": Signature(1, NUMBERS, np.negative),
    "abs": Signature(1, NUMBERS, np.abs),
    "sub": Signature(2, NUMBERS, np.subtract),
    "div": Signature(2, NUMBERS, _quotient),
    "rem": Signature(2, NUMBERS, np.fmod),
    # On bools these four are or, and, or, and. `max` and `min` pass NaN on.
    "add": Signature(2, NUMBERS | BITS, np.add),
    "mul": Signature(2, NUMBERS | BITS, np.multiply),
    "max": Signature(2, NUMBERS | BITS, np.maximum),
    "min": Signature(2, NUMBERS | BITS, np.minimum),
    "eq": Signature(2, NUMBERS | BITS, np.equal, compares=True),
    "ne": Signature(2, NUMBERS | BITS, np.not_equal, compares=True),
    "lt": Signature(2, NUMBERS | BITS, np.less, compares=True),
    "le": Signature(2, NUMBERS | BITS, np.less_equal, compares=True),
    "not": Signature(1, BITS, np.invert),
    "and": Signature(2, BITS, np.bitwise_and),
    "or": Signature(2, BITS, np.bitwise_or),
    "xor": Signature(2, BITS, np.bitwise_xor),
    # A count that is negative, or the width or more, shifts every bit out.
    "shl": Signature(2, INTEGERS, np.left_shift),
    "shr": Signature(2, INTEGERS, np.right_shift),
    "philox": Signature(2, frozenset({DType.I64}), _philox),
    "select": Signature(3, frozenset(DType), np.where),
}

LONG_FUNCTIONS = frozenset({"exp", "exp2", "exp2_flush", "tanh", "erf", "sin", "cos", "log", "log1p"})
"""Those that a CPU computes inline, as a polynomial."""

COSTLY_FUNCTIONS = frozenset({*_FLOAT_UNARY, "pow", "atan2", "hypot", "philox"}).difference(
    ("floor", "ceil", "trunc", "rint", "sqrt", "rsqrt", "recip_flush")
)
"""Those that take a CPU a dozen instructions or more."""


class Combiner(Enum):
    """How a reduction, a scan or a scatter joins two elements. The value names the function."""

    ADD = "add"
    MUL = "mul"
    MAX = "max"
    MIN = "min"

    @property
    def ufunc(self) -> Any:
        return FUNCTIONS[self.value].reference

    def scan(self, x: Array, dim: int) -> Array:
        """The reference. NumPy's running sum starts from the first term, and so would keep a -0.0."""
        running: Array = self.ufunc.accumulate(x, dim, x.dtype)
        return running + x.dtype.type(0) if self is Combiner.ADD else running

    def identity(self, dtype: DType) -> int | float:
        if self in (Combiner.ADD, Combiner.MUL):
            return 1 if self is Combiner.MUL else 0
        if dtype.is_float:
            return -math.inf if self is Combiner.MAX else math.inf
        if dtype is DType.BOOL:
            return self is Combiner.MIN
        limits = np.iinfo(NUMPY[dtype])
        return int(limits.min if self is Combiner.MAX else limits.max)


class Fault(Enum):
    """What a running kernel can find wrong with its data."""

    INDEX = "index"
    DIVISION = "division"
    ASSERTION = "assertion"

    def error(self) -> Exception:
        """The exception that eager raises."""
        if self is Fault.INDEX:
            return OutOfRange("index out of range in a compiled kernel")
        return RuntimeError(
            "ZeroDivisionError" if self is Fault.DIVISION else "an assertion on a tensor failed"
        )


class OutOfRange(IndexError, RuntimeError):
    """Eager raises one or the other, depending on the op."""
