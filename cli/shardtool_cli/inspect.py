"""`shardtool inspect`"""

from typing import TYPE_CHECKING, Annotated

import typer

import shardtool
from shardtool_cli import options
from shardtool_cli.running import fail, run

if TYPE_CHECKING:
    from shardtool.inspection import Inspection
    from shardtool_cli.output import Screen


def inspect(
    sources: Annotated[list[str], typer.Argument(metavar="SRC...", hidden=True)],
    nodes: options.Nodes = None,
    ranks_per_node: options.RanksPerNode = None,
    world_size: options.WorldSize = None,
    batch_size: Annotated[int | None, typer.Option(metavar="B", help="Samples a step on each rank.")] = None,
    read_as: options.ReadAs = None,
    embed: options.Embed = None,
    classes: options.Classes = None,
    save_index: Annotated[
        str | None, typer.Option(metavar="FILE", help="Keep the counts and hashes, for `plan`.")
    ] = None,
    strict: Annotated[bool, typer.Option("--strict", help="Exit 1 on any problem or unequal steps.")] = False,
    epoch: Annotated[int | None, typer.Option(metavar="E", help="The epoch of --step. Default: 0.")] = None,
    step: Annotated[int | None, typer.Option(metavar="K", help="List the samples of this step of a manifest.")] = None,
    show: Annotated[int | None, typer.Option(metavar="N", help="Print this many samples, shortened.")] = None,
    html: Annotated[str | None, typer.Option(metavar="FILE", help="Write a page with charts and samples.")] = None,
    jobs: options.Jobs = None,
    engine: options.Engine = "local",
    accept: options.Accept = None,
    storage_option: options.StorageOption = None,
    csv_option: options.CsvOption = None,
    json: options.Json = False,
) -> None:
    """Describe data, list its problems and predict a DDP hang.

    SRC is a file, folder, glob, brace pattern, dataset, saved index or manifest, local or at a URL, or a staging
    folder.

    \b
    Examples:
      shardtool inspect s3://b/raw --nodes 4 --ranks-per-node 8 --batch-size 32
      shardtool inspect raw --show 5 --html raw.html
      shardtool inspect manifest.json --batch-size 32 --epoch 2 --step 1500
    """
    result = run(
        lambda progress: shardtool.inspect(
            *sources,
            nodes=nodes,
            ranks_per_node=ranks_per_node,
            world_size=world_size,
            batch_size=batch_size,
            read_as=read_as,
            embed=embed,
            classes=classes,
            save_index=save_index,
            epoch=epoch,
            step=step,
            show=show,
            html=html,
            jobs=jobs,
            engine=engine,
            accept=accept,
            storage_options=options.storage_options(storage_option),
            csv_options=options.pairs("--csv-option", csv_option),
            progress=progress,
        ),
        _render,
        json,
    )
    if strict and result.objection:
        fail(result.objection)


def _render(screen: "Screen", result: "Inspection") -> None:
    from shardtool_cli.inspection_view import render

    render(screen, result)
