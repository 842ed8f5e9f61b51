"""Formulae for one cell, written once and run on either device.

A function decorated with `cellwise` reads and writes its fields as `field[at]`. On a GPU, `at` is
`...` and the function is ordinary torch code. On a CPU, numba compiles the same function into one
loop in which `at` is a cell's number, so that no intermediate field is ever stored.

Such a function may use arithmetic, the operations here and in `fused`, and functions marked
`cell_formula`. Write its numbers as floats, which are compiled in single precision. An integer
would widen the arithmetic to double precision.
"""

import inspect
from collections.abc import Callable
from functools import cache, wraps
from hashlib import sha256
from pathlib import Path
from types import EllipsisType, FunctionType
from typing import Any, Concatenate, ParamSpec, TypeVar

import numba
import numpy as np
import torch
from numba.extending import overload
from torch import Tensor

from eorml.sky.fast import fused
from eorml.sky.fast.fused import at_least

At = EllipsisType
Arguments = ParamSpec("Arguments")
Function = TypeVar("Function", bound=Callable[..., Any])

_OPTIONS = {"fastmath": {"contract", "arcp", "nsz"}, "error_model": "numpy"}


def _single(value: Any) -> Any:
    return np.float32(value) if isinstance(value, float) else value


def _compiled_as(scalar: Any) -> Callable[[Function], Function]:
    """Make numba compile `scalar`, in single precision, wherever the function is called."""

    def register(function: Function) -> Function:
        @wraps(scalar)
        def implementation(*_: Any) -> Any:
            code = scalar.__code__.replace(co_consts=tuple(map(_single, scalar.__code__.co_consts)))
            names = {name: _single(value) for name, value in scalar.__globals__.items()}
            return FunctionType(code, names)

        overload(function, jit_options=_OPTIONS | {"forceinline": True}, strict=False)(
            implementation
        )
        return function

    return register


def cell_formula(function: Function) -> Function:
    """Let `cellwise` functions call this one."""
    return _compiled_as(function)(function)


def cellwise(function: Callable[Concatenate[At, Arguments], None]) -> Callable[Arguments, None]:
    """Run `function` on every cell of a batch.

    The first argument after `at` is a field of shape (rows, cells). Every other tensor has a row
    for each of those, or one for them all. Other arguments are numbers, or named tuples of them.
    """
    cell_formula(function)

    @wraps(function)
    def run(*arguments: Any) -> None:
        if arguments[0].device.type != "cpu":
            function(..., *arguments)  # type: ignore[call-arg]
            return
        loop, (rows, cells) = _loop(function), arguments[0].shape
        values = [_for_numba(argument) for argument in arguments]
        for row in range(rows):
            loop(cells, *(v[row % len(v)] if isinstance(v, np.ndarray) else v for v in values))

    return run  # type: ignore[return-value]


def _for_numba(argument: Any) -> Any:
    if isinstance(argument, Tensor):
        return argument.numpy()
    if isinstance(argument, tuple):
        return type(argument)(*map(_single, argument))
    return _single(argument)


@cache
def _loop(function: Callable[..., None]) -> Callable[..., None]:
    # numba's cache on disk notices a change to what the loop encloses, but not to what it calls.
    source = sha256(Path(inspect.getfile(function)).read_bytes()).hexdigest()

    def loop(cells: int, *arguments: Any) -> None:
        _ = source
        for at in range(cells):
            function(numba.uint64(at), *arguments)

    return fused.loop(loop)


def _scalar_log(x: Any) -> Any:
    """Unlike the C library's logarithm, this one can run on eight cells at once."""
    bits = np.float32(x).view(np.int32)
    twos = np.int32(np.int32(bits - 0x3F3504F3) >> 23)  # The bits of √½.
    mantissa = np.int32(bits - (twos << 23)).view(np.float32)
    s = (mantissa - 1.0) / (mantissa + 1.0)
    series = s * (2.0 + s * s * (2 / 3 + s * s * (2 / 5 + s * s * (2 / 7))))
    return series + np.float32(twos) * 0.6931471806


def _scalar_lookup(table: Any, start: Any, position: Any) -> Any:
    below = np.uint32(position)
    entry = np.uint32(start) + below
    low = table[entry]
    return low + (table[entry + np.uint32(1)] - low) * (position - np.float32(below))


@_compiled_as(_scalar_log)
def log(x: Tensor) -> Tensor:
    """ln x, for positive x."""
    return x.log()


@_compiled_as(lambda x: np.sqrt(x))
def sqrt(x: Tensor) -> Tensor:
    return x.sqrt()


@_compiled_as(lambda x: np.floor(x))
def floor(x: Tensor) -> Tensor:
    return x.floor()


@_compiled_as(lambda x: np.float32(x))
def real(x: Tensor) -> Tensor:
    return x.float()


@_compiled_as(lambda x, low, high: min(x if x > low else low, high))
def clip(x: Tensor, low: float, high: float) -> Tensor:
    """On a CPU, NaN becomes `low`, so that a `lookup` never leaves its table."""
    return x.clamp(low, high)


@_compiled_as(lambda condition, yes, no: yes if condition else no)
def where(condition: Tensor, yes: Tensor | float, no: Tensor | float) -> Tensor:
    return torch.where(condition, yes, no)


@_compiled_as(lambda condition: not condition)
def skippable(condition: Tensor) -> bool:
    """Whether to leave out a cell that fails `condition`. A GPU works on every cell regardless."""
    return False


@_compiled_as(lambda values, column: values[column])
def of_row(values: Tensor, column: int) -> Tensor:
    """One of the numbers that the cell's row has in `values`, of shape (rows, columns)."""
    return values[:, column, None]


@_compiled_as(_scalar_lookup)
def lookup(table: Tensor, start: Tensor | float, position: Tensor) -> Tensor:
    """The row's table, interpolated `position` entries past `start`, but short of the last."""
    rows = max(len(table), len(position))
    table, below = table.expand(rows, -1), (position.floor() + start).long().expand(rows, -1)
    return torch.lerp(table.gather(1, below), table[:, 1:].gather(1, below), position.frac())


def logarithm(field: Tensor, least: float) -> Tensor:
    """ln of a field, raised first to `least`. On a CPU it is several times faster than torch's."""
    result = torch.empty_like(field)
    _logarithm(result, field, least)
    return result


@cellwise
def _logarithm(at: At, result: Tensor, field: Tensor, least: float) -> None:
    result[at] = log(at_least(field[at], least))
