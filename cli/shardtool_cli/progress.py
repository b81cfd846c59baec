"""Progress bars on a terminal, and occasional plain lines in a log."""

import contextlib
import sys
import time
from collections.abc import Iterator
from typing import Any

from shardtool.core.arguments import format_size
from shardtool.core.progress import Progress, ProgressCallback

_LOG_SECONDS = 10


@contextlib.contextmanager
def showing_progress() -> Iterator[ProgressCallback]:
    if not sys.stderr.isatty():
        yield _LogLines()
        return
    from rich import progress as columns
    from rich.console import Console

    bars = columns.Progress(
        columns.TextColumn("{task.description}"),
        columns.BarColumn(bar_width=None),
        columns.DownloadColumn(),
        columns.TransferSpeedColumn(),
        columns.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    tasks: dict[str, Any] = {}

    def update(progress: Progress) -> None:
        if progress.notice:
            bars.console.print(progress.notice, markup=False, highlight=False, soft_wrap=True)
        if progress.phase not in tasks:
            tasks[progress.phase] = bars.add_task(progress.phase, total=progress.total)
        bars.update(tasks[progress.phase], completed=progress.done, total=progress.total)

    with bars:
        yield update


class _LogLines:
    def __init__(self) -> None:
        self._phase = ""
        self._began = self._printed = 0.0

    def __call__(self, progress: Progress) -> None:
        now = time.monotonic()
        total = "" if progress.total is None else format_size(progress.total)
        if progress.notice or progress.phase != self._phase:
            self._phase, self._began = progress.phase, now
            line = progress.notice or f"{progress.phase} {total}".strip()
        elif now - self._printed > _LOG_SECONDS and progress.done:
            rate = progress.done / (now - self._began)
            of_total = f" of {total}" if total else ""
            line = f"{progress.phase}: {format_size(progress.done)}{of_total}, {format_size(rate)}/s"
            if progress.total is not None:
                line += f", {(progress.total - progress.done) / rate:,.0f} s left"
        else:
            return
        self._printed = now
        print(line, file=sys.stderr, flush=True)
