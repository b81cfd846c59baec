"""Fitting the work to --memory. benchmarks/README.md works out what these numbers cost."""

import math
from dataclasses import dataclass

LEAST_DEFAULT_MEMORY, _DEFAULT_JOB_MEMORY = 1_000_000_000, 500_000_000
_PROCESS_BYTES = 150_000_000  # an interpreter with its libraries, a batch and a row group
_FREE_BYTES = 100_000_000  # what the driver leaves of the 300 MB that --memory does not count
_COPIES = 3  # a run is held as read, as joined, and in part as sorted
_LOCAL_PIECE, _REMOTE_PIECE = 2**16, 8 * 2**20  # the least that is worth a read of its own
_USEFUL_LOCAL_RUN = 16 * 2**20
_USEFUL_REMOTE_RUN = 8 * _REMOTE_PIECE  # with a smaller fan-out, more jobs only pay for more rounds
_LOCAL_RUN = 48 * 2**20  # small enough that the allocator reuses its pages
_SMALLEST_RUN = 2**16
_LARGEST_RUN = 2**30  # a run is one Arrow batch, whose columns end at 2 GiB
_LEAST_FAN_OUT, _MOST_FAN_OUT = 4, 1024
_HEADROOM = 1.25  # hashes do not spread perfectly, and sizes are estimates
_LEAST_HEADROOM = 1.08  # what each round keeps, where that saves a whole round


def default_memory(jobs: int, usable: int) -> int:
    """Half of what is usable is left for the page cache and for others."""
    return min(max(LEAST_DEFAULT_MEMORY, jobs * _DEFAULT_JOB_MEMORY), usable // 2)


def memory_per_job(remote_spill: bool = False) -> int:
    return _PROCESS_BYTES + _COPIES * (_USEFUL_REMOTE_RUN if remote_spill else _USEFUL_LOCAL_RUN)


def jobs_that_fit(memory: int, wanted: int, remote_spill: bool = False, held_bytes: int = 0) -> int:
    """`held_bytes` is what each job needs beyond the usual."""
    return max(1, min(wanted, (memory + _FREE_BYTES) // (memory_per_job(remote_spill) + held_bytes)))


@dataclass(frozen=True)
class Budget:
    jobs: int
    run_bytes: int  # the most that one task sorts at once
    remote_spill: bool

    @classmethod
    def of(cls, memory: int, sharers: int, jobs: int, remote_spill: bool, data_bytes: int | None) -> "Budget":
        """`sharers` of the `jobs` divide `memory` among them."""
        room = min(memory, (memory + _FREE_BYTES) // sharers - _PROCESS_BYTES) if sharers > 1 else memory
        run_bytes = max(_SMALLEST_RUN, min(_LARGEST_RUN, room // _COPIES))
        if not remote_spill and data_bytes is not None:
            one_round = max(math.isqrt(2 * data_bytes * _LOCAL_PIECE), 2 * data_bytes // _MOST_FAN_OUT, _LOCAL_RUN)
            run_bytes = min(run_bytes, one_round)
        return cls(jobs, run_bytes, remote_spill)

    @property
    def tasks(self) -> int:
        """Enough to keep every worker busy to the end, except where each more task costs requests."""
        return self.jobs if self.remote_spill else 4 * self.jobs

    def fan_out(self, data_bytes: int | None) -> int:
        """Into how many ranges to spill. A cap costs rounds, but keeps requests below sources times outputs."""
        pieces = self.run_bytes // (_REMOTE_PIECE if self.remote_spill else _LOCAL_PIECE)
        most = max(_LEAST_FAN_OUT, min(_MOST_FAN_OUT, pieces))
        if data_bytes is None:
            return most
        runs = data_bytes / self.run_bytes
        rounds = max(1, math.ceil(math.log(max(1, runs), most / _LEAST_HEADROOM)))
        # A task of `gather` reads whole ranges, so it should have several, as long as each is worth a read.
        least = 1 if self.remote_spill else min(4 * self.tasks, data_bytes // _LOCAL_PIECE + 1)
        return min(most, max(math.ceil((_HEADROOM * runs) ** (1 / rounds)), least))
