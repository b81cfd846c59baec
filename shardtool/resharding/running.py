"""Writing the datasets of one command, from claiming their folders to cleaning up after them."""

import dataclasses
import functools
import itertools
import os
from collections.abc import Sequence

from shardtool.core.errors import BadInput, UsageError
from shardtool.documents.codec import fingerprint
from shardtool.formats import KINDS
from shardtool.formats.records import Misfit
from shardtool.operations.fast_encoding import IdsDiffer
from shardtool.operations.recipe import Recipe
from shardtool.resharding.building import DatasetBuilder, EmptySplit, Output
from shardtool.resharding.destination import Destination
from shardtool.resharding.publication import Claim
from shardtool.resharding.results import Resharded
from shardtool.resharding.scatter import Scattered, scatter
from shardtool.resharding.spill import SpillLost
from shardtool.resharding.work import Work

_NEEDS_A_TABLE = fingerprint("table")  # names a receipt, so that a rerun does not try the source's format again


class Execution:
    def __init__(self, outputs: Sequence[Output], leftovers: Sequence[Destination], work: Work) -> None:
        """`leftovers` are the splits of an earlier command that this one does not name."""
        self._outputs = outputs
        self._leftovers = leftovers
        self._work = work
        self._claims: dict[str, Claim] = {}
        self._results: dict[str, Resharded] = {}

    def results(self) -> dict[str, Resharded]:
        """By the name of each output."""
        has_files = bool(self._outputs[0].source.identity)
        try:
            for each in self._outputs:
                each.destination.forget_doubtful_work(each.job)
            for each in self._outputs:
                self._claims[each.name] = each.destination.claim(each.job)
            try:
                self._attempt()
            except SpillLost:
                for each in self._pending():
                    self._claims[each.name].check()
                    each.destination.remove_work_in(each.spill.folder)
                if not has_files:
                    raise
                self._attempt()
        except BaseException as error:
            # A rerun draws an iterable's samples again, so its spill is of use only if it spares the operations.
            discard_work = isinstance(error, BadInput | UsageError) or not (has_files or self._work.recipe.operations)
            for each in self._pending():
                each.destination.abandon(self._claims[each.name], discard_work=discard_work)
            raise
        return self._results

    def _pending(self) -> list[Output]:
        return [each for each in self._outputs if each.name in self._claims and each.name not in self._results]

    def _attempt(self) -> None:
        """Each loop ends for all splits before the next begins, so a new split never opens beside an old one."""
        try:
            builders = self._builders()
        except IdsDiffer as difference:  # No shard is written before every source has been read.
            if not self._outputs[0].source.identity:  # An iterable may not give its samples twice.
                raise
            self._work = dataclasses.replace(self._work, recipe=self._work.recipe.without_gigatoken(difference))
            builders = self._builders()
        publications = [builder.write() for builder in builders]
        for publication in publications:
            publication.withdraw_earlier()
        for each in self._leftovers:
            each.remove_dataset()
        results = [builder.publish(publication) for builder, publication in zip(builders, publications, strict=True)]
        for builder, result in zip(builders, results, strict=True):
            self._finish(builder.output, result)

    def _builders(self) -> list[DatasetBuilder]:
        by_source = itertools.groupby(self._pending(), lambda each: each.source)
        return [builder for _, outputs in by_source for builder in self._prepared(list(outputs))]

    def _prepared(self, outputs: list[Output]) -> list[DatasetBuilder]:
        """Read the one source of these outputs, and prepare those that are not yet finished."""
        for each in outputs:
            if not each.spill.is_remote:
                os.makedirs(each.spill.folder, exist_ok=True)
        scattered = _scatter_in_a_fitting_format(outputs, self._work)
        opened, builders = scattered.opened, []
        for each in outputs:
            # Only now is an iterable known. Another run may also have finished here since the first look.
            job = fingerprint([each.job, opened.content]) if opened.content else each.job
            if index := each.destination.examine(job, each.job, restarted=False):
                self._finish(each, each.finished_as(index, opened.findings.ignored))
            else:
                claim = dataclasses.replace(self._claims[each.name], job=job)
                builders.append(DatasetBuilder(each, claim, scattered, self._work))
        _prepare_all(builders, self._work.recipe)
        return builders

    def _finish(self, output: Output, result: Resharded) -> None:
        self._claims[output.name].check()  # A successor may have removed the index, and needs the receipts.
        self._results[output.name] = result
        output.destination.clean_up(output.job)


def _scatter_in_a_fitting_format(outputs: list[Output], work: Work) -> Scattered:
    """Whether the results of --map fit the source's format shows only as they come."""
    source, options, spill = outputs[-1].source, outputs[-1].options, outputs[-1].spill
    scatter_as = functools.partial(scatter, source, options, {each.split: each.spill for each in outputs}, work)
    if options.format:
        return scatter_as(options.format)
    makes_tokens = work.recipe.tokenize or work.recipe.pack
    if KINDS[source.usual_format] == "table" or not (makes_tokens or spill.recall(_NEEDS_A_TABLE, bool)):
        try:
            return scatter_as(source.usual_format)
        except Misfit:
            spill.record(_NEEDS_A_TABLE, True)
    return scatter_as("parquet")


def _prepare_all(builders: list[DatasetBuilder], recipe: Recipe) -> None:
    """No split is written while another would be refused, and the advice covers all that are empty."""
    refusals: dict[str, EmptySplit] = {}
    for each in builders:
        try:
            each.prepare()
        except EmptySplit as refusal:
            refusals[each.output.split] = refusal
    if not refusals:
        return
    first, splitter = next(iter(refusals.values())), recipe.splitter
    assert splitter
    whole = sum(each.units for each in builders) / sum(recipe.share(each.output.split) for each in builders)
    if not whole and recipe.operations:
        advice = "Check what the operations leave of the source, or give the splits larger fractions."
        raise BadInput(first.fault, advice)
    whole = whole or max(each.rows_read for each in builders)
    if fractions := splitter.advice(list(refusals), float(whole)):
        together = f"Samples with the same {splitter.key_column or splitter.settings['by']} share a split"
        raise BadInput(first.fault, f"{together}, unless --split-by names another column. Pass --split {fractions}.")
    raise BadInput(first.fault, "The source is too small for these splits. Ask for fewer, or try another --seed.")
