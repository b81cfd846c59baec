"""shardtool beside its peers and the floor. Run `python -m benchmarks` from the repository root, on Linux.

Every module directly in this package holds jobs. It defines `JOBS`, a dict from a job's name to a function that takes
a `Bench` and yields `Row`s; `startup.py` is the shortest example. `harness/` measures and reports, and `programs/`
holds what runs in the measured processes.
"""
