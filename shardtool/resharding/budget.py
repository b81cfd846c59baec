"""Fitting the work to --memory."""

import math
from dataclasses import dataclass

_PROCESS_BYTES = 150_000_000  # an interpreter with its libraries, a batch and a row group
_FREE_BYTES = 100_000_000  # what the driver leaves of the 300 MB that --memory does not count
_COPIES = 3  # a run is held as read, as joined, and in part as sorted
_USEFUL_RUN = 16 * 2**20
_LOCAL_RUN = 48 * 2**20  # small enough that the allocator reuses its pages
_SMALLEST_RUN, _LARGEST_RUN = 2**16, 2**29
_FAN_OUT = 4, 1024


def jobs_that_fit(memory: int, wanted: int) -> int:
    return max(1, min(wanted, (memory + _FREE_BYTES) // (_PROCESS_BYTES + _COPIES * _USEFUL_RUN)))


@dataclass(frozen=True)
class Budget:
    jobs: int
    run_bytes: int  # the most that one task sorts at once
    remote_spill: bool

    @classmethod
    def of(cls, memory: int, sharers: int, jobs: int, remote_spill: bool, data_bytes: int | None) -> "Budget":
        """`sharers` of the `jobs` divide `memory` among them."""
        room = min(memory, (memory + _FREE_BYTES) // sharers - _PROCESS_BYTES) if sharers > 1 else memory
        budget = cls(jobs, max(_SMALLEST_RUN, min(_LARGEST_RUN, room // _COPIES)), remote_spill)
        if remote_spill or data_bytes is None:
            return budget
        one_round = max(math.isqrt(2 * data_bytes * budget._piece_bytes), 2 * data_bytes // _FAN_OUT[1], _LOCAL_RUN)
        return cls(jobs, min(budget.run_bytes, one_round), remote_spill)

    @property
    def _piece_bytes(self) -> int:
        """The least that is worth a read of its own."""
        return 8 * 2**20 if self.remote_spill else 2**16

    @property
    def tasks(self) -> int:
        """Enough to keep every worker busy to the end, except where each more task costs requests."""
        return self.jobs if self.remote_spill else 4 * self.jobs

    def fan_out(self, data_bytes: int | None) -> int:
        """Capping it costs further rounds, but keeps requests from growing as sources times outputs."""
        most = max(_FAN_OUT[0], min(_FAN_OUT[1], self.run_bytes // self._piece_bytes))
        if data_bytes is None:
            return most
        needed = max(1.0, 1.25 * data_bytes / self.run_bytes)  # hashes do not spread perfectly
        rounds = max(1, math.ceil(math.log(needed, most)))
        return min(most, max(math.ceil(needed ** (1 / rounds)), 1 if self.remote_spill else 4 * self.tasks))
