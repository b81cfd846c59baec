"""A hash of what a function does, by which a rerun tells that it has changed.

It covers the function's code, and the helpers and values that the code names. Comments, line numbers and installed
libraries do not count.
"""

import contextlib
import dis
import functools
import sys
import sysconfig
from collections.abc import Iterator, Mapping, Set
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from shardtool.core.checksums import checksum

_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")})
_PLAIN_MODULES = ("datetime", "decimal", "fractions")
_DEEPEST = 40


def is_installed(module: ModuleType) -> bool:
    path = getattr(module, "__file__", None)
    if path is None:
        return module.__name__ != "__main__"
    return path.startswith(_INSTALLED) or "site-packages" in PurePath(path).parts


def function_hash(function: Any) -> str:
    package = str(getattr(getattr(function, "func", function), "__module__", "")).partition(".")[0]
    return _Hasher(package).hash(function)


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


class _Hasher:
    def __init__(self, package: str) -> None:
        self._package = package  # The function's own counts even if it is installed.
        self._known: dict[int, tuple[Any, str]] = {}
        self._depth = 0

    def hash(self, value: Any) -> str:
        if value is None or isinstance(value, str | bytes | int | float | complex | PurePath | range | np.generic):
            return repr(value)
        if id(value) not in self._known and self._depth < _DEEPEST:
            self._known[id(value)] = value, "itself"
            self._depth += 1
            self._known[id(value)] = value, checksum(repr(self._parts(value)).encode(errors="backslashreplace"))
            self._depth -= 1
        return self._known.get(id(value), (None, "too deep"))[1]

    def _is_own(self, module_name: str | None) -> bool:
        module = sys.modules.get(module_name or "")
        return module is None or not is_installed(module) or module.__name__.partition(".")[0] == self._package

    def _parts(self, value: Any) -> Any:
        kind = type(value)
        if isinstance(value, FunctionType):
            return self._function(value) if self._is_own(value.__module__) else (value.__module__, value.__qualname__)
        if isinstance(value, CodeType):
            return value.co_code, value.co_names, list(map(self.hash, value.co_consts))
        if isinstance(value, Mapping):
            return [(self.hash(key), self.hash(item)) for key, item in value.items()]
        if isinstance(value, list | tuple | Set):
            return (sorted if isinstance(value, Set) else list)(map(self.hash, value))
        if isinstance(value, np.ndarray) and value.dtype.kind != "O":
            return value.dtype.str, value.shape, checksum(value.tobytes())
        if isinstance(value, functools.partial):
            return self.hash((value.func, value.args, value.keywords))
        if isinstance(value, MethodType):
            return self.hash((value.__func__, value.__self__))
        if isinstance(value, ModuleType):
            return value.__name__
        if isinstance(value, type):
            return self._class(value)
        if self._is_own(kind.__module__) and kind.__module__ != "builtins":
            slots = {name: getattr(value, name, None) for name in getattr(kind, "__slots__", ())}
            return self.hash(kind), self.hash({**getattr(value, "__dict__", {}), **slots})
        # These hold a regular expression's meaning, or the function behind a cache, a property or a static method.
        inner = {name: getattr(value, name, None) for name in ("pattern", "flags", "__wrapped__", "fget", "__name__")}
        return kind.__qualname__, repr(value) if kind.__module__ in _PLAIN_MODULES else self.hash(inner)

    def _class(self, kind: type) -> Any:
        if not self._is_own(kind.__module__):
            return kind.__module__, kind.__qualname__
        is_code = {name: isinstance(member, FunctionType) for name, member in vars(kind).items()}
        members = {name: vars(kind)[name] for name in is_code if is_code[name] or not name.startswith(("__", "_abc"))}
        return self.hash(members), self.hash(kind.__bases__)

    def _function(self, function: FunctionType) -> Any:
        codes = list(_codes(function.__code__))
        operations = [each for code in codes for each in dis.get_instructions(code)]
        # What the function itself assigns is its state, such as a model that it loads on its first call.
        assigned = {each.argval for each in operations if each.opname in ("STORE_GLOBAL", "STORE_DEREF")}
        loaded = (each.argval for each in operations if each.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
        values = {name: function.__globals__[name] for name in loaded if name in function.__globals__}
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # It is not bound yet.
                values[name] = cell.cell_contents
        names = [name for code in codes for name in code.co_names]
        modules = [each for each in values.values() if isinstance(each, ModuleType) and self._is_own(each.__name__)]
        members = [vars(module)[name] for module in modules for name in names if name in vars(module)]
        used = {name: value for name, value in values.items() if name not in assigned}
        return self.hash((function.__code__, function.__defaults__, function.__kwdefaults__, used, members))
