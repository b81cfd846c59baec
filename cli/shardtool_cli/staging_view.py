"""The screen that `inspect` prints for a staging folder."""

from shardtool.core.arguments import counted, format_size
from shardtool.inspection import Inspection, Staging, wording
from shardtool_cli.output import Screen

_ROWS_SHOWN = 12


def render(screen: Screen, result: Inspection, staging: Staging) -> None:
    held = f"{counted(len(staging.manifests), 'manifest')} and {counted(result.shards, 'shard')}"
    screen.line((f"A staging folder with {held}", "bold"), f", {format_size(result.bytes)}")
    _table(screen, wording.MANIFEST_HEADER, list(map(wording.manifest_row, staging.manifests)))
    _table(screen, wording.CACHE_HEADER, list(map(wording.cache_row, staging.caches)))
    screen.line()
    screen.some(("Problem: ", "red"), [f"{each.message} {each.remedy}" for each in result.problems])
    in_use = format_size(staging.in_use_bytes)
    screen.line(f"Running jobs have {in_use} in use." if staging.in_use_bytes else "No running job uses its shards.")
    screen.line(wording.freeing(staging))


def _table(screen: Screen, header: list[str], rows: list[list[str]]) -> None:
    if rows:
        screen.line()
        screen.table(header, rows[:_ROWS_SHOWN])
    if len(rows) > _ROWS_SHOWN:
        screen.line((f"... and {len(rows) - _ROWS_SHOWN:,} more, which --json lists.", "dim"))
