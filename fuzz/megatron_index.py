"""A Megatron index is refused, or gives every byte of its .bin once and in order."""

import struct

import numpy as np

from fuzz import tables

TOKENS = bytes(range(96))


def index_of(lengths, marks, code=8, width=2, modes=()):
    """Without `marks` it is fairseq's kind."""
    places = (np.cumsum([0, *lengths])[:-1] * width).astype("<i8")
    head = b"MMIDIDX\0\0" + struct.pack("<QBQ", 1, code, len(lengths))
    head += b"" if marks is None else struct.pack("<Q", len(marks))
    body = np.array(lengths, "<i4").tobytes() + places.tobytes() + np.array(marks or [], "<i8").tobytes()
    return head + body + bytes(modes)


def seeds():
    yield index_of([10, 0, 8, 30], [0, 2, 2, 4])
    yield index_of([10, 14], [0, 1, 2], code=4, width=4, modes=[0, 1])
    yield index_of([10, 14], [0], code=7, width=4)
    yield index_of([1] * 12, [0, 5], code=6, width=8)
    yield index_of([40, 8], None)


def check(data):
    with tables.written({"a.idx": data, "a.bin": TOKENS}) as entries:
        for file in tables.described("megatron", "a.idx", entries) or ():
            if (table := tables.read_or_none(file)) is not None:
                assert table["input_ids"].combine_chunks().flatten().to_numpy().tobytes() == TOKENS
