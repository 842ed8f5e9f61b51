"""Telling whether stored results came from the settings at hand, and if not, what differs."""

import hashlib
import inspect
import json
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np


def describe(thing: Any, depth: int = 6) -> Any:
    """JSON values that change when a simulator, step or summary would give other results.

    For users' callables these are their own code, defaults, closure and public attributes, but
    not the other functions and globals that they use.
    """
    if thing is None or isinstance(thing, bool | int | str):
        return thing
    if isinstance(thing, float):
        return thing if np.isfinite(thing) else str(thing)
    if isinstance(thing, Path):
        return str(thing)
    if inspect.ismodule(thing) or inspect.isclass(thing):
        return thing.__name__
    if hasattr(thing, "unit") and hasattr(thing, "value"):
        return [describe(thing.value), str(thing.unit)]
    if hasattr(thing, "__array__"):
        array = np.asarray(thing.detach().cpu() if hasattr(thing, "detach") else thing)
        return _digest(repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes())
    if hasattr(thing, "describe"):
        return json.loads(json.dumps(thing.describe(), default=str))
    if not depth:
        return type(thing).__name__
    inner = partial(describe, depth=depth - 1)
    if isinstance(thing, Mapping):
        return {str(key): inner(value) for key, value in thing.items()}
    if isinstance(thing, list | tuple):
        return [inner(value) for value in thing]
    if isinstance(thing, set | frozenset):
        return sorted(map(repr, thing))
    if isinstance(thing, partial):
        return inner({"function": thing.func, "arguments": thing.args, **thing.keywords})
    if inspect.ismethod(thing):
        return inner({"method": thing.__name__, "of": thing.__self__})
    if inspect.isfunction(thing):
        state = {"defaults": thing.__defaults__, **(thing.__kwdefaults__ or {})}
        state |= inspect.getclosurevars(thing).nonlocals
        return {"type": thing.__qualname__, "code": _code(thing.__code__), **inner(state)}
    state = {k: v for k, v in getattr(thing, "__dict__", {}).items() if not k.startswith("_")}
    if not state and " at 0x" not in (text := repr(thing)):
        state["value"] = text
    if hasattr(thing, "state_dict"):
        state["weights"] = thing.state_dict()
    if not type(thing).__module__.startswith("eorml.") and inspect.isfunction(
        call := inspect.getattr_static(thing, "__call__", None)
    ):
        state["code"] = _code(call.__code__)
    return {"type": type(thing).__name__, **inner(state)}


def _code(code: Any) -> str:
    """A digest of what a function does, which comments and line numbers do not change."""
    constants = [
        _code(value)
        if inspect.iscode(value)
        else sorted(map(repr, value))
        if isinstance(value, frozenset)
        else value
        for value in code.co_consts
    ]
    return _digest(code.co_code + repr((constants, code.co_names)).encode())


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]


def fingerprint(description: Any) -> str:
    return _digest(json.dumps(description).encode())


def differences(stored: Any, wanted: Any, path: str = "") -> Iterator[str]:
    """A line for each value that differs between two descriptions."""
    if all(isinstance(one, list) and one and isinstance(one[0], dict) for one in (stored, wanted)):
        stored, wanted = dict(enumerate(stored)), dict(enumerate(wanted))
    if isinstance(stored, dict) and isinstance(wanted, dict):
        for key in stored | wanted:
            yield from differences(stored.get(key), wanted.get(key), f"{path}.{key}".lstrip("."))
    elif stored != wanted:
        yield f"  {path}: stored {json.dumps(stored)}, now {json.dumps(wanted)}"
