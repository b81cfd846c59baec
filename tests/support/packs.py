"""Taking packs apart."""

import itertools


def documents_of(packs):
    """The ids of each document, with its mask or None."""
    return [
        (pack["input_ids"][start:stop], pack["loss_mask"][start:stop] if "loss_mask" in pack else None)
        for pack in packs
        for start, stop in itertools.pairwise(itertools.accumulate(pack["seq_lengths"], initial=0))
    ]
