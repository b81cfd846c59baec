"""`shardtool plan`"""

from typing import TYPE_CHECKING, Annotated

import typer

from shardtool.core.arguments import counted, format_size
from shardtool_cli import options
from shardtool_cli.output import Screen, quoted
from shardtool_cli.running import run

if TYPE_CHECKING:
    from shardtool.planning import Planned

_NODES_SHOWN = 12


def plan(
    context: typer.Context,
    output: Annotated[str, typer.Option("-o", "--output", metavar="FILE", help="The manifest to write.")],
    locations: Annotated[list[str] | None, typer.Argument(metavar="DATASET...", hidden=True)] = None,
    nodes: options.Nodes = None,
    ranks_per_node: options.RanksPerNode = None,
    world_size: options.WorldSize = None,
    seed: Annotated[
        int | None,
        typer.Option(metavar="SEED", help="Seeds the dealing and every epoch. Default: 0, or the aligned data's."),
    ] = None,
    disk: Annotated[str | None, typer.Option(metavar="SIZE", help="Refuse a plan that needs more on any node.")] = None,
    cache: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Hold at most this on a node, and fetch during training.")
    ] = None,
    columns: Annotated[str | None, typer.Option(metavar="A,B", help="Stage only these columns or fields.")] = None,
    weights: Annotated[
        str | None,
        typer.Option(metavar="NAME=W,...", help="Mix the datasets so, by name or in order. With --from, 0 pauses one."),
    ] = None,
    tokens: Annotated[
        str | None, typer.Option(metavar="N", help="Make the run one epoch of N tokens, such as 300B.")
    ] = None,
    samples: Annotated[str | None, typer.Option(metavar="N", help="Make the run one epoch of N samples.")] = None,
    phase: Annotated[
        list[str] | None, typer.Option(metavar="AT:NAME=W,...", help="The mix from AT on, such as 90%. Repeatable.")
    ] = None,
    max_passes: Annotated[
        str | None, typer.Option(metavar="NAME=N,...", help="Refuse a run that reads a dataset more often.")
    ] = None,
    pin: Annotated[
        list[str] | None, typer.Option(metavar="GLOB=RANK", help="Send matching shards to a rank. Repeatable.")
    ] = None,
    window: Annotated[int | None, typer.Option(metavar="L", help="Make each sample L consecutive rows.")] = None,
    stride: Annotated[
        int | None, typer.Option(metavar="S", help="Rows from one window to the next. Default: 1.")
    ] = None,
    where: Annotated[str | None, typer.Option(metavar="SQL", help="Keep only the samples that match.")] = None,
    repeat: Annotated[
        str | None, typer.Option(metavar="SQL", help="How often to read each sample in a pass. It may be a fraction.")
    ] = None,
    balance_by: Annotated[
        str | None, typer.Option(metavar="SQL", help="Make every value equally frequent, in an epoch as long.")
    ] = None,
    exclude: Annotated[
        str | None, typer.Option(metavar="SQL", help="Take samples or packed documents out, and move no others.")
    ] = None,
    length: Annotated[
        str | None, typer.Option(metavar="SQL", help="Put samples of similar length in a batch, such as __tokens__.")
    ] = None,
    bucket_by: Annotated[str | None, typer.Option(metavar="SQL", help="Make every batch hold one value.")] = None,
    previous: Annotated[
        str | None, typer.Option("--from", metavar="OLD", help="Change the nodes or the mix of this manifest.")
    ] = None,
    add: Annotated[
        list[str] | None, typer.Option(metavar="DATASET", help="A further dataset for OLD. Repeatable.")
    ] = None,
    refresh: Annotated[
        bool, typer.Option("--refresh", help="Take in the files that have appeared in OLD's datasets.")
    ] = False,
    lost: Annotated[
        list[int] | None, typer.Option(metavar="NODE", help="A node of OLD that is gone. Repeatable.")
    ] = None,
    resume: Annotated[
        str | None,
        typer.Option(metavar="STATE", help="Carry on from this state: a JSON file, or a checkpoint's folder."),
    ] = None,
    skip_steps: Annotated[
        int | None, typer.Option(metavar="N", help="Leave out the N steps after STATE, as for a loss spike.")
    ] = None,
    counts: options.Counts = None,
    jobs: options.Jobs = None,
    engine: options.Engine = "local",
    accept: options.Accept = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace another manifest at -o.")] = False,
    storage_option: options.StorageOption = None,
    csv_option: options.CsvOption = None,
    json: options.Json = False,
) -> None:
    """Write a manifest that assigns datasets to nodes.

    DATASET is a resharded dataset, a saved index, or a folder or pattern of shards.

    \b
    Examples:
      shardtool plan s3://b/even -o plan.json --nodes 8 --ranks-per-node 4
      shardtool plan photos -o good.json --nodes 2 --where "score > 0.3"
      shardtool plan web math -o run.json --nodes 8 --tokens 300B \\
          --phase 0:web=1 --phase 90%:web=0.6,math=0.4 --max-passes math=4
      shardtool plan --from plan.json -o new.json --nodes 7 --ranks-per-node 4 \\
          --lost 2 --resume state.json
      shardtool plan --from mix.json -o anneal.json --resume state.json \\
          --add s3://b/math --weights 0.5,0.2,0.3
      shardtool plan --from plan.json -o plan.json --refresh --resume state.json
    """
    run(context, lambda screen, result: _render(screen, result, output))


