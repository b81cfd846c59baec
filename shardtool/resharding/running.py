"""Writing the datasets of one command, from claiming their folders to cleaning up after them."""

import dataclasses
import os
from collections.abc import Sequence
from typing import NamedTuple

from shardtool.core.errors import BadInput, UsageError
from shardtool.documents.codec import fingerprint
from shardtool.formats import KINDS
from shardtool.formats.records import Misfit
from shardtool.resharding.claim import Claim
from shardtool.resharding.destination import Destination
from shardtool.resharding.inputs import Input
from shardtool.resharding.options import TooFew
from shardtool.resharding.passes import DatasetBuilder, Outcome
from shardtool.resharding.scatter import SpilledInput, scatter
from shardtool.resharding.spill import SpillLost
from shardtool.resharding.work import Output, Work

_NEEDS_A_TABLE = fingerprint("table")  # names a receipt, so that a rerun does not try the source's format again


class Reading(NamedTuple):
    """One pass over an input, and the datasets that it feeds."""

    source: Input
    work: Work
    outputs: Sequence[Output]


class Run:
    def __init__(self, readings: Sequence[Reading], leftovers: Sequence[Destination]) -> None:
        """`leftovers` are the splits of an earlier command that this one does not name."""
        self._readings = readings
        self._leftovers = leftovers
        self._outputs = [output for each in readings for output in each.outputs]
        self._claims: dict[str, Claim] = {}
        self._outcomes: dict[str, Outcome] = {}

    def outcomes(self) -> dict[str, Outcome]:
        """By the name of each output."""
        source, work, _ = self._readings[0]
        try:
            for each in self._outputs:
                each.destination.forget_doubtful_work(each.job)
            for each in self._outputs:
                self._claims[each.name] = each.destination.claim(each.job)
            try:
                self._attempt()
            except SpillLost:
                for each in self._pending(self._outputs):
                    self._claims[each.name].check()
                    each.destination.remove_work_in(each.spill.folder)
                if not source.identity:
                    raise
                self._attempt()
        except BaseException as error:
            # A rerun draws an iterable's samples again, so its spill is of use only if it spares the operations.
            discard_work = isinstance(error, BadInput | UsageError) or not (source.identity or work.recipe.operations)
            for each in self._pending(self._outputs):
                each.destination.abandon(self._claims[each.name], discard_work=discard_work)
            raise
        return self._outcomes

    def _pending(self, outputs: Sequence[Output]) -> list[Output]:
        return [each for each in outputs if each.name in self._claims and each.name not in self._outcomes]

    def _attempt(self) -> None:
        """Each phase ends for all splits before the next begins, so a new split never opens beside an old one."""
        prepared = [each for reading in self._readings for each in self._prepared(*reading)]
        written = {output.name: builder.write(claim) for output, builder, claim in prepared}
        for publication, _ in written.values():
            publication.withdraw_earlier()
        for each in self._leftovers:
            each.remove_dataset()
        for publication, _ in written.values():
            publication.publish()
        for output, _, _ in prepared:
            self._finish(output, written[output.name][1])

    def _prepared(
        self, source: Input, work: Work, outputs: Sequence[Output]
    ) -> list[tuple[Output, DatasetBuilder, Claim]]:
        if not (outputs := self._pending(outputs)):
            return []
        for each in outputs:
            if not each.spill.is_remote:
                os.makedirs(each.spill.folder, exist_ok=True)
        spilled = _scatter_in_a_fitting_format(source, work, outputs)
        prepared = []
        for each in outputs:
            # Only now is an iterable known. Another run may also have finished here since the first look.
            job = fingerprint([each.job, spilled.content]) if spilled.content else each.job
            if index := each.destination.examine(job, each.job, restarted=False):
                self._finish(each, Outcome(index, spilled.findings, reused_shards=len(index.dataset.shards)))
            else:
                claim = dataclasses.replace(self._claims[each.name], job=job)
                prepared.append((each, DatasetBuilder(source, spilled, work, each), claim))
        _prepare_all({each.split: builder for each, builder, _ in prepared}, work, self._pending(outputs))
        return prepared

    def _finish(self, output: Output, outcome: Outcome) -> None:
        self._claims[output.name].check()  # A successor may have removed the index, and needs the receipts.
        self._outcomes[output.name] = outcome
        output.destination.clean_up(output.job)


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
    if not whole and work.recipe.operations:
        raise BadInput(
            first.fault, "Check what the operations leave of the source, or give the splits larger fractions."
        )
    whole = whole or max(each.rows_read for each in passes.values())
    if fractions := splitter.advice(list(refusals), options.shards or options.topology.world_size, float(whole)):
        together = f"Samples with the same {splitter.key_column or splitter.settings['by']} share a split"
        raise BadInput(first.fault, f"{together}, unless --split-by names another column. Pass --split {fractions}.")
    raise BadInput(first.fault, "The source is too small for these splits. Ask for fewer ranks or shards.")
