"""How threads divide a kernel's blocks.

Each thread starts on its own *share*, a run of neighbouring blocks. So it reads memory in order, and finds in
its cache what it wrote in the kernel before. It then helps with what is left of the other shares.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from llvmlite import ir

from stepwell.backends.llvm.code import I32, I64, POINTER, VOID, Code, Register

OPENMP_FUNCTIONS = "GOMP_parallel", "omp_get_thread_num"
_PARALLEL, _THREAD_NUMBER = OPENMP_FUNCTIONS

_LINE = 16
"""In words. The team's first two cache lines describe it, and each share has two more to itself."""
_ARGUMENTS, _SHARES, _STATUS = range(3)
_NEXT, _END = range(2)


class Team:
    """The memory through which a kernel's threads work together."""

    def __init__(self, code: Code, address: Register) -> None:
        self.code, self.address = code, address

    @classmethod
    def of(cls, code: Code, arguments: Register, blocks: Register, threads: Register) -> "Team":
        shares = code.intrinsic("smax", code.intrinsic("smin", code.sext(threads, I64), blocks), I64(1))
        address = code.alloca(I64, code.mul(code.add(shares, I64(1)), I64(_LINE)))
        address.type, address.align = POINTER, 8 * _LINE
        team = cls(code, address)
        for word, value in ((_ARGUMENTS, arguments), (_SHARES, shares), (_STATUS, I64(0))):
            code.store(value, team._word(word))

        def deal(share: Register, _: list[Register]) -> list[Register]:
            for word, edge in ((_NEXT, share), (_END, code.add(share, I64(1)))):
                code.store(code.sdiv(code.mul(edge, blocks), shares), team._word(word, share))
            return []

        code.repeat(shares, [], deal)
        return team

    def run(self, worker: ir.Function, threads: Register) -> Register:
        """Gives the status. OpenMP ends the threads that a smaller team leaves out, so all of them come."""
        code = self.code
        with code.if_else(self._is_alone()) as (serial, parallel):
            with serial:
                code.call(worker, [self.address])
            with parallel:
                code.external(_PARALLEL, VOID, worker, self.address, threads, I32(0))
        return code.trunc(code.load(self._word(_STATUS), typ=I64), I32)

    def arguments(self) -> Register:
        return self.code.load(self._word(_ARGUMENTS), typ=POINTER)

    def report(self, status: int) -> None:
        self.code.atomic_rmw("xchg", self._word(_STATUS), I64(status), "monotonic")

    @contextmanager
    def blocks(self, end: ir.Block) -> Iterator[Register]:
        """A loop over the numbers of the blocks that this thread gets, which leaves to `end`."""
        code, shares = self.code, self.code.load(self._word(_SHARES), typ=I64)
        (thread,) = code.either(
            self._is_alone(), lambda: [I32(0)], lambda: [code.external(_THREAD_NUMBER, I32)]
        )
        first, turns = code.zext(thread, I64), code.stack(I64)
        look, take, work, turn = (code.append_basic_block() for _ in range(4))
        code.store(I64(0), turns)
        code.branch(look)

        # Looking first leaves the line of a finished share in every thread's cache.
        code.position_at_end(look)
        share = code.urem(code.add(first, code.load(turns, typ=I64)), shares)
        counter, last = self._word(_NEXT, share), code.load(self._word(_END, share), typ=I64)
        seen = code.load_atomic(counter, "monotonic", 8, typ=I64)
        code.cbranch(code.icmp_signed("<", seen, last), take, turn)

        code.position_at_end(turn)
        code.store(taken := code.add(code.load(turns, typ=I64), I64(1)), turns)
        code.cbranch(code.icmp_signed("<", taken, shares), look, end)

        code.position_at_end(take)
        block = code.atomic_rmw("add", counter, I64(1), "monotonic")
        code.cbranch(code.icmp_signed("<", block, last), work, turn)
        code.position_at_end(work)
        yield block
        code.branch(take)

    def _is_alone(self) -> Register:
        return self.code.icmp_signed("==", self.code.load(self._word(_SHARES), typ=I64), I64(1))

    def _word(self, word: int, share: Register | None = None) -> Register:
        code = self.code
        line = I64(0) if share is None else code.mul(code.add(share, I64(1)), I64(_LINE))
        return code.element_at(self.address, code.add(line, I64(word)), I64)
