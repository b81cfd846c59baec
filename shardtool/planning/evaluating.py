"""Applying a plan's expressions to the datasets and shards that have not met them yet."""

import contextlib
import copy
import dataclasses
import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
from msgspec.structs import replace

from shardtool.core.errors import BadInput, UsageError
from shardtool.core.samples import TOKENS
from shardtool.documents.codec import Part
from shardtool.documents.dataset import Dataset, Excluded, Selected
from shardtool.documents.manifest import Expressions, Numbering, Window
from shardtool.documents.parts import Parts, PartWriter
from shardtool.planning.choices import PlanChoices
from shardtool.planning.datasets import Inputs, LocatedDataset
from shardtool.planning.drafts import Draft

if TYPE_CHECKING:
    from shardtool.planning.selecting import Selector


def evaluated(draft: Draft, choices: PlanChoices, inputs: Inputs, ranks: int) -> Draft:
    """The expressions that were given apply to all datasets, and the earlier ones to whatever is new."""
    before = draft.base.sql
    draft = dataclasses.replace(draft, base=replace(draft.base, sql=choices.expressions(before)))
    if not (choices.sql or (before and (draft.added or draft.grown))):
        return draft
    if before and not (choices.sql or draft.added) and _new_shards_suffice(draft, before):
        # An expression may name a column that only other files have, and the types of those are then needed too.
        with contextlib.suppress(UsageError):
            return _of_new_shards(draft, before, choices, inputs)
    return _of_whole_datasets(draft, before or Expressions(), choices, inputs, ranks)


def _selector(draft: Draft, located: list[LocatedDataset], inputs: Inputs) -> "Selector":
    """It works on copies."""
    from shardtool.planning.selecting import Selector  # It loads DuckDB.

    base, where = draft.base, (draft.base.sql or Expressions()).where
    return Selector(list(map(copy.copy, located)), base.window, base.seed, draft.parts, inputs, where)


def _of_whole_datasets(draft: Draft, before: Expressions, choices: PlanChoices, inputs: Inputs, ranks: int) -> Draft:
    from shardtool.planning.bucketing import chosen_buckets

    base, everything, selector = draft.base, range(len(draft.located)), _selector(draft, draft.located, inputs)
    sql, new, buckets = base.sql or Expressions(), everything[0 if draft.grown else len(base.datasets) :], base.buckets
    for each in before.exclude if new else ():
        selector.exclude(each, everything)
    matches = selector.exclude(choices.sql["exclude"], everything) if choices.sql.get("exclude") else None
    if numbers := everything if choices.sql.keys() & {"where", "repeat", "balance_by"} else new:
        placed = base.datasets if base.budget or choices.budget.unit else None
        selector.select(sql, numbers, placed, is_weighted=draft.is_weighted(choices))
        if not any(not each.dataset.selection or each.dataset.selection.samples for each in selector.located):
            cause = " and ".join(f"{flag} {text!r:.200}" for flag, text in sql.selection.items()) or "--exclude"
            raise BadInput(f"No sample is left after {cause}. `shardtool inspect` shows the columns' values.")
    if TOKENS in choices.sql.get("length", ""):
        selector.refuse_padded_rows()
    if numbers or choices.sql.keys() - {"exclude"}:
        buckets = chosen_buckets(selector, sql, ranks, buckets)
    base, located, warnings = replace(base, buckets=buckets), selector.located, selector.warnings
    return dataclasses.replace(draft, base=base, located=located, warnings=warnings, exclude_matches=matches)


def _new_shards_suffice(draft: Draft, sql: Expressions) -> bool:
    """A balance depends on all samples, and a new annotation has new values for the old ones too."""
    from shardtool.planning.selecting import Values

    buckets = draft.base.buckets
    if sql.balance_by or (buckets and not Values.are_whole([name for name, _ in buckets.values])):
        return False
    return not any(draft.located[number].with_present_annotations().annotations for number in draft.grown)


def _of_new_shards(draft: Draft, sql: Expressions, choices: PlanChoices, inputs: Inputs) -> Draft:
    from shardtool.planning.bucketing import extended_buckets

    base, tails = draft.base, list(draft.located)
    for number in draft.grown:
        whole, known = draft.located[number], len(base.datasets[number].shards)
        tail = replace(whole.dataset, shards=whole.dataset.shards[known:], selection=None, excluded=None, kinds=None)
        tails[number] = LocatedDataset(tail, whole.root, whole.storage)
    selector, located = _selector(draft, tails, inputs), list(draft.located)
    for each in sql.exclude:
        selector.exclude(each, draft.grown)
    placed: list[Dataset] | None = [] if base.budget or choices.budget.unit else None
    selector.select(sql, draft.grown, placed, is_weighted=draft.is_weighted(choices))
    buckets = base.buckets and extended_buckets(selector, sql, draft.grown, base.buckets)
    for number in draft.grown:
        whole = located[number] = copy.copy(located[number])
        halves = base.datasets[number], selector.located[number].dataset
        whole.dataset = _with_parts_of(whole.dataset, halves, base.window, draft.parts)
    return dataclasses.replace(draft, base=replace(base, buckets=buckets), located=located, warnings=selector.warnings)


def _with_parts_of(whole: Dataset, halves: tuple[Dataset, Dataset], window: Window | None, parts: Parts) -> Dataset:
    """`halves` have its old shards and its new ones."""

    def pieces(half: Dataset, part: Part | None) -> Iterator[bytes]:
        return (parts.piece(part, shard) if part else b"" for shard in range(len(half.shards)))

    def joined(own: list[Part | None]) -> Part:
        return parts.finish(PartWriter(itertools.chain(*map(pieces, halves, own))))

    if any(half.selection for half in halves):
        both = [half.selection or _every_sample(half, window, parts) for half in halves]
        selection = Selected(
            samples=sum(each.samples for each in both),
            least=min((each.least for each in both if each.samples), default=0.0),
            most=max(each.most for each in both),
            has_fractions=any(each.has_fractions for each in both),
            entries=both[0].entries + both[1].entries,
            part=joined([each.part for each in both]),
        )
        whole = replace(whole, selection=selection)
    if lost := [half.excluded for half in halves if half.excluded]:
        excluded = Excluded(
            samples=sum(each.samples for each in lost),
            documents=sum(each.documents for each in lost),
            padding_id=lost[0].padding_id,
            part=joined([half.excluded.part if half.excluded else None for half in halves]),
        )
        whole = replace(whole, excluded=excluded)
    return replace(whole, kinds=joined([half.kinds for half in halves]) if halves[0].kinds else None)


def _every_sample(dataset: Dataset, window: Window | None, parts: Parts) -> Selected:
    counts = np.diff(Numbering(dataset, window).shard_starts()).tolist()
    part = parts.finish(PartWriter(np.packbits(np.ones(count, np.bool_)).tobytes() for count in counts))
    return Selected(samples=sum(counts), least=1.0, most=1.0, entries=counts, part=part)
