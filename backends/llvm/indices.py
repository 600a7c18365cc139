"""Index expressions and bounds as LLVM values."""

from functools import reduce
from typing import Any

from llvmlite import ir

from stepwell.backends.llvm.code import I32, I64, Code, Register, element_type, number_like, shaped_like
from stepwell.dialects.core.index import (
    Call,
    Expr,
    Index,
    Symbol,
    constant_part,
    from_terms,
    highest,
    is_less,
    lowest,
)
from stepwell.dialects.core.masks import Bound, Mask


class Indices:
    """With `narrow`, each expression is computed in 32 bits if its range allows that."""

    def __init__(self, code: Code, narrow: bool = False) -> None:
        self.code, self.narrow = code, narrow

    def bind(self, symbol: Symbol, x: Register) -> None:
        self.code.available[symbol] = self.resized(x, self.type_for(symbol))

    def type_for(self, *indices: Index) -> Any:
        fits = all(lowest(index) >= -(2**31) and highest(index) < 2**31 for index in indices)
        return I32 if self.narrow and fits else I64

    def resized(self, x: Register, type: Any, signed: bool = True) -> Register:
        if element_type(x).width > type.width:
            return self.code.trunc(x, shaped_like(x, type))
        return (self.code.sext if signed else self.code.zext)(x, shaped_like(x, type))

    def value(self, index: Index, type: Any = I64) -> Register:
        if isinstance(index, int):
            return type(index)
        own = self.code.once(index, lambda: self._build(index))
        return self.code.once((index, type), lambda: self.resized(own, type, lowest(index) < 0))

    def _build(self, index: Expr) -> Register:
        code, type = self.code, self.type_for(index)
        assert not isinstance(index, Symbol), f"{index} has no value"
        if isinstance(index, Call):
            return self.resized(self._call(index), type)
        # Leaving the last term for last lets neighbouring elements share the rest.
        *leading, (monomial, coefficient) = index.terms.items()
        if leading:
            parts = from_terms(dict(leading)), from_terms({monomial: coefficient})
            return code.add(
                *code.matched(*(self.value(part, type) for part in parts)),
                flags=[] if self.narrow else ["nsw"],
            )
        factors = [self.value(atom, type) for atom in monomial]
        if coefficient != 1:
            factors.append(type(coefficient))
        return reduce(code.mul, code.matched(*factors))

    def _call(self, call: Call) -> Register:
        code, type = self.code, self.type_for(call.left, call.right)
        left, right = code.matched(self.value(call.left, type), self.value(call.right, type))
        if call.function in ("min", "max"):
            return code.intrinsic(f"s{call.function}", left, right)
        if lowest(call.right) <= 0:
            right = code.intrinsic("smax", right, number_like(right, 1))
        if lowest(call.left) >= 0:
            return self.quotient(left, right) if call.function == "//" else self.remainder(left, right)
        # For a negative x, x // n is ~(~x // n).
        sign = code.ashr(left, number_like(left, type.width - 1))
        quotient = code.xor(self.quotient(code.xor(left, sign), right), sign)
        return quotient if call.function == "//" else code.sub(left, code.mul(quotient, right))

    def quotient(self, left: Register, right: Register) -> Register:
        """Neither is negative."""
        return self.code.udiv(left, right)

    def remainder(self, left: Register, right: Register) -> Register:
        return self.code.urem(left, right)

    def is_less(self, left: Index, right: Index) -> Register | None:
        """None if it always is."""
        if is_less(left, right):
            return None
        gap = right - left
        varying, fixed = gap - constant_part(gap), -constant_part(gap)
        type = self.type_for(varying, fixed)
        return self.code.once(
            ("positive", gap),
            lambda: self.code.icmp_signed(">", *self.code.matched(self.value(varying, type), type(fixed))),
        )

    def holds(self, mask: Mask) -> Register | None:
        """None if it always does."""
        return self.code.all_of([side for bound in mask for side in self._sides(bound)])

    def _sides(self, bound: Bound) -> tuple[Register | None, ...]:
        return self.is_less(-1, bound.index), self.is_less(bound.index, bound.limit)

    def address(self, base: Register, offset: Index, element: ir.Type) -> Register:
        """The constant part goes last, where it folds into the instruction."""
        fixed = constant_part(offset)
        start = self.code.once(
            (id(base), offset - fixed),
            lambda: self.code.element_at(base, self.value(offset - fixed), element),
        )
        return self.code.element_at(start, fixed, element) if fixed else start
