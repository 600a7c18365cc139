"""TMA and the tensor cores: where they find each element, in shared memory and in registers."""

from typing import NamedTuple

import numpy as np

from support.ptx.arithmetic import TYPES, from_bits, rounded_to_tf32


def _swizzled(addresses, row_bytes):
    return addresses ^ (addresses >> 7) % (row_bytes // 16) << 4


def elements(memory, addresses, size):
    """The `size` bytes at each address, as one unsigned integer."""
    assert not (addresses % size).any(), "a misaligned access"
    return memory[addresses[..., None] + np.arange(size)].view(f"u{size}")[..., 0]


class TensorMap(NamedTuple):
    memory: np.ndarray
    element: int
    sizes: list[int]
    strides: list[int]
    box: tuple[int, ...]
    rounds_to_tf32: bool

    def move(self, start, shared, address, loads, adds=False):
        """Copies one box, and gives its bytes."""
        row_bytes, element = self.box[0] * self.element, self.element
        if np.prod(self.box[1:]) == 1:
            assert row_bytes % 16 == 0
            row_bytes = 16  # One row is not permuted.
        assert address % (8 * row_bytes) == start[0] * element % 16 == 0 and max(self.box) <= 256
        assert not any(stride * element % 16 for stride in self.strides[1:])
        points = np.indices(self.box[::-1]).reshape(len(start), -1)[::-1].T + start
        inside = ((points >= 0) & (points < self.sizes)).all(1)
        there = element * (points[inside] @ self.strides)[:, None] + np.arange(element)
        here = _swizzled(address + element * np.arange(len(points)), row_bytes)[:, None] + np.arange(element)
        if loads:
            data = self.memory[there]
            shared[here] = 0
            shared[here[inside]] = rounded_to_tf32(data).view(np.uint8) if self.rounds_to_tf32 else data
        elif adds:
            sums = self.memory[there].view(np.float32) + shared[here[inside]].view(np.float32)
            self.memory[there] = sums.view(np.uint8)
        else:
            self.memory[there] = shared[here[inside]]
        return here.size


def _numbers(bits, type):
    return from_bits(bits & 0xFFFFE000 if type == "tf32" else bits, type).astype(np.float64)


def described(shared, descriptor, rows, type, is_transposed):
    """The `rows` by 32 bytes along K that a `wgmma` descriptor stands for."""
    start, leading, stride = (16 * (descriptor >> shift & 0x3FFF) for shift in (0, 16, 32))
    width, size = {1: 128, 2: 64, 3: 32}[descriptor >> 62], TYPES[type].itemsize
    row, k = np.indices((rows, 32 // size))
    if is_transposed:
        offsets = row * size // width * leading + row * size % width + k // 8 * stride + k % 8 * width
    else:
        offsets = row // 8 * stride + row % 8 * width + k * size
    return _numbers(elements(shared, _swizzled(start + offsets, width), size), type)


def from_fragments(registers, type, row_blocks):
    """Each register holds a block of 8 rows by 16 bytes for each warp. The blocks go down, then across."""
    words = np.array(registers, np.uint32).reshape(-1, row_blocks, len(registers[0]) // 32, 8, 4)
    rows = words.transpose(2, 1, 3, 0, 4).reshape(-1, 4 * len(words))
    return _numbers(np.ascontiguousarray(rows).view(f"u{TYPES[type].itemsize}"), type)


def to_accumulators(matrix):
    """For each register of the accumulator, the element that each thread has in it."""
    warp, lane = divmod(np.arange(2 * len(matrix)), 32)
    return [
        matrix[16 * warp + lane // 4 + 8 * (n // 2 % 2), 8 * (n // 4) + 2 * (lane % 4) + n % 2]
        for n in range(matrix.shape[1] // 2)
    ]


def load_matrices(shared, addresses, is_transposed):
    """`ldmatrix.x4`: each lane names a row of eight, and gets two neighbours from each matrix."""
    matrices = elements(shared, addresses[:, None] + 2 * np.arange(8), 2).reshape(4, 8, 8)
    assert not (addresses % 16).any(), "a misaligned row"
    return np.ascontiguousarray(matrices.mT if is_transposed else matrices).view(np.uint32).reshape(4, 32)
