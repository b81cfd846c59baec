"""The global random generators of Python, NumPy and torch."""

import contextlib
import ctypes
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

_TWISTER = ctypes.c_uint32 * 625  # the key of a Mersenne Twister, and then its position


def seed_all(seed: int) -> None:
    random.seed(seed)
    np.random.seed([seed >> 32, seed & 0xFFFFFFFF, 1])  # the extra word keeps it apart from Python's stream
    torch.default_generator.manual_seed(seed)


@contextlib.contextmanager
def random_states_kept() -> Iterator[None]:
    python, numpy, cpu = random.getstate(), _take_numpy_state(), torch.default_generator.get_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.default_generator.set_state(cpu)


def _take_numpy_state() -> Any:
    """Like `np.random.get_state`, which takes as long as reading 25 texts. This leaves the generator a draw further."""
    bits = np.random.get_bit_generator()
    if type(bits) is not np.random.MT19937:
        return np.random.get_state(legacy=False)
    words = np.frombuffer(_TWISTER.from_address(bits.ctypes.state_address), np.uint32)
    key = words.tolist()
    position = key.pop()
    # NumPy makes normal numbers in pairs and keeps the second. Handing that one out does not move the position.
    normal = np.random.standard_normal()
    return ("MT19937", key, position, 1, normal) if words[-1] == position else ("MT19937", key, position)
