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
    from shardtool.inspection.results import FoundSample, Inspection, Staging, Steps, StepSample

_WIDTH = 80
_BAR = 36
_RANKS_SHOWN = 8
_RANKS_SAMPLED = 5
_PROBLEM_LINES = 18
_SPLITS_SHOWN = 8
_FIELD_CHARACTERS = 6 * _WIDTH
_STAGED_SHOWN = 12
_FOUND_SHOWN = 100
_COUNTS_SHOWN = 10
_CLASSES_SHOWN = 5
_ANNOTATIONS_SHOWN = 12


def inspect(
    context: typer.Context,
    locations: Annotated[list[str], typer.Argument(metavar="SRC...", hidden=True)],
    nodes: options.Nodes = None,
    ranks_per_node: options.RanksPerNode = None,
    world_size: options.WorldSize = None,
    batch_size: Annotated[int | None, typer.Option(metavar="B", help="Samples a step on each rank.")] = None,
    batch_budget: Annotated[
        float | None, typer.Option(metavar="N", help="A Reader's batch_budget, for a manifest with --length.")
    ] = None,
    read_as: options.ReadAs = None,
    embed: options.Embed = None,
    classes: options.Classes = None,
    counts: options.Counts = None,
    full: Annotated[bool, typer.Option("--full", help="Read every file whole, and estimate nothing.")] = False,
    save_index: Annotated[
        str | None, typer.Option(metavar="FILE", help="Keep counts and hashes for `plan`. Rereads only changes.")
    ] = None,
    strict: Annotated[bool, typer.Option("--strict", help="Read all; exit 1 on a problem or a hang.")] = False,
    epoch: Annotated[int | None, typer.Option(metavar="E", help="The epoch of --step or --find. Default: 0.")] = None,
    step: Annotated[int | None, typer.Option(metavar="K", help="List the samples of this step of a manifest.")] = None,
    find: Annotated[str | None, typer.Option(metavar="SQL", help="List the steps that read such samples.")] = None,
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
    folder. Of many remote tars or JSON files it reads a few, and estimates the rest.

    \b
    Examples:
      shardtool inspect s3://b/raw --nodes 4 --ranks-per-node 8 --batch-size 32
      shardtool inspect raw --show 5 --html raw.html
      shardtool inspect manifest.json --batch-size 32 --epoch 2 --step 1500
      shardtool inspect manifest.json --batch-size 32 --find "id = 7"
    """
    # The report is printed even if --strict then fails.
    result = run(context, render, strict=False, full=full or strict)
    if strict and result.objection:
        fail(result.objection)


def render(screen: Screen, result: "Inspection") -> None:
    """The height of the report does not depend on the number of shards or ranks."""
    if result.staging:
        _staging(screen, result, result.staging)
    elif not result.is_traced:
        _summary(screen, result)
        _shown(screen, result)
        screen.line()
        _problems(screen, result)
    else:
        if result.found is not None:
            _found(screen, result, result.found)
        elif steps := result.steps:
            size, budget = result.step_batch_size, result.step_batch_budget
            if (size, budget) != (steps.batch_size, steps.batch_budget):
                then = f"the batch size was {size}" if not budget else f"the run had {wording.pace(size, budget)}"
                screen.line(f"This step is from before a change, when {then}.")
        _step_samples(screen, result, (result.step_samples or []) if result.shown is None else [])
        _shown(screen, result)
        if result.problems:
            _problems(screen, result)
    if result.saved_index:
        screen.line(f"Saved the index as {result.saved_index}")
    if result.html:
        screen.line(f"Wrote the page {result.html}")
    if not result.is_traced and (result.next_command or not result.staging):
        if result.advice:
            screen.line((result.advice, "dim"))
        if result.plan_command:
            screen.next_command(result.plan_command, "As they are")
        label = "Next, in Python" if result.cache_bytes and result.next_command else "Next"
        screen.next_command(
            result.next_command or "mend the problems above or pass the flags that they name, and inspect again", label
        )


def _summary(screen: Screen, result: "Inspection") -> None:
    files = "loose files" if result.format == "files" else counted(result.shards, f"{result.format} shard")
    screen.line(
        (f"{wording.samples(result).capitalize()} in {files}", "bold"),
        f", {format_size(result.bytes)}{wording.arrangement(result)}",
    )
    for label, text in wording.basis(result).items():
        screen.line((f"{label}: ", "yellow" if label == "Estimated" else "dim"), text)
    _reading(screen, result)
    _facts(screen, result)
    screen.operations(result.made_by)
    screen.mix(result)
    _annotations(screen, result)
    _histogram(screen, result)
    if result.steps:
        _steps(screen, result, result.steps)


def _shown(screen: Screen, result: "Inspection") -> None:
    for number, sample in enumerate(result.shown or ()):
        if number or result.step_samples is None:
            screen.line()
        screen.line((wording.origin(sample, result), "bold"))
        for name, text in wording.shown_fields(sample):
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
        screen.line(wording.no_problems(result))


def _reading(screen: Screen, result: "Inspection") -> None:
    if result.read_as:
        screen.line(("Read as: ", "dim"), result.read_as)
    for name, split in itertools.islice(result.splits.items(), _SPLITS_SHOWN):
        hang = f"; {wording.verdict(split, split.steps)[0]}" if split.steps and split.steps.hangs else ""
        how = f" ({split.read_as})" if split.read_as else ""
        screen.line(
            (f"  {name}: ", "bold"),
            f"{wording.samples(split)}, {format_size(split.bytes)}{how}",
            (hang, "red"),
        )
    screen.rest(len(result.splits), _SPLITS_SHOWN, "splits")


def _facts(screen: Screen, result: "Inspection") -> None:
    fields = []
    for name, field in result.fields.items():
        share = f" (in {wording.about(result, 'fields', field.samples)})" if field.samples < result.samples else ""
        fields.append(f"{name}: {field.type}" if field.type else f"{name}{share}")
    # A type is shown whole or not at all.
    widths = itertools.accumulate(len(each) + 2 for each in fields)
    fitting = max(1, sum(width <= _FIELD_CHARACTERS for width in widths))
    more = f" and {len(fields) - fitting:,} more, which --json lists" if fitting < len(fields) else ""
    heading = (
        "Columns"
        if any(field.type for name, field in result.fields.items() if name not in result.annotations)
        else "Fields"
    )
    facts = {
        heading: ", ".join(fields[:fitting]) + more,
        "Classes": f"{len(result.classes):,} ({wording.class_names(result.classes, _CLASSES_SHOWN)})"
        if result.classes
        else "",
        **{title: words for title, (words, _) in wording.class_samples(result, _COUNTS_SHOWN).items()},
        "Key digest": result.key_digest,
        "Left out by --skip-bad": f"{len(result.skipped):,}, listed in the index" if result.skipped else "",
        wording.marked(result, "ignored", "Skipped"): "; ".join(
            f"{kind}: {count:,}" for kind, count in result.ignored.items()
        ),
        "Planned for": result.topology if result.kind == "manifest" else "",
        "Cache": f"{format_size(result.cache_bytes)} on each node, filled as it trains" if result.cache_bytes else "",
    }
    for label, text in facts.items():
        if text:
            screen.line((f"{label}: ", "dim"), text)


def _bar(screen: Screen, length: float, faint: bool = False) -> str:
    return (("█░" if screen.has_blocks else "#.")[faint]) * round(length)


def _annotations(screen: Screen, result: "Inspection") -> None:
    if not (shown := list(result.annotations.items())[:_ANNOTATIONS_SHOWN]):
        return
    screen.line()
    screen.line(("Annotations", "bold"))
    levels, width = " ▁▂▃▄▅▆▇█" if screen.has_blocks else " ..::||##", max(len(name) for name, _ in shown)
    for name, column in shown:
        if spread := column.spread:
            bars = "".join(levels[-(-8 * count // max(spread.counts))] for count in spread.counts)
            screen.line(f"  {name:{width}}  ", (f"{bars:12}", "blue"), f"  {wording.values(spread, result.samples)}")
        else:
            screen.line(f"  {name:{width}}  ", (column.type, "dim"))
    screen.rest(len(result.annotations), _ANNOTATIONS_SHOWN, "annotations")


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
    screen.line((f"{subject} at {wording.pace(steps.batch_size, steps.batch_budget)}", "bold"), f" {how}")
    # Any difference hangs the job, so it always gets at least one cell.
    reached = min(_BAR - steps.hangs, round(_BAR * fewest / max(1, most)))
    width = len(str(max(ranks)))
    for rank in ranks:
        beyond = max(per_rank[rank] > fewest, round(_BAR * per_rank[rank] / max(1, most)) - reached)
        mark = ("┃" if screen.has_blocks else "|") if steps.hangs else ""
        bars = (_bar(screen, reached), "green"), (mark, "bold red"), (_bar(screen, beyond, faint=True), "red")
        screen.line(f"  rank {rank:>{width}}  ", *bars, f" {per_rank[rank]:,}")
    verdict, reason = wording.verdict(result, steps)
    screen.line((verdict, "bold red" if steps.hangs else "bold green"), reason)


def _step_samples(screen: Screen, result: "Inspection", samples: "list[StepSample]") -> None:
    for rank, own in itertools.groupby(samples, lambda sample: sample.rank):
        screen.line((f"rank {rank}", "bold"))
        for sample in own:
            _traced(screen, result, "  ", sample)


def _found(screen: Screen, result: "Inspection", found: "list[FoundSample]") -> None:
    for sample in found[:_FOUND_SHOWN]:
        _traced(screen, result, f"step {sample.step}, rank {sample.rank}: ", sample)
    screen.rest(len(found), _FOUND_SHOWN)
    if not result.matches:
        screen.line(("Nothing matches.", "bold"))
        return
    matches = f"{result.matches:,} {'match' if result.matches == 1 else 'matches'}"
    unread = f" Never read in it: {result.unread:,}." if result.unread else ""
    screen.line((f"{matches}, read {counted(len(found), 'time')} in this epoch.", "bold"), unread)


def _traced(screen: Screen, result: "Inspection", label: str, sample: "StepSample") -> None:
    """A raw file is its own origin."""
    dataset = f"dataset {sample.dataset}, " if len(result.datasets) > 1 else ""
    notes = " (padding)" * sample.padding + " (origin unknown)" * (sample.origins is None)
    screen.line(f"{label}{dataset}{sample.shard} row {sample.row}", (notes, "dim"))
    for origin in sample.origins or ():
        if (origin.file, origin.row) != (sample.shard, sample.row):
            screen.line(f"    {wording.source(origin)}")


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
