"""`shardtool stage`"""

from typing import TYPE_CHECKING, Annotated

import typer

from shardtool.core.arguments import counted, format_size
from shardtool_cli import options
from shardtool_cli.output import Screen
from shardtool_cli.running import run

if TYPE_CHECKING:
    from shardtool.staging import Staged


def stage(
    context: typer.Context,
    locations: Annotated[list[str], typer.Argument(metavar="MANIFEST...", hidden=True)],
    to: Annotated[str, typer.Option(metavar="DIR", help="A folder on this machine's own disk.")],
    node: options.Node = None,
    rank: Annotated[int | None, typer.Option(metavar="R", help="Stage the node of this data rank.")] = None,
    world_size: Annotated[int | None, typer.Option(metavar="W", help="The number of data ranks, with --rank.")] = None,
    jobs: Annotated[int | None, typer.Option(metavar="J", help="Requests at once. Default: 32.")] = None,
    link: Annotated[bool, typer.Option("--link", help="Use seekable local files where they are.")] = False,
    verify: Annotated[
        bool, typer.Option("--verify", help="Hash what is there, and fetch again what is damaged.")
    ] = False,
    prune: Annotated[
        bool, typer.Option("--prune", help="Remove staged files that these manifests don't need.")
    ] = False,
    drop_other_nodes: Annotated[
        bool, typer.Option("--drop-other-nodes", help="With --prune, also remove their other nodes' shares.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would be done.")] = False,
    accept: options.Accept = None,
    storage_option: options.StorageOption = None,
    json: options.Json = False,
) -> None:
    """Put this node's share on its disk, verified and seekable.

    MANIFEST is one that reshard or plan wrote. Several can share a folder.

    \b
    Example:
      shardtool stage s3://b/even/manifest.json --to /nvme/data
    """
    run(context, lambda screen, result: _render(screen, result, locations[0], to))


def _render(screen: Screen, result: "Staged", manifest: str, folder: str) -> None:
    share = f"node {result.node}: {counted(result.shards, 'shard')}, {format_size(result.disk_bytes)} on disk"
    screen.some(("Damaged: ", "yellow"), result.damaged)
    if result.pruned_files:
        verb = "Would prune" if result.dry_run else "Pruned"
        screen.line(f"{verb} {counted(result.pruned_files, 'file')} ({format_size(result.pruned_bytes)}).")
    if result.dry_run:
        screen.line(f"Would stage {share}, fetching {format_size(result.needed_bytes)}.")
        screen.next_command("the same command without --dry-run")
        return
    linked = f", linked {counted(result.linked_shards, 'shard')}" if result.linked_shards else ""
    screen.line(("Staged ", "green"), f"{share}. Fetched {format_size(result.fetched_bytes)}{linked}.")
    screen.next_reader(manifest, folder)
