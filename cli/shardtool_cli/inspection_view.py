"""The screen that `inspect` prints. Its height does not depend on the number of shards or ranks."""

import itertools

from shardtool.core.arguments import counted, format_size
from shardtool.inspection import Inspection, Steps, StepSample
from shardtool_cli import mix_view, steps_view
from shardtool_cli.output import Screen

_WIDTH = 80
_BAR = 36
_RANKS_SHOWN = 8
_RANKS_SAMPLED = 5
_PROBLEM_LINES = 18
_SPLITS_SHOWN = 8


def render(screen: Screen, result: Inspection) -> None:
    if result.step_samples is not None:
        _step_samples(screen, result.step_samples)
        return
    files = "loose files" if result.format == "files" else counted(result.shards, f"{result.format} shard")
    arrangement = {"source": "", "sequential": ", not shuffled"}.get(result.arrangement, f", {result.arrangement}")
    screen.line(
        (f"{counted(result.samples, 'sample')} in {files}", "bold"), f", {format_size(result.bytes)}{arrangement}"
    )
    _reading(screen, result)
    _facts(screen, result)
    steps_view.render(screen, result.made_by)
    mix_view.render(screen, result.datasets, result.history)
    _histogram(screen, result)
    if result.steps:
        _steps(screen, result.steps, next(iter(result.splits), ""))
    screen.line()
    # Long messages wrap, so they are counted by the lines that they take.
    heights = ((len(problem.message) + len(problem.remedy) + 10) // _WIDTH + 1 for problem in result.problems)
    shown = max(1, sum(total <= _PROBLEM_LINES for total in itertools.accumulate(heights)))
    for problem in result.problems[:shown]:
        label = ("Problem: ", "red") if problem.fatal else ("Warning: ", "yellow")
        screen.line(label, problem.message, (f" {problem.remedy}", "dim"))
    if len(result.problems) > shown:
        screen.line((f"... and {len(result.problems) - shown:,} more problems, which --json lists.", "dim"))
    if not result.problems:
        screen.line("No problems in the files.")
    if result.saved_index:
        screen.line(f"Saved the index as {result.saved_index}")
    screen.next_command(result.next_command or "mend the problems above, and inspect again")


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
        share = f" (in {field.samples:,})" if field.samples < result.samples and not field.type else ""
        fields.append(f"{name}{field.type and ': '}{field.type:.30}{share}")
    fitting = sum(width <= 2 * _WIDTH - 30 for width in itertools.accumulate(len(each) + 2 for each in fields))
    more = f" and {len(fields) - fitting:,} more" if fitting < len(fields) else ""
    facts = {
        "Columns" if any(field.type for field in result.fields.values()) else "Fields": ", ".join(fields[:fitting])
        + more,
        "Classes": f"{len(result.classes):,}" if result.classes else "",
        "Key digest": result.key_digest,
        "Left out by --skip-bad": f"{len(result.skipped):,}, listed in the index" if result.skipped else "",
        "Skipped": "; ".join(f"{kind}: {count:,}" for kind, count in result.ignored.items()),
        "Planned for": result.topology if result.kind == "manifest" else "",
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
    screen.line(("Shard sizes", "bold"), f" ({spread} samples each)")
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
    screen.line((f"Steps{split and ' of '}{split} at batch size {steps.batch_size}", "bold"), f" {how}")
    # Any difference hangs the job, so it always gets at least one cell.
    reached = min(_BAR - steps.hangs, round(_BAR * fewest / max(1, most)))
    width = len(str(max(ranks)))
    for rank in ranks:
        beyond = max(per_rank[rank] > fewest, round(_BAR * per_rank[rank] / max(1, most)) - reached)
        mark = ("┃" if screen.has_blocks else "|") if steps.hangs else ""
        bars = (_bar(screen, reached), "green"), (mark, "bold red"), (_bar(screen, beyond, faint=True), "red")
        screen.line(f"  rank {rank:>{width}}  ", *bars, f" {per_rank[rank]:,}")
    if steps.hangs:
        first = per_rank.index(fewest)
        screen.line(
            ("DDP would hang", "bold red"),
            f" after step {fewest:,}: rank {first} runs out, and others have up to {most:,}.",
        )
    else:
        padding = f", with {counted(steps.padding, 'sample')} of padding" if steps.padding else ""
        screen.line(("No hang", "bold green"), f": every rank takes {counted(most, 'step')}{padding}.")


def _step_samples(screen: Screen, samples: list[StepSample]) -> None:
    several = any(sample.dataset for sample in samples)
    for rank, own in itertools.groupby(samples, lambda sample: sample.rank):
        screen.line((f"rank {rank}", "bold"))
        for sample in own:
            dataset = f"dataset {sample.dataset}, " if several else ""
            screen.line(f"  {dataset}{sample.shard} row {sample.row}", (" (padding)" * sample.padding, "dim"))
