"""What C code does in another way on a CPU and on a GPU."""

import platform
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any

from llvmlite import ir

from stepwell.backends.binary import Binary
from stepwell.backends.c.status import Status, fail_if
from stepwell.backends.cpu import emit as cpu_kernels
from stepwell.backends.cpu import runtime as cpu
from stepwell.backends.cpu.arithmetic import SLEEF_PREFIX
from stepwell.backends.cuda import driver, launcher
from stepwell.backends.llvm import machine
from stepwell.backends.llvm.code import I8, I32, I64, POINTER, Code, Register
from stepwell.backends.llvm.data import constant_bytes
from stepwell.backends.runtime.segment import SEGMENT_SYMBOL, Segment
from stepwell.dialects.targets.cpu import host_cpu
from stepwell.dialects.tile.ops import Kernel

_EAX, _EBX, _ECX, _EDX = range(4)
_CPUID_BITS = {
    (1, 0, _ECX): {"ssse3": 9, "fma": 12, "sse4.1": 19, "sse4.2": 20, "movbe": 22, "avx": 28, "f16c": 29},
    (7, 0, _EBX): {
        "bmi": 3,
        "avx2": 5,
        "bmi2": 8,
        "avx512f": 16,
        "avx512dq": 17,
        "avx512bw": 30,
        "avx512vl": 31,
    },
    (7, 0, _ECX): {"avx512vbmi": 1, "avx512vbmi2": 6, "gfni": 8, "avx512vnni": 11},
    (7, 0, _EDX): {"avx512fp16": 23},
    (7, 1, _EAX): {"avxvnni": 4, "avx512bf16": 5},
}
"""By leaf, subleaf and register, the features of x86 that LLVM uses in kernels."""


class Machine(ABC):
    """Gathers the code of every program's kernels and segments."""

    context: Any
    """The type of the last parameter of `NAME_run`."""

    def __init__(self, target: Any) -> None:
        self.target, self.parts = target, list[Any]()
        """LLVM's target machine, and the modules to link."""

    @property
    def code_words(self) -> int:
        """The length of `NAME_code`. Its first word says whether it is open."""
        return 1

    def _add_segment(self, module: ir.Module, names: Mapping[str, str]) -> str:
        """Two programs may give one label to two kernels, so each gets a new name."""
        self.parts.append(part := machine.parse(str(module), self.target))
        name = part.get_function(SEGMENT_SYMBOL).name = f"{SEGMENT_SYMBOL}.{len(self.parts)}"
        for function in part.functions:
            function.name = names.get(function.name, function.name)
        return name

    def _add_kernel(self, module: ir.Module, label: str) -> str:
        self.parts.append(part := machine.parse(str(module), self.target))
        name = part.get_function(label).name = f"{label}.{len(self.parts)}"
        return name

    @abstractmethod
    def add_kernels(self, kernels: list[Kernel], binaries: Mapping[str, Binary]) -> None:
        """Those of the program whose segments come next."""

    @abstractmethod
    def run(self, segment: Segment, code: Code, frame: Register, opened: Register, context: Register) -> None:
        """Returns from the function if it fails."""

    def read_flag(self, code: Code, address: Register, context: Register) -> Register:
        return code.load(code.inttoptr(address, POINTER), typ=I8)

    @abstractmethod
    def open(self, code: Code, opened: Register) -> None: ...

    def close(self, code: Code, opened: Register) -> None: ...  # noqa: B027

    def support(self) -> Iterator[ir.Module]:
        """What stands in for torch's libraries."""
        yield from ()


