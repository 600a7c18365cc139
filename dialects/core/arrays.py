"""NumPy arrays, which are what the reference interpreters compute on."""

from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from stepwell.dialects.core.types import LARGEST_E4M3, SIGNED, DType

if TYPE_CHECKING:
    import torch

Array: TypeAlias = np.ndarray[Any, Any]

DTYPE_NAMES = {dtype: dtype.long_name for dtype in DType}
_FROM_ML_DTYPES = {dtype.long_name: dtype for dtype in (DType.BF16, DType.F8E4M3, DType.F8E5M2)}


class _NumpyTypes(dict[DType, np.dtype[Any]]):
    def __missing__(self, dtype: DType) -> np.dtype[Any]:
        """Importing ml_dtypes takes as long as loading a whole model's kernels from the cache."""
        if dtype.long_name not in _FROM_ML_DTYPES:
            return self.setdefault(dtype, np.dtype(dtype.long_name))
        import ml_dtypes

        return self.setdefault(dtype, np.dtype(getattr(ml_dtypes, dtype.long_name)))


NUMPY = _NumpyTypes()


def convert(array: Any, dtype: DType) -> Array:
    """A cast as torch does it: to narrow floats by way of float32, to narrow integers by way of int64."""
    source = np.asarray(array)
    with np.errstate(all="ignore"):
        if dtype.is_narrow or source.dtype.type.__name__ in _FROM_ML_DTYPES:
            source = source.astype(np.float32)
        if dtype is DType.F8E4M3:
            source = np.asarray(source.clip(-LARGEST_E4M3, LARGEST_E4M3))
        if source.dtype.kind == "f" and not dtype.is_float and dtype is not DType.BOOL:
            signed = source.astype(np.int64)
            if dtype is DType.U64:
                return np.where(source >= 2.0**63, source.astype(np.uint64), signed.astype(np.uint64))
            source = signed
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

    if dtype := _FROM_ML_DTYPES.get(str(tensor.dtype).removeprefix("torch.")):
        return tensor.detach().view(getattr(torch, SIGNED[dtype.bytes].long_name)).numpy().view(NUMPY[dtype])
    return tensor.detach().numpy()


def to_torch(array: Any) -> "torch.Tensor":
    """A contiguous copy of the array."""
    import torch

    copy = np.array(array, order="C")
    if dtype := _FROM_ML_DTYPES.get(copy.dtype.type.__name__):
        return torch.from_numpy(copy.view(NUMPY[SIGNED[dtype.bytes]])).view(getattr(torch, dtype.long_name))
    return torch.from_numpy(copy)
