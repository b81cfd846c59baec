"""`--map`: finding the user's function, bringing it to the workers, and applying it to samples."""

import contextlib
import functools
import importlib
import os
import pickle
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from shardtool.core.errors import BadInput, Error, UsageError
from shardtool.core.samples import printable
from shardtool.formats.records import copied
from shardtool.operations.function_hash import function_hash
from shardtool.operations.log import Log, Row

RELABELLED = "map relabelled"  # It counts the rows whose class number has changed, so that the names no longer hold.
_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")})


class Map:
    """The function travels as code where it can, since a worker on another machine may lack the user's files."""

    name = "map"

    def __init__(self, given: str | Callable[..., Any]) -> None:
        if not isinstance(given, str) and not callable(given):
            raise UsageError(f"map must be a function of one sample, or MODULE:FUNCTION, not {given!r:.60}.")
        self._address = given if isinstance(given, str) else None
        self._folder = os.getcwd()
        self._pickled: bytes | None = None
        self._function: Callable[..., Any] | None = _found(given, self._folder) if isinstance(given, str) else given
        inner = getattr(given, "func", given)
        self._called: str = self._address or getattr(inner, "__name__", type(inner).__name__)
        self.identity = function_hash(self._function)
        self.settings = {"function": self._called, "hash": self.identity}

    def importable(self) -> contextlib.AbstractContextManager[None]:
        """The function may import its neighbours only once it runs."""
        return _on_path(self._folder) if self._address else contextlib.nullcontext()

    @property
    def function(self) -> Callable[..., Any]:
        if self._function is None:  # in a worker
            return _restored(self._pickled, self._address, self._folder)
        return self._function

    def apply(self, rows: Iterator[Row], log: Log) -> Iterator[Row]:
        function = self.function
        for number, sample in rows:
            label = _class_of(sample)  # The function may change the dict that it is given.
            try:
                result = function(sample)
                is_many = isinstance(result, list | tuple | Iterator)
                # They are copied as they come, since a function may fill the same dict or array again.
                results = [copied(each) for each in (result if is_many else [] if result is None else [result])]
            except MemoryError:
                raise
            except Exception as error:
                self.report(log, (number, sample), error)
                continue
            for each in results:
                if not isinstance(each, Mapping) or not each:
                    raise BadInput(
                        f"{log.file}, row {number}: {self._called} returned {each!r:.60}. It must return a "
                        "dict with at least one field, a list of those, or None to leave the sample out."
                    )
            if label and any(_class_of(each) not in (label, "") for each in results):
                log.counts[RELABELLED] += 1
            yield from ((number, each) for each in results)

    def report(self, log: Log, row: tuple[int, Any], error: Exception) -> None:
        # The name of the function's file is lost on its way to a worker, so only the line is given.
        frames = traceback.extract_tb(error.__traceback__)
        place = f" at line {frames[1].lineno}" if len(frames) > 1 else ""
        text = printable(str(error).strip().rstrip("."))
        how = "refused it" if isinstance(error, Error) else f"raised {type(error).__name__}{place}"
        try:
            log.bad_sample(row, f"{self._called} {how}: {text:.300}")
        except BadInput as refusal:
            raise refusal from error

    def __getstate__(self) -> dict[str, Any]:
        self._pickled = self._pickled or self._as_bytes()
        return {**self.__dict__, "_function": None}

    def _as_bytes(self) -> bytes | None:
        """None if each worker has to import it."""
        own = sys.modules.get(getattr(getattr(self._function, "func", self._function), "__module__", ""))
        is_own = own and own.__name__ != "__main__" and not _is_installed(own)
        for by_value in [own, None] if is_own else [None]:
            try:
                with _pickled_by_value(by_value):
                    return bytes(cloudpickle.dumps(self._function))
            except Exception as error:  # Objects refuse to be pickled in many ways.
                failure = error
        if self._address:
            return None
        raise UsageError(
            f"The function {self._called} cannot be sent to the workers ({failure}). Pass jobs=1, or put it in a "
            'module and pass map="MODULE:FUNCTION".'
        )


def _class_of(sample: Mapping[str, Any]) -> str:
    label = sample.get("cls", "")
    return label.decode(errors="replace") if isinstance(label, bytes) else str(label)


def _is_installed(module: ModuleType) -> bool:
    path = getattr(module, "__file__", None)
    return path is None or path.startswith(_INSTALLED) or "site-packages" in Path(path).parts


@functools.lru_cache(1)
def _restored(pickled: bytes | None, address: str | None, folder: str) -> Callable[..., Any]:
    """Once in each worker, so that a function which loads a model on its first call keeps it."""
    if address and folder not in sys.path:
        sys.path.insert(0, folder)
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
    path = Path(folder, f"{name}.py")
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
