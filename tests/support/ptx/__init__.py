"""An interpreter of PTX, written from NVIDIA's manual, that runs a kernel thread by thread.

The emulator finds races, but works on whole tiles. This sees what it cannot: layouts, swizzles, descriptors
and all else that the emitter adds. Asynchronous operations end at once here.
"""

from contextlib import contextmanager
from functools import cache
from unittest import mock

import numpy as np

from stepwell.backends.compile.kernels import emit
from stepwell.backends.runtime import interpreted
from stepwell.dialects.core.index import evaluate, product
from stepwell.dialects.gpu import ops as gpu
from stepwell.dialects.gpu.allocation import shared_bytes
from stepwell.lowering.settings import Observer
from support.ptx.block import BUFFER_SHIFT, Block, parse, run
from support.ptx.tensor_units import TensorMap


@contextmanager
def thread_by_thread():
    """Here, the target "emulator" runs each kernel's PTX."""
    program_of = cache(lambda kernel: parse(emit(kernel, Observer())))

    def run_kernel(kernel, sizes, memory):
        known, buffers = dict(zip(kernel.sizes, sizes, strict=True)), [x.view(np.uint8) for x in memory]
        maps = [_encoded(each, known, kernel, buffers) for each in kernel.body.find(gpu.TensorMap)]
        parameters = [*sizes, *((n + 1) << BUFFER_SHIFT for n in range(len(buffers))), *maps]
        threads = 32 * gpu.block_warps(kernel)
        for number in range(evaluate(product(axis.size for axis in kernel.grid), known)):
            cluster = []
            for _ in range(gpu.cluster_size(kernel)):
                cluster.append(
                    Block(
                        program_of(kernel),
                        parameters,
                        buffers,
                        shared_bytes(kernel),
                        threads,
                        number,
                        cluster,
                    )
                )
            run(cluster)

    with mock.patch.object(interpreted, "run_kernel", run_kernel), np.errstate(all="ignore"):
        yield


def _encoded(op, known, kernel, buffers):
    element, memory = op.buffer.dtype.bytes, buffers[kernel.body.arguments.index(op.buffer)]
    sizes, strides = ([int(evaluate(n, known)) for n in numbers] for numbers in (op.sizes, op.strides))
    box = (*op.box, 1, 1, 1)[: len(sizes)]
    return TensorMap(
        memory[element * evaluate(op.offset, known) :], element, sizes, strides, box, op.rounds_to_tf32
    )
