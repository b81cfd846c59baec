"""Running a command: progress on stderr, the result on stdout, and errors as exit codes."""

import contextlib
import os
import signal
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NoReturn, TypeVar

import typer

from shardtool.core.errors import Error, UsageError

if TYPE_CHECKING:
    from shardtool.core.progress import ProgressCallback
    from shardtool_cli.output import Screen

Result = TypeVar("Result")
FAULT, WRONG_USAGE, INTERRUPTED = 1, 2, 130


def run(
    call: "Callable[[ProgressCallback], Result]", render: "Callable[[Screen, Result], None]", as_json: bool
) -> Result:
    from shardtool_cli.output import Screen, print_json
    from shardtool_cli.progress import showing_progress

    try:
        with _terminating_like_ctrl_c(), showing_progress() as progress:
            result = call(progress)
    except Error as error:
        fail(str(error), WRONG_USAGE if isinstance(error, UsageError) else FAULT)
    except MemoryError:
        fail("Memory ran out. Lower --memory or --jobs, and run the command again.", FAULT)
    except KeyboardInterrupt:
        print("Interrupted. Run the same command again to carry on.", file=sys.stderr, flush=True)
        os._exit(INTERRUPTED)  # a normal exit would wait for threads that are stuck on the network
    Screen(sys.stderr).warnings(getattr(result, "warnings", []))
    if as_json:
        print_json(result)
    else:
        render(Screen(sys.stdout), result)
    return result


def fail(message: str, exit_code: int = FAULT) -> NoReturn:
    from shardtool_cli.output import Screen

    Screen(sys.stderr).line(("Error: ", "red"), message)
    raise typer.Exit(exit_code)


@contextlib.contextmanager
def _terminating_like_ctrl_c() -> Iterator[None]:
    """Schedulers send SIGTERM before they kill, which leaves time to abort uploads."""
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
