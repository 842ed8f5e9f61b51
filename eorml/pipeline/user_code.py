"""A user's own simulator or summary, named in a recipe."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import invalidate_caches
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import module_from_spec, spec_from_loader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, Self

from pydantic import Field, PrivateAttr, model_validator

from eorml.plumbing.dependencies import digest, files_used, is_users, is_users_file
from eorml.plumbing.errors import InputError
from eorml.plumbing.identity import USES
from eorml.plumbing.record import Record


class UserFunction(Record):
    """Calls a function from a Python file, which each worker loads for itself."""

    function: str
    """As "file.py:name". The file may import its neighbours."""
    options: dict[str, Any] = Field(default_factory=dict)
    """Keyword arguments for every call."""

    _digests: dict[str, Any] = PrivateAttr()

    @model_validator(mode="after")
    def _loads(self) -> Self:
        if self._path.suffix != ".py" or not self._path.is_file():
            raise InputError(f"function: no file for '{self.function}'; write it as 'file.py:name'")
        invalidate_caches()
        self._digests = self._digests_now()
        _LOADED[self._key] = _Program(self.function, self._digests[USES])
        return self

    def __call__(self, *values: Any, **named: Any) -> Any:
        if self._key not in _LOADED:
            invalidate_caches()
            if self._digests_now() != self._digests:
                raise InputError(
                    f"{self._path}, or a file that it uses, was edited during the run; run it again"
                )
            _LOADED[self._key] = _Program(self.function, self._digests[USES])
        with _LOADED[self._key].running():
            return _LOADED[self._key].function(*values, **named, **self.options)

    def describe(self) -> dict[str, Any]:
        """Editing the file, or what it imports or reads, counts as a change; moving does not."""
        file, uses = self._digests["file"], self._digests[USES]
        return {
            "function": Path(self.function).name,
            "file": file,
            "options": self.options,
            USES: uses,
        }

    @property
    def _path(self) -> Path:
        return Path(self.function.rpartition(":")[0])

    @property
    def _key(self) -> str:
        return f"{self.function} {self._digests}"

    def _digests_now(self) -> dict[str, Any]:
        return {"file": digest(self._path.read_bytes()), USES: files_used(self._path, self.options)}


class _FromSource(SourceFileLoader):
    """Python's cache of bytecode misses an edit that keeps a file's size within one second."""

    def get_code(self, fullname: str) -> CodeType:
        return self.source_to_code(self.get_data(self.path), self.path)


class _Program:
    """A file with its own copies of the user's modules that it imports.

    They are in `sys.modules` only while it runs, so it never meets a version from before an edit,
    or another project's module of the same name.
    """

    def __init__(self, function: str, uses: dict[str, str]) -> None:
        file, _, name = function.rpartition(":")
        self.folder = str(Path(file).resolve().parent)
        spec = spec_from_loader("eorml_user_code", loader := _FromSource("eorml_user_code", file))
        assert spec
        self.modules: dict[str, ModuleType] = {spec.name: module_from_spec(spec)}
        self.names = {spec.name} | {
            known
            for known, module in sys.modules.copy().items()
            if is_users(module)
            and f"file {Path(getattr(module, '__file__', '') or '').name}" in uses
        } - {"__main__"}
        try:
            with self.running():
                loader.exec_module(self.modules[spec.name])
        except (Exception, SystemExit) as error:
            cause = f"{type(error).__name__}: {error}"
            raise InputError(f"function: {file} fails to load: {cause}") from None
        self.function: Any = vars(self.modules[spec.name]).get(name)
        if not callable(self.function):
            raise InputError(f"function: {file} defines no function '{name}'")

    @contextmanager
    def running(self) -> Iterator[None]:
        hidden = {name: sys.modules.pop(name) for name in self.names if name in sys.modules}
        sys.modules.update(self.modules)
        sys.meta_path.insert(sys.meta_path.index(PathFinder), self)
        try:
            yield
        finally:
            sys.meta_path.remove(self)
            self.modules = {
                name: sys.modules.pop(name) for name in self.names if name in sys.modules
            }
            sys.modules.update(hidden)

    def find_spec(self, name: str, path: Sequence[str] | None, _: Any = None) -> ModuleSpec | None:
        """Python's hook for imports. Libraries come first, and then the file's neighbours."""
        usual = PathFinder.find_spec(name, path)
        if usual and usual.origin and not is_users_file(usual.origin):
            return None
        spec = PathFinder.find_spec(name, path or [self.folder, *sys.path])
        if spec is None or (usual and not spec.origin and not Path(self.folder, name).is_dir()):
            return None
        if spec.origin and spec.origin.endswith(".py"):
            spec.loader = _FromSource(name, spec.origin)
        self.names.add(name)
        return spec


_LOADED: dict[str, _Program] = {}
