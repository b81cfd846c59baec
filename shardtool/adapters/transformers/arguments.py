"""Where a Trainer's arguments and a Reader both have a say, making them agree or refusing them."""

import shlex
from typing import Any

from shardtool.core.errors import UsageError
from shardtool.core.samples import INPUT_IDS, Transform
from shardtool.documents.state import Remainder
from shardtool.reader.reader import Reader

_BY_LENGTH = "group_by_length", "batch_rebalance"


def with_remainder(reader: Reader, remainder: Remainder) -> Reader:
    if reader.remainder == remainder:
        return reader
    return reader.variant(batch_size=reader.batch_size, remainder=remainder, transform=reader.transform)


def preview(reader: Reader, args: Any, transform: Transform | None) -> Reader:
    """For a look at the data before Trainer has settled the remainder, or knows which processes are peers."""
    other = reader.variant(batch_size=reader.batch_size, remainder="pad", transform=transform)
    planned = reader.manifest.topology.world_size
    if reader.manifest.buckets and not reader.given.counts_ranks and args and args.world_size > planned:
        other.assume_rank(args.process_index * planned // args.world_size, planned)  # Buckets allow no other number.
    return other


def training_remainder(reader: Reader, args: Any) -> Remainder:
    if args.dataloader_drop_last:
        return "drop"
    if reader.remainder == "even" and (reader.batch_size == 1 or reader.manifest.buckets):
        try:
            len(reader)
        except UsageError:  # Some ranks have no sample for the last step. Masked, each is still trained on once.
            return "mask"
    return reader.remainder


def check_training_arguments(reader: Reader, args: Any) -> None:
    strategy, manifest = args.train_sampling_strategy, reader.manifest
    if strategy in _BY_LENGTH:
        if not (manifest.sql and manifest.sql.length):
            raise _no_lengths(reader, args)
    elif strategy != "random" and (strategy != "sequential" or reader.shuffle):
        raise UsageError(
            f"train_sampling_strategy is {strategy!r}, but the Reader decides the order. Leave it at its default. "
            "For the stored order, give the Reader shuffle=False."
        )
    if args.data_seed not in (None, manifest.seed):
        raise UsageError(
            f"data_seed is {args.data_seed}, but the manifest's seed, {manifest.seed}, decides the order. Leave "
            f"data_seed out, or read a manifest from `shardtool plan --seed {args.data_seed}`."
        )
    if args.accelerator_config.split_batches and args.world_size > 1:
        raise UsageError(
            "A Reader's batch_size is that of one rank, so its batches are not split. Leave split_batches out."
        )
    if args.dataloader_drop_last and manifest.buckets:
        raise UsageError(f"The buckets of {reader.name} leave no sample over. Leave dataloader_drop_last out.")


def _no_lengths(reader: Reader, args: Any) -> UsageError:
    batch = preview(reader, args, None).batch(0, 0)
    columns = batch if isinstance(batch, dict) else batch[0]
    usual = {args.length_column_name: args.length_column_name, INPUT_IDS: f"len({INPUT_IDS})", "duration": "duration"}
    length = next((sql for name, sql in usual.items() if name in columns), None)
    advice = "" if length else " SQL is a sample's length, such as 'len(text)', or duration after `annotate --measure`."
    return UsageError(
        f"train_sampling_strategy is {args.train_sampling_strategy!r}, but the Reader decides the order, and its "
        f"manifest has no lengths.{advice} Run this, and stage the result: shardtool plan --from {reader.name} "
        f"-o {reader.name} --length {shlex.quote(length or 'SQL')}"
    )


def check_batch_size(reader: Reader, batch_size: int, argument: str) -> None:
    """Under a budget the Reader alone decides, and Trainer's number is only for its own bookkeeping."""
    if batch_size != reader.batch_size and not reader.batch_budget:
        raise UsageError(
            f"{argument} gives a batch size of {batch_size} for each process, but the Reader's batch_size is "
            f"{reader.batch_size}. Make them equal."
        )
