"""Turning users' arrays into tensors."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torch import Tensor

from eorml.plumbing.errors import InputError, RangeError


def as_tensor(values: Any, name: str) -> Tensor:
    """`values` as a finite floating-point tensor. Double precision stays double."""
    if isinstance(values, Tensor):
        tensor = values
    else:
        try:
            array = np.asanyarray(values)
        except ValueError:
            raise InputError(f"the rows of {name} differ in length; give them all one") from None
        if array.dtype.kind not in "biuf":
            raise InputError(f"{name} must be an array of real numbers, not of {array.dtype}")
        dtype = np.float64 if array.dtype.itemsize >= 8 else np.float32
        filled = np.ma.filled(array.astype(dtype, copy=False), np.nan)
        tensor = torch.from_numpy(np.require(filled, dtype, ["C", "W", "E"]))
    if tensor.is_complex():
        raise InputError(f"{name} must be an array of real numbers, not of {tensor.dtype}")
    if tensor.dtype != torch.float64:
        tensor = tensor.float()
    require_finite(tensor, name)
    return tensor


def require_finite(tensor: Tensor, name: str) -> None:
    """Refuse NaN and infinity, counting them."""
    # A sum is several times cheaper than a mask, and is finite for nearly every good input.
    if not tensor.sum().isfinite() and (bad := int((~tensor.isfinite()).sum())):
        raise RangeError(
            f"{name} has {bad} NaN or infinite values among {tensor.numel()}; "
            "mend or remove them first"
        )


def zeros(
    shape: Sequence[int],
    device: torch.device,
    dtype: torch.dtype = torch.float32,
    fill: bool = True,
) -> Tensor:
    """`torch.zeros` for large arrays. NumPy asks Linux for huge pages, which fill 3× faster."""
    if device.type != "cpu":
        return torch.zeros(shape, dtype=dtype, device=device)
    make = np.zeros if fill else np.empty
    return torch.from_numpy(make(shape, str(dtype).removeprefix("torch.")))


def slabs(count: int, size: int, device: torch.device) -> list[slice]:
    """Runs of `count` items, each of `size` numbers, that fit a CPU's cache or fill a GPU."""
    step = max(1, (2**17 if device.type == "cpu" else 2**24) // size)
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]


def transposed(matrices: Tensor) -> Tensor:
    """A contiguous copy with the last two axes swapped; torch is 7× faster on plain matrices."""
    if matrices.device.type != "cpu" or matrices.requires_grad:
        return matrices.mT.clone(memory_format=torch.contiguous_format)
    result = zeros(matrices.mT.shape, matrices.device, matrices.dtype, fill=False)
    for into, matrix in zip(
        result[None].flatten(0, -3), matrices[None].flatten(0, -3), strict=True
    ):
        into.copy_(matrix.T)
    return result


@contextmanager
def one_thread() -> Iterator[None]:
    """For work too small to gain from threads, or whose rounding must not depend on them."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with threadpool_limits(1, "blas"):
            yield
    finally:
        torch.set_num_threads(before)


def choose_device(name: str) -> torch.device:
    """The device called `name`; "auto" is CUDA where there is one."""
    available = torch.cuda.is_available()
    if name == "auto":
        return torch.device("cuda" if available else "cpu")
    if name.startswith("cuda") and not available:
        raise InputError(f"device '{name}': torch sees no CUDA device here; use 'auto' or 'cpu'")
    return torch.device(name)
