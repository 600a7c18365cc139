"""Multiplying 8-bit operands as bfloat16, which holds them exactly, where the tensor cores do not take them.

The casts become prologues, or join the kernels that quantise.
"""

from stepwell.dialects.core.ir import Block, Value
from stepwell.dialects.core.types import DType
from stepwell.dialects.graph.algebra import BlockMatmul, ByteMatmul, MatrixProduct
from stepwell.dialects.graph.builder import GraphBuilder

EXACT_TERMS = 1024
"""A sum of so many products of signed bytes is at most 2**24, up to which float32 has every whole number."""


def product_of_halves(b: GraphBuilder, left: Value, right: Value) -> Value:
    """Of any two 8-bit floats, or any two 8-bit integers."""
    halves = b.cast(left, DType.BF16), b.cast(right, DType.BF16)
    if left.dtype.is_float:
        return b.matmul(*halves)
    block = EXACT_TERMS if left.dtype.is_signed else EXACT_TERMS // 2
    return b.emit(BlockMatmul(*halves, block, DType.I32))


def widen_bytes(block: Block, native: tuple[DType, ...]) -> None:
    """`native` has the dtypes that the machine's matrix instruction takes."""
    for op in block.find(MatrixProduct):
        if not isinstance(op, ByteMatmul | BlockMatmul) or op.a.dtype.bytes != 1:
            continue
        is_matrix_product = not {0, 1} & {*op.a.shape[-2:], op.b.shape[-1]}
        if op.a.dtype in native and is_matrix_product and not op.a.tensor.on_host:
            continue
        b = GraphBuilder.ahead_of(op)
        if isinstance(op, ByteMatmul):
            op.replace_with(product_of_halves(b, op.a, op.b))
        else:
            op.update(a=b.cast(op.a, DType.BF16), b=b.cast(op.b, DType.BF16))
