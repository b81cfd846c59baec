"""The screen that `inspect` prints. Its height does not depend on the number of shards or ranks."""

import itertools

from shardtool.core.arguments import counted, format_size
from shardtool.inspection import Inspection, Steps, StepSample, wording
from shardtool_cli import mix_view, staging_view, steps_view
from shardtool_cli.output import Screen

_WIDTH = 80
_BAR = 36
_RANKS_SHOWN = 8
_RANKS_SAMPLED = 5
_PROBLEM_LINES = 18
_SPLITS_SHOWN = 8
_FIELD_CHARACTERS = 6 * _WIDTH


def render(screen: Screen, result: Inspection) -> None:
    if result.staging:
        staging_view.render(screen, result, result.staging)
    elif result.step_samples is None:
        _summary(screen, result)
        _shown(screen, result)
        screen.line()
        _problems(screen, result)
    else:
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


def _summary(screen: Screen, result: Inspection) -> None:
    files = "loose files" if result.format == "files" else counted(result.shards, f"{result.format} shard")
    screen.line(
        (f"{counted(result.samples, 'sample')} in {files}", "bold"),
        f", {format_size(result.bytes)}{wording.arrangement(result)}",
    )
    _reading(screen, result)
    _facts(screen, result)
    steps_view.render(screen, result.made_by)
    mix_view.render(screen, result.datasets, result.history)
    _histogram(screen, result)
    if result.steps:
        _steps(screen, result.steps, next(iter(result.splits), ""))


def _shown(screen: Screen, result: Inspection) -> None:
    for number, sample in enumerate(result.shown or ()):
        if number or result.step_samples is None:
            screen.line()
        screen.line((wording.origin(sample, result), "bold"))
        for name, text in sample.fields.items():
            screen.line((f"  {name}: ", "dim"), text)


def _problems(screen: Screen, result: Inspection) -> None:
    # Long messages wrap, so they are counted by the lines that they take.
    heights = ((len(problem.message) + len(problem.remedy) + 10) // _WIDTH + 1 for problem in result.problems)
    shown = max(1, sum(total <= _PROBLEM_LINES for total in itertools.accumulate(heights)))
    for problem in result.problems[:shown]:
        label = ("Problem: ", "red") if problem.fatal else ("Note: ", "yellow")
        screen.line(label, problem.message, (f" {problem.remedy}", "dim"))
    if len(result.problems) > shown:
        screen.line((f"... and {len(result.problems) - shown:,} more problems, which --json lists.", "dim"))
    if not result.problems:
        screen.line("No problems in the files.")


def _reading(screen: Screen, result: Inspection) -> None:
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
    if len(result.splits) > _SPLITS_SHOWN:
        screen.line((f"  ... and {len(result.splits) - _SPLITS_SHOWN:,} more splits, which --json lists.", "dim"))


def _facts(screen: Screen, result: Inspection) -> None:
    fields = []
    for name, field in result.fields.items():
        share = f" (in {field.samples:,})" if field.samples < result.samples else ""
        fields.append(f"{name}: {field.type}" if field.type else f"{name}{share}")
    # A type is shown whole or not at all.
    widths = itertools.accumulate(len(each) + 2 for each in fields)
    fitting = max(1, sum(width <= _FIELD_CHARACTERS for width in widths))
    more = f" and {len(fields) - fitting:,} more, which --json lists" if fitting < len(fields) else ""
    facts = {
        "Columns" if any(field.type for field in result.fields.values()) else "Fields": ", ".join(fields[:fitting])
        + more,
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


def _histogram(screen: Screen, result: Inspection) -> None:
    sizes, counts = result.shard_bytes, result.shard_samples
    spread = f"{counts.least:,}" if counts.least == counts.most else f"{counts.least:,} to {counts.most:,}"
    screen.line()
    if result.format == "files":
        screen.line(("Sample sizes", "bold"))
    else:
        screen.line(("Shard sizes", "bold"), f" ({spread} sample{'s' * (counts.most != 1)} each)")
    rows = [(each.least, each.most, each.shards) for each in sizes.histogram]
    if sizes.most <= 1.1 * sizes.least:  # bins this narrow would only show noise
        rows = [(sizes.least, sizes.most, result.shards)]
    for least, most, count in rows:
        bar = _bar(screen, max(count > 0, _BAR * count / max(row[2] for row in rows)))
        screen.line(
            f"  {format_size(least):>8} - {format_size(most):>8}  ", (bar, "blue"), f" {count:,}" if count else ""
        )


def _steps(screen: Screen, steps: Steps, split: str) -> None:
    per_rank = steps.per_rank
    fewest, most = min(per_rank), max(per_rank)
    how = "with a manifest" if steps.planned else "if whole files are dealt out"
    ranks = list(range(len(per_rank)))
    if len(ranks) > _RANKS_SHOWN:
        ranks.sort(key=per_rank.__getitem__)
        ranks = [ranks[n * (len(ranks) - 1) // (_RANKS_SAMPLED - 1)] for n in range(_RANKS_SAMPLED)]
        how += f" ({_RANKS_SAMPLED} of {len(per_rank):,} ranks)"
    screen.line()
    subject = f"Steps of {split}" if split else "Steps"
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


def _step_samples(screen: Screen, samples: list[StepSample]) -> None:
    several = any(sample.dataset for sample in samples)
    for rank, own in itertools.groupby(samples, lambda sample: sample.rank):
        screen.line((f"rank {rank}", "bold"))
        for sample in own:
            dataset = f"dataset {sample.dataset}, " if several else ""
            screen.line(f"  {dataset}{sample.shard} row {sample.row}", (" (padding)" if sample.padding else "", "dim"))
