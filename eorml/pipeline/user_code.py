"""A user's own simulator or summary, named in a recipe."""

import hashlib
import sys
from collections.abc import Callable
from functools import cache
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any, Self

from pydantic import Field, PrivateAttr, model_validator

from eorml.plumbing.errors import InputError
from eorml.plumbing.record import Record


class UserFunction(Record):
    """Calls a function from a Python file, which each worker loads for itself."""

    function: str
    """As "file.py:name". The file may import its neighbours."""
    options: dict[str, Any] = Field(default_factory=dict)
    """Keyword arguments for every call."""

    _digest: str = PrivateAttr()

    @model_validator(mode="after")
    def _loads(self) -> Self:
        path, _, name = self.function.rpartition(":")
        if not path.endswith(".py") or not Path(path).is_file():
            raise InputError(f"function: no file for '{self.function}'; write it as 'file.py:name'")
        self._digest = hashlib.sha256(Path(path).read_bytes()).hexdigest()[:12]
        _load(path, name, self._digest)
        return self

    def __call__(self, *values: Any, **named: Any) -> Any:
        path, _, name = self.function.rpartition(":")
        return _load(path, name, self._digest)(*values, **named, **self.options)

    def describe(self) -> dict[str, Any]:
        """Editing the file counts as a change; moving it does not."""
        return {"function": Path(self.function).name, "file": self._digest, "options": self.options}


@cache
def _load(path: str, name: str, digest: str) -> Callable[..., Any]:
    spec = spec_from_file_location(f"eorml_user_{digest}", path)
    assert spec and spec.loader
    sys.modules[spec.name] = module = module_from_spec(spec)
    sys.path.append(str(Path(path).parent))
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        raise InputError(
            f"function: {path} fails to load: {type(error).__name__}: {error}"
        ) from None
    if not callable(function := getattr(module, name, None)):
        raise InputError(f"function: {path} defines no function '{name}'")
    return function
