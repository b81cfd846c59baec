"""One reading of an input, from claiming its outputs to cleaning up after them."""

import dataclasses
import os
from collections.abc import Sequence

from shardtool.core.errors import BadInput, UsageError
from shardtool.documents.codec import fingerprint
from shardtool.formats import KINDS
from shardtool.formats.records import Misfit
from shardtool.resharding.claim import Claim
from shardtool.resharding.inputs import Input
from shardtool.resharding.options import TooFew
from shardtool.resharding.passes import DatasetBuilder, Outcome
from shardtool.resharding.scatter import SpilledInput, scatter
from shardtool.resharding.spill import SpillLost
from shardtool.resharding.work import Output, Work

_NEEDS_A_TABLE = fingerprint("table")  # names a receipt, so that a rerun does not try the source's format again


def run(source: Input, work: Work, outputs: Sequence[Output]) -> dict[str, Outcome]:
    """The outcome of each output, by its split."""
    claims: dict[str, Claim] = {}
    outcomes: dict[str, Outcome] = {}

    def pending() -> list[Output]:
        return [each for each in outputs if each.split in claims and each.split not in outcomes]

    def finish(output: Output, outcome: Outcome) -> None:
        claims[output.split].check()  # A successor may have removed the index, and needs the receipts.
        outcomes[output.split] = outcome
        output.destination.clean_up(output.job)

    def attempt() -> None:
        for each in pending():
            if not each.spill.is_remote:
                os.makedirs(each.spill.folder, exist_ok=True)
        spilled = _scatter_in_a_fitting_format(source, work, pending())
        # Only now is an iterable known. Another run may also have finished here since the first look.
        jobs = {
            each.split: fingerprint([each.job, spilled.content]) if spilled.content else each.job for each in outputs
        }
        for each in pending():
            if index := each.destination.examine(jobs[each.split], each.job, restarted=False):
                finish(each, Outcome(index, spilled.findings, reused_shards=len(index.dataset.shards)))
        passes = {each.split: DatasetBuilder(source, spilled, work, each) for each in pending()}
        _prepare_all(passes, work, pending())
        for each in pending():
            finish(each, passes[each.split].write(dataclasses.replace(claims[each.split], job=jobs[each.split])))

    try:
        for each in outputs:
            claims[each.split] = each.destination.claim(each.job)
        try:
            attempt()
        except SpillLost:
            for each in pending():
                claims[each.split].check()
                each.destination.remove_work_in(each.spill.folder)
            if not source.identity:
                raise
            attempt()
    except BaseException as error:
        # A rerun draws an iterable's samples again, so its spill is of use only if it spares the steps.
        discard_work = isinstance(error, BadInput | UsageError) or not (source.identity or work.recipe.steps)
        for each in pending():
            each.destination.abandon(claims[each.split], discard_work=discard_work)
        raise
    return outcomes


def _scatter_in_a_fitting_format(source: Input, work: Work, outputs: list[Output]) -> SpilledInput:
    """Whether the results of --map fit the source's format shows only as they come."""
    if work.options.format:
        return scatter(source, work.options.format, work, outputs)
    is_table = KINDS[source.usual_format] == "table"
    if is_table or not (work.recipe.makes_tokens or outputs[-1].spill.recall(_NEEDS_A_TABLE, bool)):
        try:
            return scatter(source, source.usual_format, work, outputs)
        except Misfit:
            outputs[-1].spill.record(_NEEDS_A_TABLE, True)
    return scatter(source, "parquet", work, outputs)


def _prepare_all(passes: dict[str, DatasetBuilder], work: Work, outputs: list[Output]) -> None:
    """No split is written while another would be refused."""
    refusals: dict[str, TooFew] = {}
    for split, each in passes.items():
        try:
            each.prepare()
        except TooFew as refusal:
            refusals[split] = refusal
    if not refusals:
        return
    first, splitter, options = next(iter(refusals.values())), work.recipe.splitter, work.options
    if splitter is None:
        raise first
    whole = sum(each.units for each in passes.values()) / sum(each.fraction for each in outputs)
    if not whole and work.recipe.steps:
        raise BadInput(first.fault, "Check what the steps leave of the source, or give the splits larger fractions.")
    whole = whole or max(each.rows_read for each in passes.values())
    if fractions := splitter.advice(list(refusals), options.shards or options.topology.world_size, float(whole)):
        raise BadInput(first.fault, f"Pass --split {fractions}.")
    raise BadInput(first.fault, "The source is too small for these splits. Ask for fewer ranks or shards.")
