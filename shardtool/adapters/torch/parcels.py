"""Sending batches from a worker to the training process.

A message through a DataLoader's queue costs as much as reading hundreds of texts, and its pipe is slow for bulk. So one
message announces several batches, whose bytes lie in a file in memory.
"""

import contextlib
import io
import os
import pickle
import sys
import weakref
from multiprocessing.reduction import DupFd, ForkingPickler
from typing import Any

import numpy as np
import torch

# torch gives each tensor new shared memory and a descriptor of its own. For smaller ones, that is slower than a copy.
_SHARED_BYTES = 2**21
_SLOT_BYTES = 2**40  # No parcel comes near this, and only what is written takes memory.
_MOST_READ_BYTES = 2**30  # One call of the system moves less than 2 GiB.

Receipt = bytes | range  # a pickle, or where it lies in a mailbox
_MAILBOXES: "weakref.WeakValueDictionary[int, Mailbox]" = weakref.WeakValueDictionary()


class Mailbox:
    """A nameless file that the training process makes before it starts the workers. Each parcel has a slot in it.

    Unlike torch's shared memory, it takes no room in /dev/shm, which is tiny in many containers.
    """

    def __init__(self) -> None:
        self.key, self._descriptor = id(self), -1
        _MAILBOXES[self.key] = self
        if sys.platform == "linux" and hasattr(os, "memfd_create"):
            with contextlib.suppress(OSError):
                self._descriptor = os.memfd_create("shardtool-batches")

    def __del__(self, close: Any = os.close) -> None:  # At exit, Python may empty this module first.
        if self._descriptor >= 0:
            close(self._descriptor)

    def __getstate__(self) -> tuple[int, Any]:
        return self.key, DupFd(self._descriptor) if self._descriptor >= 0 else None

    def __setstate__(self, state: tuple[int, Any]) -> None:
        self.key, self._descriptor = state[0], state[1].detach() if state[1] else -1

    def put(self, data: memoryview, offset: int) -> Receipt:
        """Where the system has no such files, or limits their size, the data goes through the pipe."""
        with contextlib.suppress(OSError):
            if len(data) <= _MOST_READ_BYTES and os.pwrite(self._descriptor, data, offset) == len(data):
                return range(offset, offset + len(data))
        return bytes(data)

    def take(self, receipt: Receipt) -> Any:
        data = receipt if isinstance(receipt, bytes) else os.pread(self._descriptor, len(receipt), receipt.start)
        return pickle.loads(data)


class Parcel:
    """It arrives in the training process as a list of receipts, or else of the values that were added.

    Opening each value only when it is due keeps it in the CPU's cache, which is twice as fast. But torch can pin only
    what is open, and the worker holds a tensor in shared memory until that has been opened.
    """

    def __init__(self, mailbox: Mailbox, slot: int, is_pinned: bool) -> None:
        self._is_pinned = is_pinned
        self._mailbox, self._start, self._length = mailbox, slot * _SLOT_BYTES, 0
        self._receipts: list[Receipt] = []
        self._buffer = io.BytesIO()
        self._pickler = _Pickler(self._buffer, 5)

    @property
    def weight(self) -> int:
        """In bytes, with those in torch's shared memory."""
        return self._length + self._pickler.shared_bytes

    def add(self, value: Any) -> None:
        """It is pickled at once, since a transform may use its arrays again for the next batch."""
        self._buffer.seek(0)
        self._pickler.clear_memo()
        self._pickler.dump(value)
        with self._buffer.getbuffer()[: self._buffer.tell()] as data:
            self._receipts.append(self._mailbox.put(data, self._start + self._length))
            self._length += len(data)

    def __reduce__(self) -> tuple[Any, ...]:
        if self._is_pinned or self._pickler.shared_bytes:
            return _opened, (self._mailbox.key, self._receipts)
        return list, (self._receipts,)


def _opened(key: int, receipts: list[Receipt]) -> list[Any]:
    mailbox = _MAILBOXES.get(key)  # The thread that pins memory may outlast an abandoned iteration.
    return list(map(mailbox.take, receipts)) if mailbox else []


class _Pickler(ForkingPickler):
    shared_bytes = 0

    def reducer_override(self, value: Any) -> Any:
        if type(value) is np.ndarray and not value.flags.writeable:
            return value.__reduce__()  # The copy is the loop's own, and this protocol would make it read-only too.
        if not isinstance(value, torch.Tensor) or value.layout != torch.strided or value.is_nested:
            return NotImplemented
        if type(value) is torch.Tensor and 0 < value.nbytes < _SHARED_BYTES:
            try:
                array = value.numpy()
            except (TypeError, RuntimeError):  # It has a gradient, a device or a type that NumPy lacks.
                pass
            else:
                if array.flags.c_contiguous:
                    return _tensor, (pickle.PickleBuffer(array.data), array.dtype.char, array.shape)
        # Even a small one weighs this much, or the parcels under way would use up the descriptors.
        self.shared_bytes += max(value.nbytes, _SHARED_BYTES)
        return NotImplemented


def _tensor(data: bytearray, dtype: str, shape: tuple[int, ...]) -> torch.Tensor:
    return torch.from_numpy(np.ndarray(shape, dtype, data))
