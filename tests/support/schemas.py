"""Tables of random Arrow schemas."""

import datetime
import decimal
import random

import pyarrow as pa

ROWS = 150


def text(chance):
    return "é" * chance.choice([0, 1, 5, 20, 300]) + chance.choice("abc")


LEAVES = {
    pa.null(): lambda chance: None,
    pa.bool_(): lambda chance: chance.random() < 0.5,
    pa.int8(): lambda chance: chance.randrange(-128, 128),
    pa.uint64(): lambda chance: chance.getrandbits(64),
    pa.float32(): lambda chance: chance.choice([0.5, -0.0, float("inf"), float("nan")]),
    pa.decimal128(20, 3): lambda chance: decimal.Decimal(chance.getrandbits(40)) / 1000,
    pa.date32(): lambda chance: datetime.date.fromordinal(chance.randrange(1, 10**6)),
    pa.timestamp("us", "UTC"): lambda chance: chance.getrandbits(50),
    pa.duration("ms"): lambda chance: chance.getrandbits(20),
    pa.string(): text,
    pa.large_string(): text,
    pa.string_view(): text,
    pa.binary(): lambda chance: chance.randbytes(chance.randrange(40)),
    pa.binary_view(): lambda chance: chance.randbytes(chance.randrange(40)),
    pa.binary(16): lambda chance: chance.randbytes(16),
}


def random_column(chance, depth):
    """A function from a count to an array. Values also lie under nulls, as some writers leave them."""

    def mask(count):
        return pa.array([chance.random() < share for _ in range(count)], pa.bool_())

    def leaf(kind):
        return lambda count: pa.array([None if m.as_py() else LEAVES[kind](chance) for m in mask(count)], kind)

    def lists(count):
        lengths = [chance.randrange(4) for _ in range(count)]
        offsets = [sum(lengths[:number]) for number in range(count + 1)]
        items = first(offsets[-1])
        if shape == "view":
            starts, sizes = pa.array(offsets[:-1], pa.int32()), pa.array(lengths, pa.int32())
            return pa.ListViewArray.from_arrays(starts, sizes, items, mask=mask(count))
        if shape == "map":
            return pa.MapArray.from_arrays(offsets, pa.array(map(str, range(len(items))), pa.string()), items)
        return (pa.ListArray if shape == "list" else pa.LargeListArray).from_arrays(offsets, items, mask=mask(count))

    share = chance.choice([0, 0.2, 0.9])
    shapes = ["leaf"] * 4 + ["dictionary", "uuid", "json", "tensor"]
    shape = chance.choice(shapes + ["list", "large", "view", "map", "fixed", "struct", "struct"] * bool(depth))
    if shape == "leaf":
        return leaf(chance.choice(list(LEAVES)))
    if shape == "dictionary":
        return lambda count: leaf(pa.string())(count).dictionary_encode()
    if shape in ("uuid", "json"):
        kind = pa.uuid() if shape == "uuid" else pa.json_()
        return lambda count: pa.ExtensionArray.from_storage(kind, leaf(kind.storage_type)(count))
    if shape == "tensor":
        kind = pa.fixed_shape_tensor(pa.int8(), [1, 2])
        return lambda count: kind.wrap_array(pa.FixedSizeListArray.from_arrays(leaf(pa.int8())(2 * count), 2))
    first, second = random_column(chance, depth - 1), random_column(chance, depth - 1)
    if shape == "fixed":
        return lambda count: pa.FixedSizeListArray.from_arrays(first(2 * count), 2, mask=mask(count))
    if shape == "struct":
        return lambda count: pa.StructArray.from_arrays([first(count), second(count)], ["a", "b"], mask=mask(count))
    return lists


def random_source(seed, folder):
    """Three Arrow files, and their rows."""
    chance = random.Random(seed)
    columns = {name: random_column(chance, 2) for name in "xyz"}
    rows = []
    for part in range(3):
        ids = range(part * ROWS, (part + 1) * ROWS)
        table = pa.table({"id": ids} | {name: make(ROWS) for name, make in columns.items()}, metadata={"by": "me"})
        with pa.ipc.new_stream(folder / f"{part}.arrow", table.schema) as stream:
            stream.write_table(table, max_chunksize=70)
        rows += table.to_pylist()
    return table.schema, rows
