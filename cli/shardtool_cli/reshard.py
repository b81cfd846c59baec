"""`shardtool reshard`"""

from typing import TYPE_CHECKING, Annotated

import typer

from shardtool.core.arguments import counted, format_size
from shardtool_cli import options
from shardtool_cli.output import Screen, quoted
from shardtool_cli.running import run

if TYPE_CHECKING:
    from shardtool.resharding import Resharded


def reshard(
    context: typer.Context,
    locations: Annotated[list[str], typer.Argument(metavar="SRC... DST", hidden=True)],
    nodes: options.Nodes = None,
    ranks_per_node: options.RanksPerNode = None,
    world_size: options.WorldSize = None,
    shards: Annotated[
        int | None, typer.Option(metavar="K", help="The number of shards: a multiple of the ranks.")
    ] = None,
    shard_size: Annotated[str | None, typer.Option(metavar="SIZE", help="Or their size. Default: 256MB.")] = None,
    seed: Annotated[int, typer.Option(metavar="SEED", help="Seeds the shuffle and the manifest.")] = 0,
    no_shuffle: Annotated[bool, typer.Option("--no-shuffle", help="Keep the order of the source.")] = False,
    format: Annotated[
        str | None, typer.Option(metavar="F", help="tar, parquet, arrow or jsonl. Default: the source's.")
    ] = None,
    align_by: Annotated[str | None, typer.Option(metavar="COL", help="Place each sample by this key alone.")] = None,
    only_keys: Annotated[str | None, typer.Option(metavar="FILE", help="Keep only these keys, one a line.")] = None,
    group_by: Annotated[str | None, typer.Option(metavar="COL", help="Keep rows that share a value together.")] = None,
    order_by: Annotated[str | None, typer.Option(metavar="COL", help="Sort the rows of each group.")] = None,
    read_as: options.ReadAs = None,
    embed: options.Embed = None,
    classes: options.Classes = None,
    split: Annotated[
        str | None,
        typer.Option(
            metavar="NAME=FRACTION,...",
            help="Write DST/NAME for each, as in train=0.99,val=0.01. The name _ drops a part.",
        ),
    ] = None,
    split_by: Annotated[
        str | None, typer.Option(metavar="COL", help="Keep samples that share a value in one split.")
    ] = None,
    map: Annotated[
        str | None,
        typer.Option(metavar="MODULE:FUNCTION", help="Turn each sample into a dict, a list of them or None."),
    ] = None,
    tokenizer: Annotated[
        str | None, typer.Option(metavar="NAME_OR_PATH", help="A Hugging Face tokenizer, to make input_ids.")
    ] = None,
    text_column: Annotated[
        str, typer.Option(metavar="COL", help="The text or chat to tokenize, or prompt,completion.")
    ] = "text",
    pack: Annotated[int | None, typer.Option(metavar="L", help="Pack the documents into rows of L tokens.")] = None,
    keep: Annotated[
        str | None, typer.Option(metavar="COL,...", help="Store these with each document's origin, as in id,json.url.")
    ] = None,
    rank_by: Annotated[
        str | None, typer.Option(metavar="COL", help="Give each sample to the rank that this names.")
    ] = None,
    dirichlet: Annotated[
        float | None, typer.Option(metavar="ALPHA", help="Share each value of --rank-by among the ranks.")
    ] = None,
    skip_bad: Annotated[
        bool, typer.Option("--skip-bad", help="Leave unreadable samples and files out, and list them.")
    ] = False,
    jobs: options.Jobs = None,
    memory: options.Memory = None,
    spill: Annotated[str | None, typer.Option(metavar="DIR", help="For temporary data. Default: DST/.spill.")] = None,
    engine: options.Engine = "local",
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace what an earlier reshard wrote to DST.")
    ] = False,
    accept: options.Accept = None,
    storage_option: options.StorageOption = None,
    csv_option: options.CsvOption = None,
    json: options.Json = False,
) -> None:
    """Rewrite a dataset as even, shuffled shards, with a manifest.

    SRC is a file, folder, glob, brace pattern or dataset, local or at a URL. DST is a new folder. Each split of
    the source becomes the dataset DST/NAME.

    \b
    Examples:
      shardtool reshard s3://b/raw s3://b/even --nodes 4 --ranks-per-node 8
      shardtool reshard raw ready --world-size 8 --map clean:keep_english \\
          --split train=0.99,val=0.01 --tokenizer gpt2 --pack 2048
    """
    context.params["shuffle"] = not context.params.pop("no_shuffle")
    run(context, lambda screen, result: _render(screen, result, locations[-1], shards))


def _render(screen: Screen, result: "Resharded", destination: str, shards: int | None) -> None:
    what = (
        f"{counted(result.samples, 'sample')} in {counted(result.shards, f'{result.format} shard')} "
        f"({format_size(result.bytes)})"
    )
    screen.line(
        ("Wrote " if result.rounds else "Already done: ", "green"), f"{what}, for {counted(result.world_size, 'rank')}."
    )
    screen.splits(result.splits)
    screen.operations(result.steps)
    for way in result.tokenized:
        screen.line(f"Encoded {counted(way.documents, 'document')} with {way.library}: {way.reason}.")
    if result.rounds and result.reused_shards:
        screen.line(f"Kept {counted(result.reused_shards, 'shard')} from an earlier run.")
    for name, each in (result.splits or {"": result}).items():
        whose = (name and f"{name}: ", "bold")
        if shards and each.shards < shards:
            screen.line(whose, f"There is too little for {shards:,} shards, since none may be empty.")
        if each.remainder_advice:
            screen.line(whose, each.remainder_advice)
        if each.key_digest:
            screen.line(f"Key digest{name and ' of '}{name}: {each.key_digest}")
    if result.dropped_annotations:
        screen.line(f"The old dataset's annotations went with it: {', '.join(result.dropped_annotations)}.")
    if result.renamed_keys:
        screen.line(f"Renamed {counted(result.renamed_keys, 'key')} that collided within a shard.")
    for kind, count in result.ignored.items():
        screen.line(f"Skipped {kind}: {count:,}")
    left_out = [
        f"{each.file}, {each.place}: {each.reason}" if each.place else f"{each.file}: {each.reason}"
        for each in result.skipped
    ]
    screen.some(("Left out ", "yellow"), left_out)
    label = "Next, on each node" if result.nodes > 1 else "Next"
    screen.next_command(
        f"shardtool stage {quoted(destination, *list(result.splits)[:1], 'manifest.json')} --to DIR", label
    )
