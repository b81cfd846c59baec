"""A hash of the function that `--map` names, which makes a job with another function another job.

It covers the function's own code, and the values that are bound to it by defaults, a closure, `partial` or an object.
No hash can see all else that it depends on, so a rerun needs `--accept same-map` even if the hash is equal.
"""

import functools
import numbers
from collections.abc import Iterable
from pathlib import PurePath
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

from shardtool.core.checksums import checksum


def function_hash(function: Any) -> str:
    known: dict[int, tuple[Any, str]] = {}  # It holds on to each value, so that no other takes its id.

    def hashed(value: Any) -> str:
        if isinstance(value, str | bytes | numbers.Number | PurePath):
            return repr(value)
        if id(value) not in known:
            known[id(value)] = value, "itself"
            parts = list(map(hashed, _parts(value, is_given=value is function)))
            # The order of a set differs from one process to the next.
            text = ascii(sorted(parts) if isinstance(value, set | frozenset) else parts)
            known[id(value)] = value, checksum(text.encode())
        return known[id(value)][1]

    return hashed(function)


def _parts(value: Any, is_given: bool) -> Iterable[Any]:
    """Other objects count as None does, so a function keeps its hash once it has loaded a model."""
    if isinstance(value, dict | list | tuple | set | frozenset):
        return value.items() if isinstance(value, dict) else value
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, MethodType):
        return value.__func__, getattr(value.__self__, "__dict__", None)
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, value.co_consts
    if isinstance(value, FunctionType):
        return value.__code__, value.__defaults__, value.__kwdefaults__, value.__closure__
    if isinstance(value, CellType):
        return [] if value == CellType() else [value.cell_contents]
    return (value.__call__, getattr(value, "__qualname__", None)) if is_given else []
