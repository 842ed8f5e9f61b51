"""Loops compiled by numba, for the few steps that tensor operations make slow on a CPU.

Such a step scatters, gathers or counts. It is written with tensors, which is the form that a GPU
runs, and `on_cpu` names the loop that stands in for it. Both forms take their physics from the
same `formula` functions. numba needs no C compiler, and keeps the compiled loops on disk.

numba widens a float32 that meets a Python number, so formulas use `np.float32` constants. An index
cast to `np.uint64` skips its test for a negative one. It recompiles a loop only when that loop's
own file changes, so delete `__pycache__` after editing this one.
"""

import math
from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import numba
import numpy as np
from numba.extending import overload, register_jitable
from torch import Tensor

Arguments = ParamSpec("Arguments")
Values = TypeVar("Values", Tensor, np.float32)
Function = TypeVar("Function", bound=Callable[..., Any])

ZERO, HALF, ONE = np.float32(0), np.float32(0.5), np.float32(1)

# These let numba reorder sums, and so use vector instructions. NaN and infinity keep their meaning.
_OPTIONS: dict[str, Any] = {"fastmath": {"contract", "reassoc", "nsz"}, "error_model": "numpy"}


def loop(function: Function) -> Function:
    """Compile a function of NumPy arrays, at its first call."""
    try:
        return numba.njit(cache=True, nogil=True, **_OPTIONS)(function)
    except RuntimeError:  # Neither the package's folder nor the user's home can be written to.
        return numba.njit(nogil=True, **_OPTIONS)(function)


def formula(function: Function) -> Function:
    """Let loops call, on single numbers, a function of plain arithmetic on tensors."""
    return register_jitable(forceinline=True, **_OPTIONS)(function)


def on_cpu(
    compiled: Callable[..., None],
) -> Callable[[Callable[Arguments, None]], Callable[Arguments, None]]:
    """Run the loop `compiled` in place of the decorated function, if its tensors are on the CPU.

    Both take the same positional arguments, the first a tensor, and write their results into them.
    """

    def decorate(with_tensors: Callable[Arguments, None]) -> Callable[Arguments, None]:
        @wraps(with_tensors)
        def either(*values: Any) -> None:
            if values[0].is_cpu:
                compiled(*(one.numpy() if isinstance(one, Tensor) else one for one in values))
            else:
                with_tensors(*values)  # type: ignore[call-arg]

        return either  # type: ignore[return-value]

    return decorate


@formula
def scaled(value: Any, factor: Any) -> Any:
    """A complex number times a real one, in a loop. `*` would first make the real one complex."""
    return complex(value.real * factor, value.imag * factor)


def at_least(values: Any, lowest: np.float32 | float) -> Any:
    """`values`, raised to `lowest`, in a formula. NaN stays NaN."""
    return values.clamp(min=float(lowest))


def at_most(values: Any, highest: np.float32) -> Any:
    """`values`, lowered to `highest`, in a formula. NaN stays NaN."""
    return values.clamp(max=float(highest))


def exp(values: Any) -> Any:
    """The exponential, in a formula."""
    return values.exp()


@overload(at_least, strict=False, jit_options={"forceinline": True})
def _at_least(values: Any, lowest: Any) -> Any:
    return lambda values, lowest: lowest if values < lowest else values


@overload(at_most, strict=False, jit_options={"forceinline": True})
def _at_most(values: Any, highest: Any) -> Any:
    return lambda values, highest: highest if values > highest else values


_TAYLOR = tuple(np.float32(1 / math.factorial(n)) for n in range(7, -1, -1))


@overload(exp, strict=False, jit_options={"forceinline": True, "fastmath": {"contract"}})
def _exp(values: Any) -> Any:
    """The C library's exp takes one number at a time. As 2ⁿ eʳ it is several times faster."""

    def single_precision(values: Any) -> Any:
        x = at_most(at_least(values, np.float32(-87)), np.float32(88))
        n = np.floor(x * np.float32(1 / math.log(2)) + HALF)
        # ln 2 is split in two, so that the larger product is exact.
        r = x - n * np.float32(0.693359375) - n * np.float32(math.log(2) - 0.693359375)
        series = ZERO
        for coefficient in _TAYLOR:
            series = series * r + coefficient
        return series * np.int32((np.int32(n) + 127) << 23).view(np.float32)

    return single_precision
