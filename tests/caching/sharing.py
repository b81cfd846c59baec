"""A job among others, which prints the ids of each batch: sharing.py MANIFEST FOLDER [NAME=VALUE]...

stop=FUNCTION     suspends itself, as Ctrl-Z would, once that function of the product has returned for the third time
takeover=SECONDS  waits no longer for a suspended job
locks=PRIVATE     locks files in the folder PRIVATE in place of the real ones, like a node whose locks are its own
user=ID           becomes that user
spare_files=N     may open only so many more files
pause=1           waits for a line of input after the first batch
"""

import fcntl
import itertools
import os
import pkgutil
import resource
import signal
import sys

import shardtool
import shardtool.formats.jsonl
import shardtool.reader.blockwise
import shardtool.reader.layouts.dicts
import shardtool.reader.opening
from shardtool.cache import locks, prefetch

manifest, folder, *rest = sys.argv[1:]
options = dict(each.split("=") for each in rest)

if "takeover" in options:
    locks.TAKEOVER_SECONDS = prefetch.TAKEOVER_SECONDS = float(options["takeover"])

if "stop" in options:
    owner, _, name = options["stop"].rpartition(".")
    original, calls = pkgutil.resolve_name(options["stop"]), itertools.count(1)

    def stopping(*arguments, **keywords):
        result = original(*arguments, **keywords)
        if next(calls) == 3:
            signal.raise_signal(signal.SIGSTOP)
        return result

    setattr(pkgutil.resolve_name(owner), name, stopping)

if "locks" in options:
    flock, twins = fcntl.flock, {}

    def flock_privately(descriptor, operation):
        if operation == fcntl.LOCK_UN:
            return os.close(twins.pop(descriptor)) if descriptor in twins else None
        if descriptor not in twins:
            twins[descriptor] = os.open(f"{options['locks']}/{os.fstat(descriptor).st_ino}", os.O_RDWR | os.O_CREAT)
        return flock(twins[descriptor], operation)

    fcntl.flock = flock_privately

if "user" in options:
    os.setgroups([])
    os.setgid(int(options["user"]))
    os.setuid(int(options["user"]))

try:
    reader = shardtool.Reader(manifest, local=folder, batch_size=4)
    if "spare_files" in options:
        len(reader)
        limit = len(os.listdir("/dev/fd")) + int(options["spare_files"])
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
    for step, batch in enumerate(reader):
        print([int(sample["id"]) for sample in batch], flush=True)
        if "pause" in options and not step:
            input()
except shardtool.Error as error:
    sys.exit(str(error))
