"""Running a command: progress on stderr, the result on stdout, and errors as exit codes."""

import os
import sys
from collections.abc import Callable
from typing import Any, NoReturn

import typer

import shardtool
from shardtool.core.errors import Error, UsageError
from shardtool_cli import options
from shardtool_cli.output import Screen, print_json

FAULT, WRONG_USAGE, INTERRUPTED = 1, 2, 130


def run(context: typer.Context, render: Callable[[Screen, Any], None], **overrides: Any) -> Any:
    """Call the library's function of the command's name. Each flag that was given becomes the keyword of its name."""
    from shardtool_cli.progress import showing_progress  # --help does without it.

    try:
        with showing_progress() as progress:
            function = getattr(shardtool, str(context.command.name))
            locations, keywords = options.arguments_of(context)
            result = function(*locations, **keywords | overrides, progress=progress)
    except Error as error:
        fail(str(error), WRONG_USAGE if isinstance(error, UsageError) else FAULT)
    except MemoryError:
        fail("Memory ran out. Lower --memory or --jobs, and run the command again.", FAULT)
    except KeyboardInterrupt:
        print("Interrupted. Run the same command again to carry on.", file=sys.stderr, flush=True)
        os._exit(INTERRUPTED)  # A normal exit would wait for threads that are stuck on the network.
    Screen(sys.stderr).some(("Warning: ", "yellow"), getattr(result, "warnings", []))
    if context.params["json"]:
        print_json(result)
    else:
        render(Screen(sys.stdout), result)
    return result


def fail(message: str, exit_code: int = FAULT) -> NoReturn:
    Screen(sys.stderr).line(("Error: ", "red"), message)
    raise typer.Exit(exit_code)
