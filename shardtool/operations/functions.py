"""Finding the function that `--map` names, and bringing it to the workers."""

import contextlib
import functools
import importlib
import os
import pickle
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from shardtool.core.errors import UsageError
from shardtool.operations.function_hash import function_hash, is_installed


class UserFunction:
    """It travels as code where it can, since a worker on another machine may lack the user's files."""

    def __init__(self, given: str | Callable[..., Any]) -> None:
        if not isinstance(given, str) and not callable(given):
            raise UsageError(f"map must be a function of one sample, or MODULE:FUNCTION, not {given!r:.60}.")
        self._address = given if isinstance(given, str) else None
        self._folder = os.getcwd()
        self._pickled: bytes | None = None
        self._function: Callable[..., Any] | None = _found(given, self._folder) if isinstance(given, str) else given
        inner = getattr(given, "func", given)
        self.name: str = self._address or getattr(inner, "__name__", type(inner).__name__)
        self.identity = function_hash(self._function)

    def importable(self) -> contextlib.AbstractContextManager[None]:
        """The function may import its neighbours only once it runs."""
        return _on_path(self._folder) if self._address else contextlib.nullcontext()

    def loaded(self) -> Callable[..., Any]:
        if self._function is None:
            if self._address and self._folder not in sys.path:
                sys.path.insert(0, self._folder)
            self._function = _restored(self._pickled, self._address, self._folder)
        return self._function

    def __getstate__(self) -> dict[str, Any]:
        self._pickled = self._pickled or self._as_bytes()
        return {**self.__dict__, "_function": None}

    def _as_bytes(self) -> bytes | None:
        """None if each worker has to import it."""
        own = sys.modules.get(getattr(getattr(self._function, "func", self._function), "__module__", ""))
        is_own = own and own.__name__ != "__main__" and not is_installed(own)
        for by_value in [own, None] if is_own else [None]:
            try:
                with _pickled_by_value(by_value):
                    return bytes(cloudpickle.dumps(self._function))
            except Exception as error:  # Objects refuse to be pickled in many ways.
                failure = error
        if self._address:
            return None
        raise UsageError(
            f"The function {self.name} cannot be sent to the workers ({failure}). Pass jobs=1, or put it in a module "
            'and pass map="MODULE:FUNCTION".'
        )


@functools.lru_cache(1)
def _restored(pickled: bytes | None, address: str | None, folder: str) -> Callable[..., Any]:
    """Once in each worker, so that a function which loads a model on its first call keeps it."""
    function: Callable[..., Any] = pickle.loads(pickled) if pickled else _found(address or "", folder)
    return function


@contextlib.contextmanager
def _pickled_by_value(module: ModuleType | None) -> Iterator[None]:
    if module is None or module.__name__ in cloudpickle.list_registry_pickle_by_value():
        yield
        return
    cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        cloudpickle.unregister_pickle_by_value(module)


@contextlib.contextmanager
def _on_path(folder: str) -> Iterator[None]:
    sys.path.insert(0, folder)
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):
            sys.path.remove(folder)


def _found(address: str, folder: str) -> Callable[..., Any]:
    name, _, attributes = address.rpartition(":")
    if not name or not attributes:
        raise UsageError(f"--map takes MODULE:FUNCTION, such as clean:keep_english, not {address!r}.")
    path = Path(folder, name if name.endswith(".py") else f"{name}.py")
    try:
        with _on_path(folder):
            importlib.invalidate_caches()
            found: Any = _run_file(path) if path.is_file() else importlib.import_module(name)
    except Exception as error:
        raise UsageError(
            f"--map cannot import {name} ({type(error).__name__}: {error}). It must be installed or lie in the "
            "current folder."
        ) from error
    for attribute in attributes.split("."):
        found = getattr(found, attribute, None)
    if not callable(found):
        raise UsageError(f"{name} has no function {attributes}. Check the name given to --map.")
    function: Callable[..., Any] = found
    return function


def _run_file(path: Path) -> ModuleType:
    """An import could give an earlier version of the file, or an installed module of the same name."""
    module = ModuleType(path.stem)
    module.__file__ = str(path)
    is_free = sys.modules.setdefault(module.__name__, module) is module  # A dataclass looks its module up.
    try:
        exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    finally:
        if is_free:
            del sys.modules[module.__name__]
    return module
