"""Commands with two workers, at little cost.

pytest's process has loaded network clients, so each worker of its commands is a new interpreter that imports
everything again. These commands run in one lasting helper process instead, which forks them as a user's command does.
"""

import functools

import loky
import pyarrow as pa

import shardtool


@functools.cache
def _helper():
    # pyarrow imports pandas when it first converts Python values, which each worker would otherwise do for itself.
    return loky.ProcessPoolExecutor(1, initializer=pa.array, initargs=[[0]])


def reshard_with_workers(*locations, **options):
    """Only for local files. A function in `options` should be a nested one, or the helper imports its module."""
    return _helper().submit(shardtool.reshard, *locations, jobs=2, **options).result()
