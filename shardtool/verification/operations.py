"""What can be checked of the operations that made a dataset. No function or tokenizer is run again."""

from fractions import Fraction

import numpy as np

from shardtool.core import arrays
from shardtool.core.errors import BadInput
from shardtool.core.samples import INPUT_IDS, SEQ_LENGTHS, parse_json
from shardtool.documents.index import OperationRecord, Resharding
from shardtool.formats.conversion import to_records
from shardtool.operations.splitting import DROPPED, Splitter, parse_fractions
from shardtool.sources import keys
from shardtool.sources.samples import Samples

ONLY_A_PART = "The samples of the source that are not in the split"
_FLAGS = {"map": "--map", "tokenize": "--tokenizer", "pack": "--pack"}


def operation_named(made: Resharding, name: str) -> OperationRecord | None:
    return next((each for each in made.steps if each.name == name), None)


def rewriting_operations(made: Resharding) -> list[OperationRecord]:
    return [each for each in made.steps if each.name in _FLAGS]


def split_fractions(made: Resharding) -> dict[str, Fraction]:
    """Those of the splits that --split wrote along with this dataset."""
    split = operation_named(made, "split")
    fractions = parse_fractions(split.settings["fractions"]) if split else {}
    return {name: fraction for name, fraction in fractions.items() if name != DROPPED}


def of_own_split(made: Resharding, split: OperationRecord, samples: Samples) -> Samples:
    """Those of the source's samples that --split gave to this dataset."""
    settings, fractions = split.settings, parse_fractions(split.settings["fractions"])
    if "by" in settings:
        text_columns, depth = tuple(settings.get("text", "").split(",")), int(settings.get("depth", 0))
        splitter = Splitter(fractions, made.seed, settings.get("column"), text_columns, depth)
        return samples.take(np.flatnonzero(splitter.holds(settings["name"], splitter.hashes(samples))))
    from shardtool.legacy.splits import in_split

    column = made.key_column
    key_hashes = keys.hash_keys(keys.as_text(samples.column(column), column, samples.file)) if column else None
    return samples.take(np.flatnonzero(in_split(settings["name"], fractions, made.seed, samples.origins, key_hashes)))


def count_packed_tokens(packs: Samples, length: int) -> int:
    """The tokens of the documents in some packs, each of which must be whole."""
    batch, kind = packs.stored(packs.kind), packs.kind
    if kind == "table":
        offsets, items = arrays.list_items(batch[SEQ_LENGTHS])
        widths = np.diff(arrays.value_offsets(batch[INPUT_IDS]))
        filled = np.add.reduceat(arrays.to_numpy(items), offsets[:-1], dtype=np.int64)
    else:
        decode = parse_json if kind == "tar" else list
        pairs = [(decode(each[INPUT_IDS]), decode(each[SEQ_LENGTHS])) for each in to_records(batch, kind)]
        widths, filled = np.array([(len(ids), sum(lengths)) for ids, lengths in pairs]).T
    if (widths != length).any() or (filled > length).any():
        raise BadInput(f"{packs.file} has a pack that is not {length:,} tokens long.")
    return int(filled.sum())


def unchecked_parts(made: Resharding) -> list[str]:
    notes = []
    if operations := rewriting_operations(made):
        flags = " or ".join(_FLAGS[operation.name] for operation in operations)
        packs = " The packs hold as many tokens as went into them." if operation_named(made, "pack") else ""
        notes.append(
            f"The contents of the samples, since verify does not run {flags} again. The source has as many samples "
            f"as went into the operations.{packs}"
        )
    if split := operation_named(made, "split"):
        notes.append(f"{ONLY_A_PART} {split.settings['name']}.")
    return notes
