import signal
import threading
import time

import pytest

from shardtool.core.threads import ahead_in_threads, in_threads


@pytest.mark.parametrize("run", [in_threads, ahead_in_threads])
def test_a_signal_that_reaches_another_thread_is_handled_while_tasks_run(run):
    handled = threading.Event()

    def task(_):
        time.sleep(0.05)  # so that the main thread is waiting by now
        signal.pthread_kill(threading.get_ident(), signal.SIGUSR1)
        return handled.wait(20)

    before = signal.signal(signal.SIGUSR1, lambda *_: handled.set())
    try:
        assert list(run(task, [0], 1)) == [True]
    finally:
        signal.signal(signal.SIGUSR1, before)


def test_only_a_few_tasks_run_ahead_and_none_behind_a_large_one():
    tasks = iter(range(9))
    results = ahead_in_threads(str, tasks, 2, is_large=lambda task: task == 3)
    assert [next(results) for _ in range(4)] == ["0", "1", "2", "3"] and next(tasks) == 4
    assert next(results) == "5" and next(tasks) == 8
    assert list(results) == ["6", "7"]
