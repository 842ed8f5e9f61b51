"""Everything that a user's code relies on, so that an edit to any of it is noticed.

That is its globals, the functions and classes that it calls, the attributes of its objects, the
user's own modules that it imports, and the data files that it names. Installed libraries count by
name alone.
"""

import dis
import hashlib
import inspect
import logging
import os
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from importlib.machinery import PathFinder
from pathlib import Path, PurePath
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from eorml.plumbing.named_files import NamedFiles

LIBRARY_FOLDERS = (sysconfig.get_path("stdlib"), str(Path(__file__).parents[1]) + os.sep)
PLAIN = (type(None), bool, int, float, complex, bytes, range, slice, np.generic, np.dtype)


def digest(content: bytes | memoryview) -> str:
    return hashlib.sha256(content).hexdigest()[:12]


def is_users(module: Any) -> bool:
    """Whether a module is the user's own, and not part of Python, eorml or an installed library."""
    if not isinstance(module, ModuleType):
        return True  # Code that was run by `exec`, or whose module is gone.
    file = vars(module).get("__file__")
    return module.__name__ == "__main__" or (isinstance(file, str) and is_users_file(file))


def is_users_file(file: str) -> bool:
    installed = "site-packages" in file or "dist-packages" in file
    return file.endswith(".py") and not installed and not file.startswith(LIBRARY_FOLDERS)


def _is_by_user(thing: type | FunctionType) -> bool:
    return is_users(sys.modules.get(thing.__module__))


def code_digest(code: CodeType) -> str:
    """A digest of what a function does, which comments and line numbers do not change."""

    def constant(value: Any) -> Any:
        if isinstance(value, CodeType):
            return code_digest(value)
        return sorted(map(repr, value)) if isinstance(value, frozenset) else value

    constants = [constant(value) for value in code.co_consts]
    return digest(code.co_code + repr((constants, code.co_names)).encode())


def uses(thing: Any) -> dict[str, str]:
    """A digest of each thing that a function or object relies on, by name."""
    walk = _Walk()
    walk.known[id(thing)] = (thing, "itself")
    return walk.digests(thing) | walk.files()


def files_used(path: Path, options: Any = None) -> dict[str, str]:
    """A digest of each module and data file that a Python file names, or that its `options` do."""
    walk = _Walk()
    walk.digest(options)
    walk.read_source(path)
    del walk.sources[path.resolve()]
    return walk.files()


class _Walk:
    def __init__(self) -> None:
        self.known: dict[int, tuple[Any, str]] = {}
        self.sources: dict[Path, str] = {}
        self.named = NamedFiles()

    def digests(self, thing: Any) -> dict[str, str]:
        return {name: self.digest(part, name) for name, part in self.parts(thing).items()}

    def digest(self, thing: Any, name: str = "-") -> str:
        if isinstance(thing, str | PurePath):
            self.named.add_text(str(thing), name.rpartition(".")[2].strip("'"))
            return digest(str(thing).encode(errors="replace"))
        if isinstance(thing, PLAIN):
            return digest(repr(thing).encode())
        if id(thing) not in self.known:
            self.known[id(thing)] = (thing, "itself")
            self.known[id(thing)] = (thing, digest(repr(self.digests(thing)).encode()))
        return self.known[id(thing)][1]

    def parts(self, thing: Any) -> dict[str, Any]:
        if isinstance(thing, ModuleType):
            return _members(thing) if is_users(thing) else {"module": thing.__name__}
        if isinstance(thing, FunctionType | type) and not _is_by_user(thing):
            # A library's decorator may hold a function of the user's.
            return {"name": thing.__qualname__, "wraps": vars(thing).get("__wrapped__")}
        if isinstance(thing, FunctionType):
            return self._of_function(thing)
        if isinstance(thing, type):
            return {"bases": thing.__bases__} | _members(thing)
        if isinstance(thing, logging.Logger) or thing is os.environ:
            return {}
        if isinstance(thing, Mapping):
            return {repr(key): value for key, value in thing.items()}
        if isinstance(thing, list | tuple):
            return {str(index): value for index, value in enumerate(thing)}
        if isinstance(thing, set | frozenset):
            return {"members": sorted(map(self.digest, thing))}
        if isinstance(thing, np.ndarray):
            return _of_array(thing)
        return {"class": type(thing)} | _state(thing)

    def _of_function(self, function: FunctionType) -> dict[str, Any]:
        code, scope = function.__code__, function.__globals__
        parts: dict[str, Any] = {"code": code_digest(code)}
        positional = code.co_varnames[: code.co_argcount]
        parts |= zip(reversed(positional), reversed(function.__defaults__ or ()), strict=False)
        parts |= function.__kwdefaults__ or {}
        parts |= {f"attribute {name}": value for name, value in vars(function).items()}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # The variable is not yet set.
                parts[name] = cell.cell_contents
        instructions = self._read_code(code, Path(scope.get("__file__") or "-").parent)
        mentioned = {one.argval for one in instructions if isinstance(one.argval, str)}
        for instruction in instructions:
            name = instruction.argval
            if instruction.opname == "LOAD_GLOBAL" and name in scope and name != "__file__":
                parts |= _mentioned(name, scope[name], mentioned)
        return parts

    def read_source(self, path: Path) -> None:
        if (path := path.resolve()) not in self.sources:
            self.sources[path] = digest(source := path.read_bytes())
            with suppress(SyntaxError, ValueError):  # Importing it will report these.
                self._read_code(compile(source, path, "exec"), path.parent)

    def _read_code(self, code: CodeType, folder: Path) -> list[dis.Instruction]:
        """Note the files that some code names, and follow its imports."""
        instructions: list[dis.Instruction] = []
        imported = ""
        for part in _nested(code):
            self.named.add_code(part, folder)
            instructions += dis.get_instructions(part)
        for instruction in instructions:
            if instruction.opname == "IMPORT_NAME":
                self._follow(imported := instruction.argval, folder)
            elif instruction.opname == "IMPORT_FROM":
                self._follow(f"{imported}.{instruction.argval}".lstrip("."), folder)
        return instructions

    def _follow(self, module: str, folder: Path) -> None:
        places = [str(folder), *sys.path]
        for part in module.split("."):
            if not part or not (spec := PathFinder.find_spec(part, places)):
                return
            if spec.origin and not is_users_file(spec.origin):
                return
            if spec.origin:
                self.read_source(Path(spec.origin))
            places = [str(Path(place, part)) for place in places]

    def files(self) -> dict[str, str]:
        found = dict(self.sources)
        for path in self.named.inputs():
            with suppress(OSError), path.open("rb") as file:
                found[path] = hashlib.file_digest(file, "sha256").hexdigest()[:12]
        by_name: dict[str, str] = {}
        for name, content in sorted((path.name, content) for path, content in found.items()):
            by_name[f"file {name}"] = by_name.get(f"file {name}", "") + content
        return by_name


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _mentioned(name: str, value: Any, mentioned: set[str]) -> dict[str, Any]:
    """A global. Of the user's own module, only the members that the code mentions count."""
    if not isinstance(value, ModuleType) or not is_users(value) or name.count(".") > 4:
        return {name: value}
    parts: dict[str, Any] = {}
    for member in sorted(mentioned & vars(value).keys()):
        parts |= _mentioned(f"{name}.{member}", vars(value)[member], mentioned)
    return parts


