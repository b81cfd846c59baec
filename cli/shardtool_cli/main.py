"""Registers the commands."""

import atexit
import gc
import os
import signal
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

import shardtool
from shardtool_cli import annotate, inspect, plan, reshard, stage, verify


class _Command(TyperCommand):
    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        """As the arguments spell themselves. Some typer versions add braces and dots of their own."""
        return [*(each.metavar or "" for each in self.params if each.param_type_name == "argument"), "[OPTIONS]"]


app = typer.Typer(
    name="shardtool",
    no_args_is_help=True,
    rich_markup_mode=None,  # plain help takes half the time to print, and can be searched
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (inspect.inspect, reshard.reshard, annotate.annotate, plan.plan, stage.stage, verify.verify):
    app.command(cls=_Command, no_args_is_help=True)(command)


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"shardtool {shardtool.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Prepare data for multi-node training: even, shuffled shards, assigned to nodes.

    \b
    Example:
      shardtool inspect s3://b/raw --nodes 4 --ranks-per-node 8 --batch-size 32
      shardtool reshard s3://b/raw s3://b/even --nodes 4 --ranks-per-node 8
      shardtool stage s3://b/even/manifest.json --to /nvme/data  # on each node
    """


def main() -> None:
    # These shorten start-up and exit: no command does linear algebra or makes much cyclic garbage.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    # Schedulers send SIGTERM before they kill. Taking it for Ctrl-C leaves time to abort uploads.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    app(prog_name="shardtool")
