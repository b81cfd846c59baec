"""Sending batches from a worker to the training process.

A message through a DataLoader's queue costs as much as reading hundreds of texts, and its pipe is slow for bulk. So one
message announces several batches, whose bytes lie in a file in memory.
"""

import contextlib
import functools
import io
import os
import pickle
import sys
import weakref
from multiprocessing.reduction import DupFd, ForkingPickler
from typing import Any, NamedTuple

import numpy as np
import torch

from shardtool.core.errors import Error

# torch gives each tensor new shared memory and a descriptor of its own. For smaller ones, that is slower than a copy.
_SHARED_BYTES = 2**21
_SLOT_BYTES = 2**40  # No parcel comes near this, and only what is written takes memory.
_MOST_PIECES = 1024  # that Linux writes in one call

_MAILBOXES: "weakref.WeakValueDictionary[int, Mailbox]" = weakref.WeakValueDictionary()


class Receipt(NamedTuple):
    """For a pickle, and then the arrays that were left out of it to spare them a copy."""

    offset: int
    sizes: list[int]
    pieces: list[bytearray] | None = None  # if they are not in the mailbox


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

    def put(self, pieces: list[memoryview], offset: int) -> Receipt:
        """Where the system has no such files, or limits their size, the pieces go through the pipe."""
        sizes = list(map(len, pieces))
        with contextlib.suppress(OSError):
            if self._descriptor >= 0 and os.pwritev(self._descriptor, pieces, offset) == sum(sizes):
                return Receipt(offset, sizes)
        return Receipt(offset, sizes, list(map(bytearray, pieces)))

    def take(self, receipt: Receipt) -> Any:
        # Each array gets memory of its own, or a loop that keeps the labels would keep whole batches.
        pieces: list[Any] = receipt.pieces or [np.empty(size, np.uint8) for size in receipt.sizes]
        if not receipt.pieces and os.preadv(self._descriptor, pieces, receipt.offset) != sum(receipt.sizes):
            raise Error("A batch from a worker was cut short in memory. Resume from the latest checkpoint.")
        return pickle.loads(pieces[0], buffers=pieces[1:])


class Parcel:
    """It arrives in the training process as a list of receipts, or else of the values that were added.

    Opening each value only when it is due keeps it in the CPU's cache, which is twice as fast. But torch can pin only
    what is open, and the worker holds a tensor in shared memory until that has been opened.
    """

    def __init__(self, mailbox: Mailbox, slot: int, is_pinned: bool) -> None:
        self._is_pinned = is_pinned
        self._mailbox, self._start, self._length = mailbox, slot * _SLOT_BYTES, 0
        self._receipts: list[Receipt] = []
        self._pickler = _Pickler()

    @property
    def weight(self) -> int:
        """In bytes, with those in torch's shared memory."""
        return self._length + self._pickler.shared_bytes

    def add(self, value: Any) -> None:
        """It is pickled at once, since a transform may use its arrays again for the next batch."""
        self._receipts.append(self._mailbox.put(self._pickler.pieces(value), self._start + self._length))
        self._length += sum(self._receipts[-1].sizes)

    def __reduce__(self) -> tuple[Any, ...]:
        if self._is_pinned or self._pickler.shared_bytes:
            return _opened, (self._mailbox.key, self._receipts)
        return list, (self._receipts,)


def _opened(key: int, receipts: list[Receipt]) -> list[Any]:
    mailbox = _MAILBOXES.get(key)  # The thread that pins memory may outlast an abandoned iteration.
    return list(map(mailbox.take, receipts)) if mailbox else []


class _Pickler(pickle.Pickler):
    def __init__(self) -> None:
        self._file, self.shared_bytes = io.BytesIO(), 0
        self._arrays: list[memoryview] = []
        super().__init__(self._file, 5, buffer_callback=functools.partial(_stays_inside, self._arrays))
        self.dispatch_table = ForkingPickler(self._file).dispatch_table  # It has torch's ways to share tensors.

    def pieces(self, value: Any) -> list[memoryview]:
        try:
            self.dump(value)
            return [memoryview(self._file.getvalue()), *self._arrays]
        finally:
            self._file.seek(0)
            self._file.truncate()
            self._arrays.clear()
            self.clear_memo()

    def reducer_override(self, value: Any) -> Any:
        if type(value) is np.ndarray and not value.flags.writeable:
            return value.__reduce__()  # The copy is the loop's own, and this protocol would make it read-only too.
        if isinstance(value, torch.UntypedStorage) and _would_be_moved(value):
            # torch would move it, and free the memory of views that are yet to be sent. It would also let a collator
            # that fills the tensor again change the batches that have left.
            shared = torch.UntypedStorage._new_shared(value.nbytes())  # type: ignore[no-untyped-call]
            return _same, (shared.copy_(value),)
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
        if type(value) is torch.Tensor and not value.requires_grad and _is_unfit_to_share(value):
            return _same, (value.clone(),)
        # Even a small one weighs this much, or the parcels under way would use up the descriptors.
        self.shared_bytes += max(value.nbytes, _SHARED_BYTES)
        return NotImplemented


def _would_be_moved(storage: torch.UntypedStorage) -> bool:
    return storage.device.type == "cpu" and storage.nbytes() > 0 and not storage.is_shared()


def _is_unfit_to_share(tensor: torch.Tensor) -> bool:
    """torch sends a view with all of its storage, and forgets that it is a conjugate."""
    storage = tensor.untyped_storage()
    is_sliver = storage.nbytes() > 2 * tensor.nbytes + _SHARED_BYTES and _would_be_moved(storage)
    return is_sliver or tensor.is_conj() or tensor.is_neg()


def _same(value: Any) -> Any:
    return value


def _stays_inside(arrays: list[memoryview], array: pickle.PickleBuffer) -> bool:
    if len(arrays) + 1 >= _MOST_PIECES:
        return True
    arrays.append(array.raw())
    return False


def _tensor(data: Any, dtype: str, shape: tuple[int, ...]) -> torch.Tensor:
    return torch.from_numpy(np.ndarray(shape, dtype, data))
