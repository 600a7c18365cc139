"""Native host code that hands kernels to the CUDA driver.

A kernel's launcher is `status launch(i64 *arguments, i64 *context, i64 *node, i32 *follows_a_kernel)`. By the
context's mode it launches the kernel, adds it to a CUDA graph, or updates its node if the arguments changed.

With programmatic dependent launch a kernel reads its weights at once, while earlier work on the stream may be
writing them. So only a kernel that follows another of its segment is launched that way. One without blocks is
not launched, and does not count.
"""

import math
from collections.abc import Sequence
from enum import IntEnum

from llvmlite import ir

from stepwell.backends.cuda.emit import TENSOR_MAP_ALIGNMENT, TENSOR_MAP_BYTES
from stepwell.backends.llvm.code import I8, I32, I64, POINTER, Code, Register
from stepwell.backends.llvm.indices import Indices
from stepwell.backends.runtime.segment import SEGMENT_SYMBOL, FrameReader, Segment
from stepwell.dialects.core.index import highest, maximum, minimum, product
from stepwell.dialects.core.ir import Value
from stepwell.dialects.gpu import ops as gpu
from stepwell.dialects.gpu.allocation import shared_bytes
from stepwell.dialects.gpu.tma import LONGEST_DIMENSION
from stepwell.dialects.host.ops import Launch
from stepwell.dialects.tile import ops as tile
from stepwell.dialects.tile.layout import WARP


class Mode(IntEnum):
    LAUNCH = 0
    RECORD = 1
    UPDATE = 2


# The context is a mode, and the stream, graph or executable graph that it applies to.
# A node is the kernel's function, its handle in the graph, and then the arguments that it last had.
FUNCTION, HANDLE, LAST_ARGUMENTS = range(3)
MISALIGNED = -1
"""The status of a segment that launched nothing, as a buffer does not start at a multiple of 16 bytes."""
TOO_LONG_FOR_TMA = -2
"""The status of a kernel whose symbolic sizes make a tensor map that its coordinates cannot reach."""
DRIVER_FUNCTIONS = (
    "cuLaunchKernelEx",
    "cuGraphAddKernelNode_v2",
    "cuGraphExecKernelNodeSetParams_v2",
    "cuTensorMapEncodeTiled",
)

# From cuda.h.
MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
_PROGRAMMATIC_STREAM_SERIALIZATION = 6
_MAP_TYPE_BY_BYTES = {1: 0, 2: 1, 4: 2, 8: 4}
_MAP_TYPE_F32, _MAP_TYPE_TF32 = 7, 11
_MAP_SWIZZLE_BY_BYTES = {32: 1, 64: 2, 128: 3}
_L2_PROMOTION_128_BYTES = 2


def node_words(launch: Launch) -> int:
    return LAST_ARGUMENTS + len(launch.sizes) + len(launch.buffers)


def aligned_arguments(kernel: tile.Kernel) -> tuple[int, ...]:
    """The buffers that must start at a multiple of 16 bytes, by position."""
    wide = {op.buffer for op in kernel.body.find(tile.Access) if op.run > 1}
    wide |= {op.buffer for op in kernel.body.find(gpu.TensorMap)}
    return tuple(n for n, buffer in enumerate(kernel.body.arguments) if buffer in wide)


def record(code: Code, *fields: Register) -> Register:
    """A C struct or array on the stack."""
    type = ir.LiteralStructType([field.type for field in fields])
    struct = code.stack(type)
    for n, field in enumerate(fields):
        code.store(field, code.gep(struct, [I32(0), I32(n)], source_etype=type))
    return struct


def return_on_error(code: Code, status: Register) -> None:
    with code.when(code.icmp_signed("!=", status, I32(0)), likely=False):
        code.ret(status)


