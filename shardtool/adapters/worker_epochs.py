"""Carrying a Reader's epoch from one set of DataLoader workers to the next.

Workers read copies of the Reader, and unless they persist they end with the epoch. So they leave notes in shared
memory. A note holds only until the Reader itself is moved, as by `set_epoch`.
"""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardtool.reader.cursor import Cursor
from shardtool.schedule.launchers import dataloader_worker

_MOST_WORKERS = 1024


class WorkerEpochs:
    def __init__(self) -> None:
        # For each worker: the moves of the cursor that it copied, its next epoch, and how many workers share the epoch.
        notes = np.full((_MOST_WORKERS, 3), -1)
        torch = sys.modules.get("torch")  # Both libraries of streams import it, and without it there are no workers.
        self._shared: Any = torch.tensor(notes).share_memory_() if torch else notes
        self._copied_at: int | None = None  # in a worker, the moves of the cursor that it was given

    def _notes_on(self, cursor: Cursor) -> NDArray[np.int64]:
        notes = np.asarray(self._shared)
        own: NDArray[np.int64] = notes[notes[:, 0] == cursor.moves]
        return own

    def have_read_from(self, cursor: Cursor) -> bool:
        return not dataloader_worker() and len(self._notes_on(cursor)) > 0

    def catch_up(self, cursor: Cursor) -> None:
        """Move the cursor past the epochs that all workers have finished."""
        if self._copied_at is not None:
            return
        notes = self._notes_on(cursor)
        if dataloader_worker():
            self._copied_at = cursor.moves
        reached = [epoch for _, epoch, workers in notes.tolist() if (notes[:, 1] >= epoch).sum() >= workers]
        if max(reached, default=0) > cursor.state.epoch:
            cursor.set_epoch(max(reached))

    def note(self, next_epoch: int, worker: int, workers: int) -> None:
        np.asarray(self._shared)[worker] = self._copied_at, next_epoch, workers
