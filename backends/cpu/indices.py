"""Indices on a CPU, where those that hold the lane's number are vectors."""

from llvmlite import ir

from stepwell.backends.llvm.code import I32, Register
from stepwell.backends.llvm.indices import Indices
from stepwell.dialects.core.index import Index, Symbol, is_less, maximum, minimum, stride_along, symbols_of

_LANE = "lane number"
_LONGEST_STEP = 1 << 16


def lane_number(lanes: int) -> Symbol:
    return Symbol(_LANE, lanes)


class LaneIndices(Indices):
    def is_less(self, left: Index, right: Index) -> Register | None:
        """What the lanes share is clamped to their reach, so that a vector of 32-bit numbers decides."""
        gap, code = right - left, self.code
        lane = next((symbol for symbol in symbols_of(gap) if symbol.name == _LANE), None)
        step = lane and stride_along(gap, lane)
        if not lane or not isinstance(step, int) or abs(step) > _LONGEST_STEP or is_less(left, right):
            return super().is_less(left, right)
        lanes = lane.high + 1
        shared = minimum(maximum(gap - step * lane, -abs(step) * lanes), abs(step) * lanes)
        own = ir.VectorType(I32, lanes)([-step * n for n in range(lanes)])
        return code.once(
            ("positive", gap), lambda: code.icmp_signed(">", code.splat(self.value(shared, I32), lanes), own)
        )