def emit_launcher(kernel: tile.Kernel) -> ir.Module:
    module = ir.Module()
    code = Code(module, kernel.label, I32, [POINTER] * 4)
    arguments, context, node, follows_a_kernel = code.function.args
    null, indices = POINTER(None), Indices(code)

    def word(array: Register, n: int) -> Register:
        return code.load(code.element_at(array, n, I64), typ=I64)

    def in_mode(mode: Mode) -> Register:
        return code.icmp_signed("==", word(context, 0), I64(mode.value))

    count = len(kernel.sizes) + len(kernel.body.arguments)
    with code.when(code.not_(in_mode(Mode.LAUNCH))):
        last = code.element_at(node, LAST_ARGUMENTS, I64)
        same = code.icmp_signed("==", code.external("memcmp", I32, last, arguments, I64(8 * count)), I32(0))
        with code.when(code.and_(same, in_mode(Mode.UPDATE))):
            code.ret(I32(0))
        code.external("memcpy", POINTER, last, arguments, I64(8 * count))
    for n, size in enumerate(kernel.sizes):
        indices.bind(size, word(arguments, n))
    # The driver refuses 2**31 blocks, so more must not wrap around to fewer.
    blocks = indices.value(minimum(gpu.cluster_size(kernel) * product(a.size for a in kernel.grid), 2**31))
    with code.when(code.icmp_signed("<=", blocks, I64(0))):
        code.ret(I32(0))

    addresses = {
        buffer: word(arguments, n) for n, buffer in enumerate(kernel.body.arguments, len(kernel.sizes))
    }
    maps = [_encode(indices, described, addresses) for described in kernel.body.find(gpu.TensorMap)]
    parameters = record(code, *(code.element_at(arguments, n, I64) for n in range(count)), *maps)
    threads = gpu.block_warps(kernel) * WARP
    geometry = [code.trunc(blocks, I32), *map(I32, (1, 1, threads, 1, 1, shared_bytes(kernel)))]
    function, subject = word(node, FUNCTION), word(context, 1)
    with code.when(in_mode(Mode.LAUNCH)):
        dependent = record(code, I32(_PROGRAMMATIC_STREAM_SERIALIZATION), I32(0), I64(1), *[I64(0)] * 7)
        attributes = code.load(follows_a_kernel, typ=I32) if kernel.body.find(gpu.AwaitPrevious) else I32(0)
        code.store(I32(1), follows_a_kernel)
        configuration = record(code, *geometry, subject, dependent, attributes)
        code.ret(code.external("cuLaunchKernelEx", I32, configuration, function, parameters, null))
    description = record(code, function, *geometry, parameters, null, null, null)
    with code.when(in_mode(Mode.RECORD)):
        handle = code.element_at(node, HANDLE, I64)
        code.ret(code.external("cuGraphAddKernelNode_v2", I32, handle, subject, null, I64(0), description))
    code.ret(
        code.external("cuGraphExecKernelNodeSetParams_v2", I32, subject, word(node, HANDLE), description)
    )
    return module


def _map_type(described: gpu.TensorMap) -> int:
    """A copy only moves bits, but an addition takes its type from the map."""
    if any(isinstance(user, gpu.TmaStore) and user.adds for user in described.result.users):
        return _MAP_TYPE_F32
    return _MAP_TYPE_TF32 if described.rounds_to_tf32 else _MAP_TYPE_BY_BYTES[described.buffer.dtype.bytes]


def _encode(indices: Indices, described: gpu.TensorMap, addresses: dict[Value, Register]) -> Register:
    code, rank, element = indices.code, len(described.sizes), described.buffer.dtype.bytes
    for size in described.sizes:
        if highest(size) > LONGEST_DIMENSION:
            with code.when(code.icmp_signed(">", indices.value(size), I64(LONGEST_DIMENSION)), likely=False):
                code.ret(I32(TOO_LONG_FOR_TMA))
    swizzle = 0 if math.prod(described.box[1:]) == 1 else _MAP_SWIZZLE_BY_BYTES[described.box[0] * element]
    encoded = code.stack(I8, TENSOR_MAP_BYTES)
    encoded.align = TENSOR_MAP_ALIGNMENT
    status = code.external(
        "cuTensorMapEncodeTiled",
        I32,
        encoded,
        I32(_map_type(described)),
        I32(rank),
        code.add(addresses[described.buffer], indices.value(described.offset * element)),
        record(code, *(indices.value(maximum(size, 1)) for size in described.sizes)),
        record(code, *(indices.value(stride * element) for stride in described.strides[1:])),
        record(code, *map(I32, (*described.box, 1, 1, 1)[:rank])),
        record(code, *[I32(1)] * rank),
        *map(I32, (0, swizzle, _L2_PROMOTION_128_BYTES, 0)),
    )
    return_on_error(code, status)
    return encoded


def emit_segment(
    segment: Segment, aligned: Sequence[Value], node_starts: Sequence[int], dependent_launch: bool
) -> ir.Module:
    """`status segment(i64 *frame, i64 *context, i64 *nodes)`, which calls the launchers in order."""
    module = ir.Module()
    code = Code(module, SEGMENT_SYMBOL, I32, [POINTER] * 3)
    frame, context, nodes = code.function.args
    reader = FrameReader(segment, code, frame)
    low_bits = I64(0)
    for buffer in aligned:
        low_bits = code.or_(low_bits, reader.address(buffer))
    with code.when(code.icmp_signed("!=", code.and_(low_bits, I64(15)), I64(0)), likely=False):
        code.ret(I32(MISALIGNED))
    follows_a_kernel = record(code, I32(0))
    for launch, first_word in zip(segment.launches, node_starts, strict=True):
        node = code.element_at(nodes, first_word, I64)
        status = code.external(launch.kernel, I32, reader.arguments(launch), context, node, follows_a_kernel)
        return_on_error(code, status)
        if not dependent_launch:
            code.store(I32(0), follows_a_kernel)
    code.ret(I32(0))
    return module
