"""The global random generators of Python, NumPy and torch.

The first two give their states as 625 Python integers, which takes longer than reading a batch of texts. So their
memory is copied instead, where it has been seen to hold exactly that state.
"""

import contextlib
import ctypes
import functools
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

_STATE_BYTES = 4 * 625  # the key of a Mersenne Twister, and its position
_ANY_KEY: Any = [1] * 624  # NumPy reads a list far faster than an array.

Restore = Callable[[], None]


def seed_all(seed: int) -> None:
    random.seed(seed)
    np.random.seed([seed >> 32, seed & 0xFFFFFFFF, 1])  # the extra word keeps it apart from Python's stream
    torch.default_generator.manual_seed(seed)


@contextlib.contextmanager
def random_states_kept() -> Iterator[None]:
    restore_python, restore_numpy, cpu = _save_python(), _save_numpy(), torch.default_generator.get_state()
    try:
        yield
    finally:
        restore_python()
        restore_numpy()
        torch.default_generator.set_state(cpu)


def _save_python() -> Restore:
    generator = getattr(random.getstate, "__self__", None)
    if type(generator) is not random.Random or (memory := _python_memory(generator)) is None:
        return functools.partial(random.setstate, random.getstate())
    state, normal = memory.tobytes(), vars(generator)["gauss_next"]

    def restore() -> None:
        memory[:], vars(generator)["gauss_next"] = state, normal

    return restore


def _save_numpy() -> Restore:
    """This leaves the generator a draw further, until it is restored."""
    bits = np.random.get_bit_generator()  # type: ignore[attr-defined]
    if type(bits) is not np.random.MT19937 or (memory := _numpy_memory(bits)) is None:
        return functools.partial(np.random.set_state, np.random.get_state(legacy=False))
    # NumPy makes normal numbers in pairs and keeps the second elsewhere. Handing that one out changes no memory.
    state, normal = memory.tobytes(), np.random.standard_normal()
    was_kept = memory.tobytes() == state

    def restore() -> None:
        np.random.set_state(("MT19937", _ANY_KEY, 0, was_kept, normal))
        memory[:] = state

    return restore


@functools.lru_cache(1)
def _python_memory(generator: random.Random) -> memoryview | None:
    if sys.implementation.name != "cpython" or random.Random.__basicsize__ < object.__basicsize__ + _STATE_BYTES:
        return None
    *key, position = generator.getstate()[1]
    return _memory_holding([position, *key], id(generator) + object.__basicsize__)


@functools.lru_cache(1)
def _numpy_memory(bits: Any) -> memoryview | None:
    state = bits.state["state"]
    return _memory_holding([*state["key"], state["pos"]], bits.ctypes.state_address)


def _memory_holding(words: list[int], address: int) -> memoryview | None:
    memory = memoryview((ctypes.c_char * _STATE_BYTES).from_address(address)).cast("B")
    return memory if memory.tobytes() == np.array(words, np.uint32).tobytes() else None