class Cpu(Machine):
    context = I32

    def __init__(self) -> None:
        super().__init__(machine.host_machine())
        self.vector_functions: dict[str, ir.FunctionType] = {}

    def add_kernels(self, kernels: list[Kernel], binaries: Mapping[str, Binary]) -> None:
        self.names = {}
        for kernel in kernels:
            module = cpu_kernels.emit_kernel(kernel)
            self.vector_functions |= {
                f.name: f.ftype for f in module.functions if f.name.startswith(SLEEF_PREFIX)
            }
            self.names[kernel.label] = self._add_kernel(module, kernel.label)
            machine.optimise(self.parts[-1], self.target)

    def run(self, segment: Segment, code: Code, frame: Register, opened: Register, context: Register) -> None:
        status = code.external(self._add_segment(cpu.emit_segment(segment), self.names), I32, frame, context)
        with code.when(code.icmp_signed("!=", status, I32(0)), likely=False):
            for number, fault in enumerate(cpu_kernels.FAULTS, 1):
                is_it = code.icmp_signed("==", code.urem(status, I32(cpu.STATUSES)), I32(number))
                fail_if(code, is_it, Status[fault.name])
            code.ret(I32(Status.OUT_OF_MEMORY.value))

    def open(self, code: Code, opened: Register) -> None:
        cpuid = ir.FunctionType(ir.LiteralStructType([I32] * 4), [I32, I32])
        features = host_cpu().features.split(",") if platform.machine() == "x86_64" else []
        for (leaf, subleaf, register), bits in _CPUID_BITS.items():
            if wanted := sum(1 << bit for feature, bit in bits.items() if f"+{feature}" in features):
                operands = I32(leaf), I32(subleaf)
                found = code.asm(cpuid, "cpuid", "={ax},={bx},={cx},={dx},{ax},{cx}", operands, True)
                lacking = code.and_(code.not_(code.extract_value(found, register)), I32(wanted))
                fail_if(code, code.icmp_unsigned("!=", lacking, I32(0)), Status.WRONG_MACHINE)

    def support(self) -> Iterator[ir.Module]:
        """SLEEF's functions take one lane at a time from C's library."""
        module = ir.Module()
        for name, type in self.vector_functions.items():
            code = Code(module, name, type.return_type, type.args)
            ((function, precision),) = re.findall(rf"{SLEEF_PREFIX}(\w+)([fd])\d+_u\d+", name)
            scalar, element = function + precision.removesuffix("d"), type.return_type.element
            lanes = zip(*map(code.lanes_of, code.function.args), strict=True)
            code.ret(code.from_lanes([code.external(scalar, element, *lane) for lane in lanes]))
        cpu.emit_narrowing(module)
        yield module


class Gpu(Machine):
    """After its first word, `NAME_code` has a module and a function for each kernel."""

    context = I64

    def __init__(self) -> None:
        super().__init__(machine.any_machine(level=0))
        self.loaded: list[tuple[str, Binary]] = []

    @property
    def code_words(self) -> int:
        return 1 + 2 * len(self.loaded)

    def add_kernels(self, kernels: list[Kernel], binaries: Mapping[str, Binary]) -> None:
        self.binaries, self.names, self.functions = binaries, {}, {}
        for kernel in kernels:
            self.names[kernel.label] = self._add_kernel(launcher.emit_launcher(kernel), kernel.label)
            self.loaded.append((kernel.label, binaries[kernel.label]))
            self.functions[kernel.label] = 2 * len(self.loaded)

    def run(self, segment: Segment, code: Code, frame: Register, opened: Register, context: Register) -> None:
        """To launch a kernel, its launcher reads only the function from its node."""
        launches = segment.launches
        aligned = {segment.whole_of(x.buffers[n]) for x in launches for n in self.binaries[x.kernel].aligned}
        nodes = [self.functions[launch.kernel] - launcher.FUNCTION for launch in launches]
        module = launcher.emit_segment(segment, [x for x in segment.buffers if x in aligned], nodes, True)
        mode = launcher.record(code, I64(launcher.Mode.LAUNCH.value), context)
        launcher.return_on_error(
            code, code.external(self._add_segment(module, self.names), I32, frame, mode, opened)
        )

    def read_flag(self, code: Code, address: Register, context: Register) -> Register:
        flag = code.stack(I8)
        launcher.return_on_error(
            code, code.external("cuMemcpyDtoHAsync_v2", I32, flag, address, I64(1), context)
        )
        launcher.return_on_error(code, code.external("cuStreamSynchronize", I32, context))
        return code.load(flag, typ=I8)

    def open(self, code: Code, opened: Register) -> None:
        def call(function: str, *arguments: Register) -> None:
            launcher.return_on_error(code, code.external(function, I32, *arguments))

        call("cuDriverGetVersion", version := code.stack(I32))
        major, minor = driver.FIRST_WITH_PROGRAMMATIC_EDGES  # The caller may capture the launches.
        is_old = code.icmp_signed("<", code.load(version, typ=I32), I32(1000 * major + 10 * minor))
        fail_if(code, is_old, Status.WRONG_MACHINE)
        for n, (label, binary) in enumerate(self.loaded):
            module, function = (code.element_at(opened, 2 * n + word, I64) for word in (1, 2))
            call("cuModuleLoadData", module, constant_bytes(code.module, binary.cubin))
            name = constant_bytes(code.module, label.encode() + b"\0")
            call("cuModuleGetFunction", function, code.load(module, typ=I64), name)
            shared = I32(launcher.MAX_DYNAMIC_SHARED_SIZE_BYTES), I32(binary.shared_bytes)
            call("cuFuncSetAttribute", code.load(function, typ=I64), *shared)

    def close(self, code: Code, opened: Register) -> None:
        for n in range(len(self.loaded)):
            module = code.load(code.element_at(opened, 2 * n + 1, I64), typ=I64)
            with code.when(code.icmp_unsigned("!=", module, I64(0))):
                code.external("cuModuleUnload", I32, module)
