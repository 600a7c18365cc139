"""Running a kernel that has x86's matrix instructions, on any CPU.

Each intrinsic in its LLVM IR becomes a call of a plain Python version of Intel's documented operation.
"""

import ctypes
import re
import struct

import numpy as np

from stepwell.backends.cpu.emit import emit_kernel
from stepwell.backends.cpu.runtime import _imports
from stepwell.backends.llvm import machine
from stepwell.dialects.targets.cpu import Cpu

FEATURES = "avx,avx2,fma,avx512f,avx512bw,avx512vl,avx512dq,avx512vnni,avx512bf16,amx-tile,amx-bf16,amx-int8"
SAPPHIRE_RAPIDS = Cpu("sapphirerapids", ",".join(f"+{name}" for name in FEATURES.split(",")), 64, 32, cores=2)

_TILE, _POINTER, _STRIDE = ctypes.c_uint8, ctypes.c_void_p, ctypes.c_int64
_SIGNATURES = {
    "ldtilecfg": [_POINTER],
    "tilerelease": [],
    "tilezero": [_TILE],
    **{name: [_TILE, _POINTER, _STRIDE] for name in ("tileloadd64", "tileloaddt164", "tilestored64")},
    **{name: [_TILE] * 3 for name in ("tdpbf16ps", "tdpbssd")},
    **{name: [_POINTER] for name in ("dpbf16ps", "cvtne2ps2bf16", "pmaddw", "vpdpbusd")},
}


def _memory(address, count):
    return np.ctypeslib.as_array((ctypes.c_uint8 * count).from_address(address))


def _floats(raw):
    """From bfloat16, with subnormal numbers as zero."""
    halves = raw.view(np.uint16).astype(np.uint32)
    return (np.where(halves & 0x7F80, halves, 0).astype(np.uint32) << 16).view(np.float32)


class _Instructions:
    def __init__(self):
        self.tiles, self.faults = None, []

    def ldtilecfg(self, address):
        record = bytes(_memory(address, 64))
        palette, start_row, reserved, *shapes = struct.unpack("<BB14s16H16B", record)
        assert (palette, start_row, reserved) == (1, 0, bytes(14)) and not any(shapes[8:16] + shapes[24:])
        assert max(shapes[:8]) <= 64 and max(shapes[16:]) <= 16
        self.tiles = [np.zeros((shapes[16 + n], shapes[n]), np.uint8) for n in range(8)]

    def tilerelease(self):
        self.tiles = None

    def tilezero(self, tile):
        self.tiles[tile][:] = 0

    def tileloadd64(self, tile, address, stride):
        for n, row in enumerate(self.tiles[tile]):
            row[:] = _memory(address + n * stride, len(row))

    tileloaddt164 = tileloadd64

    def tilestored64(self, tile, address, stride):
        for n, row in enumerate(self.tiles[tile]):
            _memory(address + n * stride, len(row))[:] = row

    def _dot(self, sums, left, right, dtype, elements):
        """Word k of row m, times word n of row k, goes to sum n of row m."""
        assert len({sums, left, right}) == 3
        a, b = (elements(self.tiles[n]).astype(dtype) for n in (left, right))
        a, b = a.reshape(len(a), len(b), -1), b.reshape(len(b), self.tiles[sums].shape[1] // 4, -1)
        self.tiles[sums].view(dtype)[:] += np.einsum("mkg,kng->mn", a, b)

    def tdpbf16ps(self, *tiles):
        self._dot(*tiles, np.float32, _floats)

    def tdpbssd(self, *tiles):
        self._dot(*tiles, np.int32, lambda raw: raw.view(np.int8))

    def dpbf16ps(self, address):
        sums, a, b = _memory(address, 192).reshape(3, 64)
        sums.view(np.float32)[:] += (_floats(a) * _floats(b)).reshape(16, 2).sum(1)

    def cvtne2ps2bf16(self, address):
        high, low = _memory(address, 128).view(np.uint32).reshape(2, 16)
        bits = np.concatenate([low, high])
        quiet, is_nan = bits | 1 << 22, bits << 1 > 0xFF000000
        nearest = np.where(bits & 0x7F800000, bits + 0x7FFF + (bits >> 16 & 1), bits & 0x80000000)
        _memory(address, 64).view(np.uint16)[:] = np.where(is_nan, quiet, nearest) >> 16

    def pmaddw(self, address):
        a, b = (x.view(np.int16).astype(np.int32) for x in _memory(address, 128).reshape(2, 64))
        _memory(address, 64).view(np.int32)[:] = (a * b).reshape(16, 2).sum(1)

    def vpdpbusd(self, address):
        sums, a, b = _memory(address, 192).reshape(3, 64)
        sums.view(np.int32)[:] += (a.astype(np.int32) * b.view(np.int8)).reshape(16, 4).sum(1, np.int32)

    def callback(self, name):
        def call(*arguments):
            try:
                with np.errstate(all="ignore"):
                    getattr(self, name)(*arguments)
            except Exception as error:  # ctypes would only print it.
                self.faults.append(error)

        return ctypes.CFUNCTYPE(None, *_SIGNATURES[name])(call)


def _through_memory(match):
    """A definition that hands an intrinsic's vectors to Python, and reads its result from the first."""
    result, name, short, parameters = match.groups()
    types = re.findall(r"<\d+ x \w+>", parameters)
    return "\n".join(
        [
            f'declare void @"{short}"(ptr)',
            f'define internal {result} @"{name}"({", ".join(f"{t} %x{n}" for n, t in enumerate(types))}) {{',
            "%room = alloca <16 x i32>, i32 3",
            *(
                f"%at{n} = getelementptr {t}, ptr %room, i32 {n}\nstore {t} %x{n}, ptr %at{n}"
                for n, t in enumerate(types)
            ),
            f'call void @"{short}"(ptr %room)\n%y = load {result}, ptr %room\nret {result} %y\n}}',
        ]
    )


def run_kernel(kernel, sizes, memory):
    dots = "dpbf16ps|cvtne2ps2bf16|pmaddw|vpdpbusd"
    text = re.sub(rf"llvm\.x86\.(?=tile|tdp|ldtile|avx512\w*\.({dots}))", "", str(emit_kernel(kernel)))
    text = re.sub(rf'declare (<.*?>) @"(avx512\w*\.({dots})\S*)"\((.*)\)', _through_memory, text)
    instructions, code = _Instructions(), machine.compile_kernel(text.replace("x bfloat", "x i16"))
    callbacks = {name: instructions.callback(name) for name in _SIGNATURES}
    imports = _imports([code]) | {name: machine.address_of(each) for name, each in callbacks.items()}
    library = machine.Library([code], imports, [kernel.label])
    arguments = struct.pack(f"{len(sizes) + len(memory)}q", *sizes, *(x.ctypes.data for x in memory))
    status = library.function(kernel.label, ctypes.c_char_p, ctypes.c_int32)(arguments, 1)
    assert (status, instructions.faults, instructions.tiles) == (0, [], None)
