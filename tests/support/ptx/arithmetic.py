"""The instructions that work on one thread's registers. A register is held as 64 bits."""

import operator

import ml_dtypes
import numpy as np

TYPES = {
    f"{kind}{n}": np.dtype(f"{name}{n}")
    for kind, name in zip("bus", ("uint", "uint", "int"), strict=True)
    for n in (8, 16, 32, 64)
}
TYPES |= {f"f{n}": np.dtype(f"float{n}") for n in (16, 32, 64)}
TYPES |= {"bf16": np.dtype(ml_dtypes.bfloat16), "pred": np.dtype(bool), "tf32": np.dtype("float32")}
TYPES |= {"e4m3": np.dtype(ml_dtypes.float8_e4m3fn), "e5m2": np.dtype(ml_dtypes.float8_e5m2)}

_PLAIN = {
    **dict.fromkeys(("mov", "cvta"), lambda x: x),
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs", "xor")},
    **{"and": operator.and_, "or": operator.or_, "not": operator.invert, "mad": lambda x, y, z: x * y + z},
    **{"min": np.fmin, "max": np.fmax, "sqrt": np.sqrt, "ex2": np.exp2, "lg2": np.log2, "rem": np.fmod},
    **{"rcp": lambda x: 1 / x, "rsqrt": lambda x: 1 / np.sqrt(x), "copysign": lambda x, y: np.copysign(y, x)},
}
_ROUNDINGS = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}


def from_bits(bits, type):
    return bits.astype(f"u{TYPES[type].itemsize}").view(TYPES[type])


def to_bits(x):
    """Signed integers are extended, as a load or a `cvt` into a wider register does."""
    return x.astype(np.uint64) if x.dtype.kind in "iub" else x.view(f"u{x.itemsize}").astype(np.uint64)


def rounded_to_tf32(x):
    return ((x.view(np.uint32) + 0x1000) & 0xFFFFE000).view(np.float32)


def _flushed(x):
    return np.where(abs(x) < np.finfo(np.float32).tiny, x * 0, x) if x.dtype == np.float32 else x


def _compared(name, x, y):
    unordered = (x != x) | (y != y)
    if name in ("nan", "num"):
        return unordered == (name == "nan")
    return np.where(unordered, name.endswith("u"), getattr(operator, name.removesuffix("u"))(x, y))


def _converted(words, read):
    result, source = words[-2:]
    if result.endswith("x2"):
        narrow = TYPES[result[:-2]]
        limit = float(ml_dtypes.finfo(narrow).max) if "satfinite" in words else np.inf
        upper, lower = (to_bits(read(n, source).clip(-limit, limit).astype(narrow)) for n in (0, 1))
        return upper << np.uint64(8 * narrow.itemsize) | lower
    x = read(0, source)
    for rounding in _ROUNDINGS.keys() & words:
        x = _ROUNDINGS[rounding](x.astype(np.float64))
        if result[0] in "su":
            x = np.nan_to_num(x).clip(np.iinfo(TYPES[result]).min, np.iinfo(TYPES[result]).max)
    if "sat" in words:
        x = np.nan_to_num(x).clip(0, 1)
    return rounded_to_tf32(x) if result == "tf32" else x.astype(TYPES[result])


def _fused(words, x, y, z):
    exact = x.astype(np.longdouble) * y + z
    result = exact.astype(x.dtype)
    return np.where(result > exact, np.nextafter(result, -np.inf), result) if "rm" in words else result


def compute(words, read, count):
    """`words` is the opcode, split at its dots. `read(n, type)` gives the nth of `count` source operands."""
    name, type = words[0], words[-1]
    result = _computed(words, name, type, read, count)
    return _flushed(result) if "ftz" in words else result


def _computed(words, name, type, read, count):
    if name == "cvt":
        return _converted(words, read)
    if type.endswith("16x2"):
        halves = [[from_bits(read(n, "u32") >> shift, type[:-2]) for n in range(count)] for shift in (16, 0)]
        singles = (_computed(words, name, type[:-2], lambda n, _, own=own: own[n], count) for own in halves)
        upper, lower = map(to_bits, singles)
        return upper << np.uint64(16) | lower
    x, bits = read(0, type), 8 * TYPES[type].itemsize
    match name:
        case "setp":
            holds = _compared(words[1], x, read(1, type))
            return _PLAIN[words[2]](holds, read(2, "pred")) if words[2] in _PLAIN else holds
        case "selp":
            return np.where(read(2, "pred"), x, read(1, type))
        case "shl" | "shr":
            shift = np.minimum(read(1, "u32"), bits).astype(x.dtype)
            return x << shift if name == "shl" else x >> shift
        case "shf":
            both, shift = read(1, "u32").astype(np.uint64) << np.uint64(32) | x, read(2, "u32") % 32
            return (both << shift >> np.uint64(32) if "l" in words else both >> shift).astype(np.uint32)
        case "bfe":
            start, length = read(1, "u32").astype(x.dtype), read(2, "u32").astype(x.dtype)
            return x << (bits - start - length) >> (bits - length)
        case "lop3":
            inputs, table = [read(n, type) for n in range(3)], read(3, type)
            rows = ([y if row >> 2 - n & 1 else ~y for n, y in enumerate(inputs)] for row in range(8))
            return sum((a & b & c) * (table >> row & 1) for row, (a, b, c) in enumerate(rows))
        case "prmt":
            both = read(1, "u32").astype(np.uint64) << np.uint64(32) | x
            choices = [read(2, "u32") >> 4 * n & 15 for n in range(4)]
            picked = [(both >> 8 * (choice & 7) & 255, choice & 8) for choice in choices]
            return sum(
                np.where(sign, 255 * (byte >> 7), byte) << 8 * n for n, (byte, sign) in enumerate(picked)
            )
        case "mul" | "mad" if "hi" in words:
            return (x.astype(object) * read(1, type).astype(object) >> bits).astype(x.dtype)
        case "mul" | "mad" if "wide" in words:
            wide = f"{type[0]}{2 * bits}"
            return x.astype(TYPES[wide]) * read(1, type) + (read(2, wide) if name == "mad" else 0)
        case "fma":
            return _fused(words, x, read(1, type), read(2, type))
        case "div":
            y = read(1, type)
            return x / y if type[0] == "f" else (x - np.fmod(x, y)) // y
        case "min" | "max" if "NaN" in words:
            return getattr(np, f"{name}imum")(x, read(1, type))
    return _PLAIN[name](x, *(read(n, type) for n in range(1, count)))
