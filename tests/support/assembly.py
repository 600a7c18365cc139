"""What the assembler makes of the kernels of a benchmark's block. It needs no GPU."""

import re
import subprocess
from unittest.mock import patch

import torch
from cuda.pathfinder import find_nvidia_binary_utility

from stepwell.backends.compile.kernels import emit
from stepwell.backends.cuda import toolchain
from stepwell.cli.benchmark.blocks.block import Factory
from stepwell.cli.benchmark.blocks.spec import Spec
from stepwell.dialects.gpu.ops import Wgmma
from stepwell.internals.tensors import leaves
from stepwell.lowering.settings import Observer
from support.hopper import assembler_log
from support.lowered import lowered_kernels


def _unwritten(factory, *shape, scale=1.0, dtype=None):
    return torch.empty(shape, dtype=dtype or factory.dtype)


def main_loops(ptx, folder):
    """The instructions of each innermost loop that multiplies on the tensor cores."""
    (cubin := folder / "kernel.cubin").write_bytes(toolchain.assemble(ptx, (9, 0)))
    command = [find_nvidia_binary_utility("nvdisasm"), "--print-code", cubin]
    text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    labels = {label[1]: label.start() for label in re.finditer(r"^(\.L\w+):", text, re.MULTILINE)}
    jumps = ((labels[jump[1]], jump.end()) for jump in re.finditer(r"BRA\b[^;]*?(\.L\w+)", text))
    # A wait's retry lies behind the kernel's end, and jumps back over all of it.
    loops = [text[start:end] for start, end in jumps if not re.search(r"/\s+EXIT", text[start:end])]
    multiplying = [loop for loop in loops if "GMMA" in loop]
    return [loop for loop in multiplying if not any(other in loop for other in multiplying if other != loop)]


def assert_products_run_freely(name, folder):
    """No `wgmma` is serialised, and no main loop touches local memory. Gives the number of main loops."""
    spec = Spec.parse(name, "cuda")
    with patch.object(Factory, "noise", _unwritten):
        block = spec.build("cpu")
    for x in leaves(block.operands[: block.trained]) if spec.train else ():
        x.requires_grad_(x.is_floating_point())
    count = 0
    for kernel in lowered_kernels(block.function, *block.operands):
        if kernel.body.find(Wgmma):
            ptx = emit(kernel, Observer())
            assert "serialized" not in assembler_log(ptx), kernel.label
            loops = main_loops(ptx, folder)
            assert not any(re.search(r"\b(STL|LDL)\b", loop) for loop in loops), kernel.label
            count += len(loops)
    return count
