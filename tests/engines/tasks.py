"""Tasks for workers. They stand apart from the tests, so that a new worker need not import what those do."""

import os
import signal
import sys
import time

from tests.support.waiting import wait_until


def scale(factor, task, report):
    report(task)
    return task * factor, os.getpid()


def die(folder, task, report):
    if task and len(list(folder.iterdir())) < task:
        (folder / str(os.getpid())).touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return task


def hang_or_raise(folder, error, report):
    (folder / str(os.getpid())).touch()
    wait_until(lambda: len(list(folder.iterdir())) == 2)
    if error:
        raise error
    time.sleep(600)


def die_in_mid_answer(marker, task, report):
    if task and not marker.exists():
        marker.touch()
        connection = type(sys._getframe(1).f_locals["pipe"])
        send = connection._send

        def send_half(self, data):
            send(self, data if len(data) < 1000 else data[: len(data) // 2])
            if len(data) >= 1000:
                os.kill(os.getpid(), signal.SIGKILL)

        connection._send = send_half
    return bytes(task)
