"""Telling whether stored results came from the settings at hand, and if not, what differs."""

import inspect
import json
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import numpy as np

from eorml.plumbing.dependencies import as_array, code_digest, digest, uses

USES = "uses"
"""The key for what a user's code relies on. Files of the first release lack it."""


@runtime_checkable
class Described(Protocol):
    def describe(self) -> Any:
        """Everything that decides its results, as JSON values."""


@runtime_checkable
class _Quantity(Protocol):
    value: Any
    unit: Any


@runtime_checkable
class _Network(Protocol):
    def state_dict(self) -> Any: ...


def describe(thing: Any, depth: int = 6) -> Any:
    """JSON values that change when a simulator, step or summary would give other results.

    An object with a `describe` method speaks for itself.
    """
    if thing is None or isinstance(thing, bool | int | str):
        return thing
    if isinstance(thing, float):
        return thing if np.isfinite(thing) else str(thing)
    if isinstance(thing, Path):
        return str(thing)
    if inspect.ismodule(thing) or inspect.isclass(thing):
        return thing.__name__
    if isinstance(thing, _Quantity):
        return [describe(thing.value), str(thing.unit)]
    if (array := as_array(thing)) is not None:
        return digest(repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes())
    if isinstance(thing, Described):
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
        state = {"function": thing.func, "arguments": thing.args, **thing.keywords}
        return inner(state) | {USES: uses(thing)}
    if inspect.ismethod(thing):
        return inner({"method": thing.__name__, "of": thing.__self__})
    if inspect.isfunction(thing):
        state = {"defaults": thing.__defaults__, **(thing.__kwdefaults__ or {})}
        state |= inspect.getclosurevars(thing).nonlocals
        named = {"type": thing.__qualname__, "code": code_digest(thing.__code__)}
        return named | inner(state) | {USES: uses(thing)}
    return _of_object(thing, inner)


def _of_object(thing: Any, inner: Any) -> dict[str, Any]:
    state = {k: v for k, v in getattr(thing, "__dict__", {}).items() if not k.startswith("_")}
    if not state and " at 0x" not in (text := repr(thing)):
        state["value"] = text
    if isinstance(thing, _Network):
        state["weights"] = thing.state_dict()
    if type(thing).__module__.startswith("eorml."):
        return {"type": type(thing).__name__, **inner(state)}
    if inspect.isfunction(call := inspect.getattr_static(thing, "__call__", None)):
        state["code"] = code_digest(call.__code__)
    return {"type": type(thing).__name__, **inner(state), USES: uses(thing)}


def fingerprint(description: Any) -> str:
    return digest(json.dumps(description).encode())


def differences(stored: Any, wanted: Any, path: str = "") -> Iterator[str]:
    """A line for each value that differs between two descriptions."""
    if all(isinstance(one, list) and one and isinstance(one[0], dict) for one in (stored, wanted)):
        stored, wanted = dict(enumerate(stored)), dict(enumerate(wanted))
    if isinstance(stored, dict) and isinstance(wanted, dict):
        for key in stored | wanted:
            if key != USES or key in stored:
                at = f"{path}.{key}".lstrip(".")
                yield from differences(stored.get(key), wanted.get(key), at)
    elif stored != wanted:
        yield f"  {path}: stored {json.dumps(stored)}, now {json.dumps(wanted)}"


def lacks_uses(stored: Any, wanted: Any) -> bool:
    """Whether two descriptions without `differences` agree only as far as the stored one goes."""
    return any(differences(wanted, stored))
