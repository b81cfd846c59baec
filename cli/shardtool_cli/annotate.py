"""`shardtool annotate`"""

from typing import TYPE_CHECKING, Annotated

import typer

from shardtool.core.arguments import counted, format_size
from shardtool_cli import options
from shardtool_cli.output import Screen, quoted
from shardtool_cli.running import run

if TYPE_CHECKING:
    from shardtool import annotating

_COLUMNS_SHOWN = 20


def annotate(
    context: typer.Context,
    locations: Annotated[str, typer.Argument(metavar="DATASET", hidden=True)],
    join: Annotated[
        list[str] | None,
        typer.Option(metavar="TABLE", help="Take the columns of any source. Repeatable."),
    ] = None,
    on: Annotated[
        str | None, typer.Option(metavar="KEY[=THEIR_KEY],...", help="What matches a sample to its row of the table.")
    ] = None,
    map: Annotated[
        str | None, typer.Option(metavar="MODULE:FUNCTION", help="Compute a dict of new columns from each sample.")
    ] = None,
    measure: Annotated[
        bool, typer.Option("--measure", help="Add duration, width and height, and find damaged images.")
    ] = False,
    media_column: Annotated[
        str | None, typer.Option(metavar="COL", help="The column or field to measure, if there are several.")
    ] = None,
    columns: Annotated[
        str | None, typer.Option(metavar="NAME[=THEIR_NAME],...", help="Add only these columns, under these names.")
    ] = None,
    read_as: options.ReadAs = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace annotations of the same names.")] = False,
    accept: options.Accept = None,
    jobs: options.Jobs = None,
    memory: options.Memory = None,
    engine: options.Engine = "local",
    storage_option: options.StorageOption = None,
    csv_option: options.CsvOption = None,
    json: options.Json = False,
) -> None:
    """Add columns to a dataset, without rewriting a shard.

    DATASET is a folder that reshard wrote, or an index that inspect saved.

    \b
    Examples:
      shardtool annotate s3://b/even --join s3://b/scores.parquet --on __key__=id
      shardtool annotate ready --map quality:score
      shardtool annotate speech --measure
    """
    run(context, lambda screen, result: _render(screen, result, locations))


def _render(screen: Screen, result: "annotating.Annotated", dataset: str) -> None:
    screen.line(
        ("Already done: " if result.already_done else "Added ", "green"),
        f"{counted(len(result.columns), 'column')} ({format_size(result.bytes)}) beside "
        f"{counted(result.samples, 'sample')} in {counted(result.shards, 'shard')}.",
    )
    for name, kind in list(result.columns.items())[:_COLUMNS_SHOWN]:
        screen.line((f"  {name}: ", "bold"), kind, ", in place of the earlier one" * (name in result.replaced))
    screen.rest(len(result.columns), _COLUMNS_SHOWN, "columns")
    if result.missing:
        screen.line(f"Nulls stand in for the missing values of {counted(result.missing, 'sample')}.")
    if result.unused:
        screen.line(f"No sample has the key of {counted(result.unused, 'row')} of the table.")
    screen.line("Existing manifests read what they did before. A new plan delivers the new columns.")
    screen.next_command(f"shardtool plan {quoted(dataset)} -o annotated.json --nodes N --ranks-per-node R")
