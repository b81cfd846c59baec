"""What can be checked of the operations that made a dataset. No function or tokenizer is run again."""

from collections.abc import Sequence
from fractions import Fraction

import numpy as np
import pyarrow as pa

from shardtool.core import arrays
from shardtool.core.errors import BadInput
from shardtool.core.permutation import Words, derive_key, hash_numbers
from shardtool.core.samples import INPUT_IDS, SEQ_LENGTHS, parse_json
from shardtool.documents.index import OperationRecord, Resharding
from shardtool.formats import Kind
from shardtool.formats.conversion import to_records
from shardtool.operations.splitting import Splitter, parse_fractions
from shardtool.sources.samples import Samples

ONLY_A_PART = "The samples of the source that are not in the split"
_FLAGS = {"map": "--map", "tokenize": "--tokenizer", "pack": "--pack"}


def operation_named(made: Resharding | None, name: str) -> OperationRecord | None:
    return next((operation for operation in made.steps if operation.name == name), None) if made else None


def rewriting_operations(made: Resharding | None) -> list[OperationRecord]:
    return [operation for operation in made.steps if operation.name in _FLAGS] if made else []


class _PositionSplitter(Splitter):
    """How release 0.2.0 split: by a sample's key or else its place, with the smallest split first."""

    def _order(self, name: str) -> tuple[int, Fraction, str]:
        return 0, self.fractions[name], name

    def hashes(self, samples: Samples) -> Words:
        if self.key_column:
            return super().hashes(samples)
        return hash_numbers(derive_key(self.seed, "split"), samples.origins)


def splitter_of(made: Resharding | None) -> tuple[Splitter | None, str]:
    """The splitter that made a dataset, if one did, and the name of the dataset's split."""
    if made is None or (operation := operation_named(made, "split")) is None:
        return None, ""
    settings, fractions = operation.settings, parse_fractions(operation.settings["fractions"])
    if "by" not in settings:
        return _PositionSplitter(fractions, made.seed, made.key_column or None), settings["name"]
    text_columns, depth = tuple(settings.get("text", "").split(",")), int(settings.get("depth", 0))
    return Splitter(fractions, made.seed, settings.get("column"), text_columns, depth), settings["name"]


def count_packed_tokens(batch: pa.RecordBatch, kind: Kind, length: int, name: str) -> int:
    """The tokens of the documents in some packs, each of which must be whole."""
    if kind == "table":
        offsets, items = arrays.list_items(batch[SEQ_LENGTHS])
        widths = np.diff(arrays.value_offsets(batch[INPUT_IDS]))
        filled = np.add.reduceat(arrays.to_numpy(items), offsets[:-1], dtype=np.int64)
    else:
        decode = parse_json if kind == "tar" else list
        pairs = [(decode(each[INPUT_IDS]), decode(each[SEQ_LENGTHS])) for each in to_records(batch, kind)]
        widths, filled = np.array([(len(ids), sum(lengths)) for ids, lengths in pairs]).T
    if (widths != length).any() or (filled > length).any():
        raise BadInput(f"{name} has a pack that is not {length:,} tokens long.")
    return int(filled.sum())


def unchecked_parts(made: Resharding | None) -> list[str]:
    notes = []
    if operations := rewriting_operations(made):
        flags = " or ".join(_FLAGS[operation.name] for operation in operations)
        packs = " The packs hold as many tokens as went into them." if operation_named(made, "pack") else ""
        notes.append(
            f"The contents of the samples, since verify does not run {flags} again. The source has as many samples "
            f"as went into the operations.{packs}"
        )
    if split := splitter_of(made)[1]:
        notes.append(f"{ONLY_A_PART} {split}.")
    return notes


def part_left_out(made: Sequence[Resharding], names: Sequence[str]) -> str | None:
    """A note on the part of the source that is in none of the splits, if --split left some out."""
    splitter = splitter_of(made[0])[0] if made else None
    rest = 1 - sum(splitter.fractions.get(name, 0) for name in names) if splitter else 0
    return f"The {float(rest):.1%} of the source that --split left out." if rest > 1e-9 else None
