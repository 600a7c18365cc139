"""NumPy arrays, which are what the reference interpreters compute on."""

from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from stepwell.dialects.core.types import DType

if TYPE_CHECKING:
    import torch

Array: TypeAlias = np.ndarray[Any, Any]

DTYPE_NAMES = {
    DType.BOOL: "bool",
    DType.U8: "uint8",
    DType.I8: "int8",
    DType.I16: "int16",
    DType.I32: "int32",
    DType.I64: "int64",
    DType.F16: "float16",
    DType.BF16: "bfloat16",
    DType.F32: "float32",
    DType.F64: "float64",
}
"""The name of each dtype in both NumPy and torch."""


class _NumpyTypes(dict[DType, np.dtype[Any]]):
    def __missing__(self, dtype: DType) -> np.dtype[Any]:
        """Importing bfloat16 takes as long as loading a whole model's kernels from the cache."""
        import ml_dtypes

        return self.setdefault(dtype, np.dtype(ml_dtypes.bfloat16))


NUMPY = _NumpyTypes({dtype: np.dtype(name) for dtype, name in DTYPE_NAMES.items() if dtype is not DType.BF16})


def _is_bfloat16(array: Array) -> bool:
    return str(array.dtype.type.__name__) == "bfloat16"


def convert(array: Any, dtype: DType) -> Array:
    """A cast as torch does it: to 16-bit floats by way of float32, to narrow integers by way of int64."""
    source = np.asarray(array)
    with np.errstate(all="ignore"):
        if dtype.is_half or _is_bfloat16(source):
            source = source.astype(np.float32)
        if source.dtype.kind == "f" and not dtype.is_float and dtype is not DType.BOOL:
            source = source.astype(np.int64)
        return source.astype(NUMPY[dtype])


def with_more_digits(array: Array, dtype: DType) -> Array:
    """Values of `dtype`, held so that a long sum of them need round only once."""
    if dtype is DType.F64:
        return np.asarray(array, np.longdouble)
    return convert(array, DType.F64) if dtype.is_float else array


def span_of(tensor: "torch.Tensor") -> int:
    """The elements of memory from a tensor's first to its last."""
    reach = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return reach + 1 if tensor.numel() else 0


def from_torch(tensor: "torch.Tensor") -> Array:
    """The tensor's memory as an array."""
    import torch

    if tensor.dtype is torch.bfloat16:
        return tensor.detach().view(torch.int16).numpy().view(NUMPY[DType.BF16])
    return tensor.detach().numpy()


def to_torch(array: Any) -> "torch.Tensor":
    """A contiguous copy of the array."""
    import torch

    copy = np.array(array, order="C")
    if _is_bfloat16(copy):
        return torch.from_numpy(copy.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(copy)
