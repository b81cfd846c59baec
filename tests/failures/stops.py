"""Stopping a command, in a forked process, at its n-th change to the disk."""

import errno
import functools
import gc
import itertools
import multiprocessing
import os
import signal
import warnings
from pathlib import Path

import shardtool
from shardtool.engines import worker

CHANGES = ("pwrite", "fsync", "replace", "unlink", "mkdir", "rmdir", "symlink")
NEED_SPACE = ("pwrite", "fsync", "mkdir", "symlink")
KILL, CTRL_C, FULL_DISK = WAYS = ("kill", "ctrl-c", "full-disk")


class Forked:
    """Runs `function` in a process group of its own."""

    def __init__(self, function):
        context = multiprocessing.get_context("fork")
        self._results, far_end = context.Pipe(duplex=False)

        def main():
            os.setpgrp()
            gc.freeze()  # a collection would copy every page of the parent
            signal.signal(signal.SIGINT, signal.default_int_handler)
            try:
                outcome = function()
            except (shardtool.Error, KeyboardInterrupt) as error:
                outcome = error
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            far_end.send(outcome)
            os._exit(0)

        self.process = context.Process(target=main)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # of forking beside idle threads
            self.process.start()
        far_end.close()

    def outcome(self):
        """What the function returned, the Error or KeyboardInterrupt that it raised, or KILL."""
        try:
            return self._results.recv()
        except EOFError:
            self.process.join()
            assert self.process.exitcode == -signal.SIGKILL, "it crashed; see the captured stderr"
            return KILL
        except BaseException:  # After the test's timeout, waiting for a hung child would hang the whole run.
            self.process.kill()
            raise
        finally:
            self.process.join()
            self._results.close()


def before_each_change(hook, in_workers=False):
    """Only for a forked process, since nothing is undone."""

    def changed(name, real, *arguments, **options):
        hook(name, real, arguments)
        return real(*arguments, **options)

    for name in CHANGES:
        setattr(os, name, functools.partial(changed, name, getattr(os, name)))
    if in_workers:  # Only forked ones inherit the hook.
        worker._CLIENT_LIBRARIES = ()


def signal_before_publishing(name, number=signal.SIGKILL):
    """Signal this process when it is about to rename a file to a path that holds `name`."""

    def hook(change, _, arguments):
        if change == "replace" and name in arguments[1]:
            signal.raise_signal(number)  # to this thread, which would otherwise run on for a moment

    before_each_change(hook)


def run_stopped(command, way, step):
    """The outcome of the command, and whether it got as far as that step."""
    reached = multiprocessing.RawValue("b", 0)
    counter = itertools.count()

    def hook(name, real, arguments):
        # To a killed process, stopping at a sync is the same as stopping at the next change.
        if (name == "mkdir" and os.path.exists(arguments[0])) or (way, name) == (KILL, "fsync"):
            return
        if way == FULL_DISK and name not in NEED_SPACE:
            return
        number = next(counter)
        if number == step or (number > step and way == FULL_DISK):
            reached.value = 1
            if name == "pwrite":
                descriptor, data, offset = arguments
                real(descriptor, data[: len(data) // 2], offset)
            if way == FULL_DISK:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            os.kill(os.getpid(), signal.SIGKILL if way == KILL else signal.SIGINT)

    def stopped():
        before_each_change(hook)
        return command()

    return Forked(stopped).outcome(), bool(reached.value)


def at_every_step(command, way, prepare, thorough, stride=1):
    """Yields after each stopped run, until the command no longer reaches the step."""
    for step in itertools.count(0, stride if thorough else 7 * stride):
        prepare()
        outcome, reached = run_stopped(command, way, step)
        if not reached:
            assert step > 4 and not isinstance(outcome, BaseException), outcome
            return
        if way == FULL_DISK:
            assert isinstance(outcome, shardtool.Error) and "No space left" in str(outcome), outcome
        elif way == KILL:
            assert outcome == KILL
        else:
            assert isinstance(outcome, KeyboardInterrupt), outcome
        yield step


def stamps(folder, pattern="*"):
    """Changes if a file is written again."""
    return {path.name: (path.stat().st_ino, path.stat().st_mtime_ns) for path in Path(folder).glob(pattern)}


def tree(folder):
    """Every file's bytes, and every folder, so that an empty one that is left over shows too."""
    return {str(p.relative_to(folder)): p.read_bytes() if p.is_file() else None for p in Path(folder).rglob("*")}
