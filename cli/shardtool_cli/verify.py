"""`shardtool verify`"""

from typing import TYPE_CHECKING, Annotated

import typer

from shardtool.core.arguments import counted
from shardtool_cli import options
from shardtool_cli.output import Screen, quoted
from shardtool_cli.running import fail, run

if TYPE_CHECKING:
    from shardtool.verification import Verified


def verify(
    context: typer.Context,
    locations: Annotated[str, typer.Argument(metavar="DATASET|MANIFEST", hidden=True)],
    against: Annotated[
        list[str] | None, typer.Option(metavar="SRC", help="Prove that it has each of these samples once. Repeatable.")
    ] = None,
    local: Annotated[
        str | None, typer.Option(metavar="DIR", help="Check the manifest's staged files in this folder.")
    ] = None,
    node: options.Node = None,
    jobs: options.Jobs = None,
    accept: options.Accept = None,
    storage_option: options.StorageOption = None,
    csv_option: options.CsvOption = None,
    json: options.Json = False,
) -> None:
    """Check sizes, hashes and counts, and prove that nothing was lost.

    \b
    Examples:
      shardtool verify s3://b/even --against s3://b/raw
      shardtool verify s3://b/even/manifest.json --local /nvme/data
    """
    result = run(context, lambda screen, result: _render(screen, result, locations, local))
    if result.problems:
        more = f" There are {len(result.problems):,} problems in all." if len(result.problems) > 1 else ""
        fail(result.problems[0].message + more)


def _render(screen: Screen, result: "Verified", target: str, local: str | None) -> None:
    if result.problems:
        screen.some(("Problem: ", "red"), [problem.message for problem in result.problems], most=100)
        return
    screen.line(("Verified ", "green"), f"{counted(result.samples, 'sample')} in {counted(result.shards, 'shard')}.")
    screen.splits(result.splits)
    if result.digest:
        skipped = (
            f", but for the {result.skipped:,} bad samples or files that the index lists" if result.skipped else ""
        )
        whose = "that the split takes from" if result.unchecked else "of"
        screen.line(f"Each sample {whose} the source is there exactly once{skipped} (digest {result.digest}).")
    screen.some(("Not checked: ", "yellow"), result.unchecked)
    if local is None:
        screen.next_command(f"shardtool stage {quoted(target, *list(result.splits)[:1])} --to DIR")
    else:
        screen.next_reader(target, local)