def _render(screen: Screen, result: "Planned", output: str) -> None:
    ranks = f"{counted(result.world_size, 'rank')} on {counted(len(result.nodes), 'node')}"
    screen.line(
        ("Planned ", "green"), f"{counted(result.samples, 'sample')} in {counted(result.shards, 'shard')} for {ranks}."
    )
    for grown in result.refreshed:
        if grown.shards:
            screen.line(
                f"{grown.name} has {counted(grown.shards, 'new shard')}, with {counted(grown.samples, 'sample')}."
            )
        elif grown.is_indexed:
            screen.line(f"The index of {grown.name} has no new files. If some have appeared, save it again first.")
        else:
            screen.line(f"{grown.name} has no new files.")
    nodes = result.nodes[:_NODES_SHOWN]
    counts = {"node": "node", "ranks": "ranks", "samples": "samples", "shards": "shards"}
    sizes = {"to fetch": "fetch_bytes", "on disk": "disk_bytes"}
    if result.cache_bytes:
        sizes = {
            "share": "fetch_bytes",
            "before step 0": "first_step_bytes",
            "kept": "kept_bytes",
            "each later epoch": "epoch_bytes",
        }
    columns = {label: [f"{getattr(node, name):,}" for node in nodes] for label, name in counts.items()}
    columns |= {label: [format_size(getattr(node, name)) for node in nodes] for label, name in sizes.items()}
    if result.moved_bytes is not None:
        columns["was node"] = ["new" if node.previous_node is None else str(node.previous_node) for node in nodes]
        columns["to move"] = [format_size(node.moved_bytes or 0) for node in nodes]
    screen.table(list(columns), list(zip(*columns.values(), strict=True)))
    if len(result.nodes) > _NODES_SHOWN:
        fullest = format_size(min(max(node.disk_bytes for node in result.nodes), result.cache_bytes or 2**62))
        more = len(result.nodes) - _NODES_SHOWN
        screen.line((f"... and {more:,} more, which --json lists. The fullest holds {fullest}.", "dim"))
    if result.unread_shards:
        tars = counted(result.unread_shards, "tar")
        screen.line(f"Published counts were used for {tars}. Each is checked when it is fetched.")
    screen.mix(result)
    if result.cache_bytes:
        blocks = " and ".join(f"{count:,}" for count in result.block_shards or ())
        screen.line(f"A node holds at most {format_size(result.cache_bytes)}. Shards in a block: {blocks}.")
    for each in result.wide_blocks:
        mixed = (
            "all of its shards"
            if each.shards == each.rank_shards
            else f"{each.shards:,} of its {each.rank_shards:,} shards"
        )
        screen.line(f"{each.name} was never shuffled, so a rank mixes {mixed} at a time.")
    if result.shared_bytes:
        screen.line(f"Some shards serve more than one node, so {format_size(result.shared_bytes)} is fetched twice.")
    if result.exclude_matches == 0:
        screen.line(("--exclude matches nothing.", "yellow"))
    for name in result.replaced_annotations:
        screen.line(f"`annotate` has replaced {name}. This plan chooses by the new values, and delivers them.")
    if result.remainder_advice:
        screen.line(result.remainder_advice)
    if result.short_groups:
        screen.line(f"Left out, as shorter than the window: {counted(result.short_groups, 'group')}.")
    if result.moved_bytes is not None:
        partitions = "recut or reordered" if result.cache_bytes else "recut"
        if result.kept_partitions:
            partitions = "kept, so old states still load" if result.keeps_order else "kept, in a new order"
        elif result.history and any(change.startswith(("added", "took in")) for change in result.history[-1].changes):
            partitions = "extended"
        screen.line(f"The partitions are {partitions}. To move: {format_size(result.moved_bytes)}.")
    if result.skipped_steps:
        screen.line(f"The run leaves out {counted(result.skipped_steps, 'step')} after that state.")
    elif result.keeps_order is False and result.remaining_samples is None:
        screen.line("Without --resume, every dataset starts again, and no old state loads.")
    if result.key_digest:
        screen.line(f"Key digest: {result.key_digest}")
    if result.remaining_samples is not None:
        screen.line(f"The interrupted epoch has {counted(result.remaining_samples, 'sample')} left.")
    if not result.cache_bytes:
        label = "Next, on each node" if len(result.nodes) > 1 else "Next"
        screen.next_command(f"shardtool stage {quoted(output)} --to DIR", label)
    if result.cache_bytes or (result.buckets and result.buckets.lengths):
        screen.next_reader(output, "DIR", result.buckets, "Next" if result.cache_bytes else "Then")