def _members(owner: ModuleType | type) -> dict[str, Any]:
    return {
        name: value
        for name, value in vars(owner).items()
        if isinstance(value, FunctionType) or not name.startswith(("__", "_abc_"))
    }


def _of_array(array: np.ndarray) -> dict[str, Any]:
    plain = np.asarray(array)
    values = plain.tolist() if plain.dtype.hasobject else digest(plain.tobytes())
    unit = str(getattr(array, "unit", ""))
    return {"values": values, "shape": array.shape, "type": array.dtype, "unit": unit}


def _state(thing: Any) -> dict[str, Any]:
    """What decides an object's behaviour, leaving out what it has merely cached."""
    kind = type(thing)
    if isinstance(thing, property):
        return {"getter": thing.fget}
    if isinstance(thing, cached_property):
        return {"getter": thing.func}
    if inspect.ismethod(thing):
        return {"function": thing.__func__, "of": thing.__self__}
    if wrapped := inspect.getattr_static(thing, "__wrapped__", None):
        return {"wraps": wrapped if isinstance(wrapped, FunctionType) else thing.__wrapped__}
    if (array := as_array(thing)) is not None:
        return _of_array(array)
    if callable(getattr(kind, "describe", None)):
        return {"description": thing.describe()}
    if kind.__module__.startswith("astropy."):  # They cache lazily, and print all that matters.
        return {"value": repr(thing)}
    try:
        recipe = thing.__reduce_ex__(4)
    except Exception:  # An open file or a lock, which no worker could be sent either.
        return {}
    if isinstance(recipe, str):
        return {"name": recipe}
    _, arguments, state, items, pairs = (*recipe, None, None, None)[:5]
    state = {} if state is None else state
    named = state if isinstance(state, dict) else {"state": state}
    return {"arguments": [arguments, list(items or ()), list(pairs or ())]} | {
        str(name): value
        for name, value in named.items()
        if not isinstance(inspect.getattr_static(kind, str(name), None), cached_property)
    }


def as_array(thing: Any) -> np.ndarray | None:
    """The numbers of an array, a tensor or a table; None for anything else."""
    torch = sys.modules.get("torch")
    if torch and isinstance(thing, torch.Tensor):
        return np.asarray(thing.detach().cpu())
    return np.asarray(thing) if callable(getattr(type(thing), "__array__", None)) else None


def is_quantity(thing: Any) -> bool:
    """Whether it is an astropy quantity, without the cost of importing astropy."""
    units = sys.modules.get("astropy.units")
    return units is not None and isinstance(thing, units.Quantity)
