"""`shardtool inspect`"""

import itertools
from typing import TYPE_CHECKING, Annotated

import typer

from shardtool.core.arguments import counted, format_size
from shardtool.inspection import wording
from shardtool_cli import options
from shardtool_cli.output import Screen
from shardtool_cli.running import fail, run

if TYPE_CHECKING:
    from shardtool.inspection.results import Inspection, Staging, Steps, StepSample

_WIDTH = 80
_BAR = 36
_RANKS_SHOWN = 8
_RANKS_SAMPLED = 5
_PROBLEM_LINES = 18
_SPLITS_SHOWN = 8
_FIELD_CHARACTERS = 6 * _WIDTH
_STAGED_SHOWN = 12


def inspect(
    context: typer.Context,
    locations: Annotated[list[str], typer.Argument(metavar="SRC...", hidden=True)],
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
    result = run(context, render, strict=False)  # The report is printed even if --strict then fails.
    if strict and result.objection:
        fail(result.objection)


def render(screen: Screen, result: "Inspection") -> None:
    """The height of the report does not depend on the number of shards or ranks."""
    if result.staging:
        _staging(screen, result, result.staging)
    elif result.step_samples is None:
        _summary(screen, result)
        _shown(screen, result)
        screen.line()
        _problems(screen, result)
    else:
        if result.steps and result.step_batch_size != result.steps.batch_size:
            screen.line(f"This step is from before a change, when the batch size was {result.step_batch_size}.")
        _step_samples(screen, result.step_samples if result.shown is None else [])
        _shown(screen, result)
        screen.some(("Problem: ", "red"), [problem.message for problem in result.problems])
    if result.saved_index:
        screen.line(f"Saved the index as {result.saved_index}")
    if result.html:
        screen.line(f"Wrote the page {result.html}")
    if result.step_samples is None and (result.next_command or not result.staging):
        label = "Next, in Python" if result.cache_bytes and result.next_command else "Next"
        screen.next_command(
            result.next_command or "mend the problems above or pass the flags that they name, and inspect again", label
        )


def _summary(screen: Screen, result: "Inspection") -> None:
    files = "loose files" if result.format == "files" else counted(result.shards, f"{result.format} shard")
    screen.line(
        (f"{counted(result.samples, 'sample')} in {files}", "bold"),
        f", {format_size(result.bytes)}{wording.arrangement(result)}",
    )
    _reading(screen, result)
    _facts(screen, result)
    screen.operations(result.made_by)
    screen.mix(result.datasets, result.history)
    _histogram(screen, result)
    if result.steps:
        _steps(screen, result, result.steps)


def _shown(screen: Screen, result: "Inspection") -> None:
    for number, sample in enumerate(result.shown or ()):
        if number or result.step_samples is None:
            screen.line()
        screen.line((wording.origin(sample, result), "bold"))
        for name, text in sample.fields.items():
            screen.line((f"  {name}: ", "dim"), text)


def _problems(screen: Screen, result: "Inspection") -> None:
    # Long messages wrap, so they are counted by the lines that they take.
    heights = ((len(problem.message) + len(problem.remedy) + 10) // _WIDTH + 1 for problem in result.problems)
    shown = max(1, sum(total <= _PROBLEM_LINES for total in itertools.accumulate(heights)))
    for problem in result.problems[:shown]:
        label = ("Problem: ", "red") if problem.fatal else ("Note: ", "yellow")
        screen.line(label, problem.message, (f" {problem.remedy}", "dim"))
    screen.rest(len(result.problems), shown, "problems")
    if not result.problems:
        screen.line("No problems in the files.")


def _reading(screen: Screen, result: "Inspection") -> None:
    if result.read_as:
        screen.line(("Read as: ", "dim"), result.read_as)
    for name, split in itertools.islice(result.splits.items(), _SPLITS_SHOWN):
        hang = "; DDP would hang" if split.steps and split.steps.hangs else ""
        how = f" ({split.read_as})" if split.read_as else ""
        screen.line(
            (f"  {name}: ", "bold"),
            f"{counted(split.samples, 'sample')}, {format_size(split.bytes)}{how}",
            (hang, "red"),
        )
    screen.rest(len(result.splits), _SPLITS_SHOWN, "splits")


def _facts(screen: Screen, result: "Inspection") -> None:
    fields = []
    for name, field in result.fields.items():
        share = f" (in {field.samples:,})" if field.samples < result.samples else ""
        fields.append(f"{name}: {field.type}" if field.type else f"{name}{share}")
    # A type is shown whole or not at all.
    widths = itertools.accumulate(len(each) + 2 for each in fields)
    fitting = max(1, sum(width <= _FIELD_CHARACTERS for width in widths))
    more = f" and {len(fields) - fitting:,} more, which --json lists" if fitting < len(fields) else ""
    heading = "Columns" if any(field.type for field in result.fields.values()) else "Fields"
    facts = {
        heading: ", ".join(fields[:fitting]) + more,
        "Classes": f"{len(result.classes):,}" if result.classes else "",
        "Key digest": result.key_digest,
        "Left out by --skip-bad": f"{len(result.skipped):,}, listed in the index" if result.skipped else "",
        "Skipped": "; ".join(f"{kind}: {count:,}" for kind, count in result.ignored.items()),
        "Planned for": result.topology if result.kind == "manifest" else "",
        "Cache": f"{format_size(result.cache_bytes)} on each node, filled as it trains" if result.cache_bytes else "",
    }
    for label, text in facts.items():
        if text:
            screen.line((f"{label}: ", "dim"), text)


def _bar(screen: Screen, length: float, faint: bool = False) -> str:
    return (("█░" if screen.has_blocks else "#.")[faint]) * round(length)


def _histogram(screen: Screen, result: "Inspection") -> None:
    (title, held), bins = wording.sizes_title(result), result.shard_bytes.drawn
    screen.line()
    screen.line((title, "bold"), f" ({held} each)" if held else "")
    for each in bins:
        bar = _bar(screen, max(each.shards > 0, _BAR * each.shards / max(other.shards for other in bins)))
        limits = f"  {format_size(each.least):>8} - {format_size(each.most):>8}  "
        screen.line(limits, (bar, "blue"), f" {each.shards:,}" if each.shards else "")


def _steps(screen: Screen, result: "Inspection", steps: "Steps") -> None:
    per_rank = steps.per_rank
    fewest, most = min(per_rank), max(per_rank)
    subject, how = wording.steps_title(result, steps)
    ranks = list(range(len(per_rank)))
    if len(ranks) > _RANKS_SHOWN:
        ranks.sort(key=per_rank.__getitem__)
        ranks = [ranks[n * (len(ranks) - 1) // (_RANKS_SAMPLED - 1)] for n in range(_RANKS_SAMPLED)]
        how += f" ({_RANKS_SAMPLED} of {len(per_rank):,} ranks)"
    screen.line()
    screen.line((f"{subject} at batch size {steps.batch_size}", "bold"), f" {how}")
    # Any difference hangs the job, so it always gets at least one cell.
    reached = min(_BAR - steps.hangs, round(_BAR * fewest / max(1, most)))
    width = len(str(max(ranks)))
    for rank in ranks:
        beyond = max(per_rank[rank] > fewest, round(_BAR * per_rank[rank] / max(1, most)) - reached)
        mark = ("┃" if screen.has_blocks else "|") if steps.hangs else ""
        bars = (_bar(screen, reached), "green"), (mark, "bold red"), (_bar(screen, beyond, faint=True), "red")
        screen.line(f"  rank {rank:>{width}}  ", *bars, f" {per_rank[rank]:,}")
    verdict, reason = wording.verdict(steps)
    screen.line((verdict, "bold red" if steps.hangs else "bold green"), reason)


def _step_samples(screen: Screen, samples: "list[StepSample]") -> None:
    several = any(sample.dataset for sample in samples)
    for rank, own in itertools.groupby(samples, lambda sample: sample.rank):
        screen.line((f"rank {rank}", "bold"))
        for sample in own:
            dataset = f"dataset {sample.dataset}, " if several else ""
            screen.line(f"  {dataset}{sample.shard} row {sample.row}", (" (padding)" if sample.padding else "", "dim"))


def _staging(screen: Screen, result: "Inspection", staging: "Staging") -> None:
    held = f"{counted(len(staging.manifests), 'manifest')} and {counted(result.shards, 'shard')}"
    screen.line((f"A staging folder with {held}", "bold"), f", {format_size(result.bytes)}")
    for _, header, rows in (table for table in wording.staged(staging) if table.rows):
        screen.line()
        screen.table(header, rows[:_STAGED_SHOWN])
        screen.rest(len(rows), _STAGED_SHOWN)
    screen.line()
    screen.some(("Problem: ", "red"), [f"{each.message} {each.remedy}" for each in result.problems])
    in_use = format_size(staging.in_use_bytes)
    screen.line(f"Running jobs have {in_use} in use." if staging.in_use_bytes else "No running job uses its shards.")
    screen.line(wording.freeing(staging))
