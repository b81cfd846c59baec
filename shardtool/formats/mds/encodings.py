"""What the bytes of an MDS column become. Nothing is unpickled, and no image is decoded."""

import functools
import itertools
import math
import re
import struct
from collections.abc import Callable

import numpy as np
import pyarrow as pa

from shardtool.core import arrays, limits
from shardtool.core.runs import running_totals
from shardtool.formats.tables.numpy_columns import column_of, lists_of

# It takes an array of bytes, and raises ValueError if any value is not of its encoding.
Decoder = Callable[[pa.Array], pa.Array]

_NUMBERS = {
    8: "uint8",
    9: "int8",
    16: "uint16",
    17: "int16",
    18: "float16",
    32: "uint32",
    33: "int32",
    34: "float32",
    64: "uint64",
    65: "int64",
    66: "float64",
}
_NDARRAY = re.compile(
    rf"ndarray(?::(?:({'|'.join(_NUMBERS.values())})(?::((?: *[1-9]\d{{0,9}} *(?:,|$))+))?)?)?", re.ASCII
)
_PIXELS_HEAD = struct.Struct("<III")  # the width, the height, and the length of the mode's name


class MixedArrays(Exception):
    """The arrays of one column differ in their type or their number of axes."""


def as_bytes(cells: pa.Array) -> pa.Array:
    return cells.cast(pa.binary())


def _text(cells: pa.Array) -> pa.Array:
    return cells.cast(pa.string())


def _fixed(dtype: str, shape: tuple[int, ...], cells: pa.Array) -> pa.Array:
    if (np.diff(arrays.value_offsets(cells)) != math.prod(shape) * np.dtype(dtype).itemsize).any():
        raise ValueError
    return column_of(np.frombuffer(arrays.value_bytes(cells), dtype).reshape(len(cells), *shape))


def _floats(cells: pa.Array) -> pa.Array:
    return arrays.from_numpy(np.array([float(cell) for cell in cells.to_pylist()], np.float64))


def _pixels(cells: pa.Array) -> pa.Array:
    """The arguments of `PIL.Image.frombytes`."""
    modes, sizes, pixels = [], [], []
    for cell in cells.to_pylist():
        if len(cell) < _PIXELS_HEAD.size:
            raise ValueError
        width, height, mode_bytes = _PIXELS_HEAD.unpack_from(cell)
        if (start := _PIXELS_HEAD.size + mode_bytes) > len(cell):
            raise ValueError
        modes.append(cell[_PIXELS_HEAD.size : start])
        sizes.append((width, height))
        pixels.append(cell[start:])
    widths, heights = map(arrays.from_numpy, np.array(sizes, np.uint32).reshape(-1, 2).T)
    fields = [_text(arrays.from_bytes(modes)), widths, heights, as_bytes(arrays.from_bytes(pixels))]
    return pa.StructArray.from_arrays(fields, names=["mode", "width", "height", "pixels"])


def _lists(count_at: int, decode: Decoder, cells: pa.Array) -> pa.Array:
    """A list is the number of its items, the size of each, and the items."""
    counts, items = [], []
    for cell in cells.to_pylist():
        count = int(np.frombuffer(cell, "<u4", 1, count_at)[0])
        bounds = running_totals(np.frombuffer(cell, "<u4", count, count_at + 4).astype(np.int64))
        bounds += count_at + 4 + 4 * count
        if bounds[-1] != len(cell):
            raise ValueError
        counts.append(count)
        items += [cell[start:stop] for start, stop in itertools.pairwise(bounds.tolist())]
    return lists_of(running_totals(counts), decode(arrays.from_bytes(items)))


class Integers:
    """`str_int` has no largest value. A column with one beyond int64 keeps its digits as text."""

    def __init__(self) -> None:
        self.as_text = False

    def __call__(self, cells: pa.Array) -> pa.Array:
        values = cells.to_pylist()
        if not all(re.fullmatch(rb"-?\d+", value) for value in values):
            raise ValueError
        self.as_text = self.as_text or any(len(value) > 20 or not -(2**63) <= int(value) < 2**63 for value in values)
        return _text(cells) if self.as_text else arrays.from_numpy(np.array(list(map(int, values)), np.int64))


class ShapedArrays:
    """Arrays that each begin with their shape, and perhaps their type. The first one settles the column's type."""

    def __init__(self, dtype: str | None) -> None:
        self._dtype = dtype
        self.form: tuple[str, int] | None = None  # the type and the number of axes

    def _parsed(self, cell: memoryview) -> tuple[str, tuple[int, ...], memoryview]:
        at = 0 if self._dtype else 1
        if len(cell) <= at or not (dtype := self._dtype or _NUMBERS.get(cell[0])):
            raise ValueError
        axes, width = divmod(cell[at], 4)
        start = at + 1 + axes * 2**width
        if not 0 < axes <= limits.ARRAY_DEPTH or start > len(cell):
            raise ValueError
        shape = struct.unpack_from(f"<{axes}{'BHIQ'[width]}", cell, at + 1)
        # Only the first axis may be empty. Otherwise a few bytes could claim endless lists.
        if 0 in shape[1:] or math.prod(shape) * _width(dtype) != len(cell) - start or max(shape) >= 2**31:
            raise ValueError
        return dtype, shape, cell[start:]

    def __call__(self, cells: pa.Array) -> pa.Array:
        data, offsets = arrays.value_bytes(cells), arrays.value_offsets(cells)
        bounds = (offsets - offsets[0]).tolist()
        parsed = [self._parsed(data[start:stop]) for start, stop in itertools.pairwise(bounds)]
        for dtype, shape, _ in parsed:
            self.form = self.form or (dtype, len(shape))
            if self.form != (dtype, len(shape)):
                raise MixedArrays(f"{self.form[1]}-D arrays of {self.form[0]} and {len(shape)}-D arrays of {dtype}")
        dtype, axes = self.form or (self._dtype or "uint8", 1)
        column = arrays.from_numpy(np.frombuffer(b"".join(values for _, _, values in parsed), dtype))
        shapes = np.array([shape for _, shape, _ in parsed], np.int64).reshape(-1, axes)
        for axis in reversed(range(axes)):
            column = lists_of(running_totals(np.repeat(shapes[:, axis], shapes[:, :axis].prod(axis=1))), column)
        return column


@functools.cache
def _width(dtype: str) -> int:
    return np.dtype(dtype).itemsize


_DECODERS: dict[str, Decoder] = {
    **dict.fromkeys(("bytes", "pkl", "jpeg", "png"), as_bytes),
    **dict.fromkeys(("str", "json", "str_decimal"), _text),
    **{name: functools.partial(_fixed, name, ()) for name in _NUMBERS.values()},
    "int": functools.partial(_fixed, "int64", ()),
    "str_float": _floats,
    "pil": _pixels,
    **dict.fromkeys(("jpeg_array", "jpegarray"), functools.partial(_lists, 0, as_bytes)),
    **dict.fromkeys(("list[jpeg]", "list[png]"), functools.partial(_lists, 4, as_bytes)),
    "list[pil]": functools.partial(_lists, 4, _pixels),
}


def decoder_for(encoding: str) -> Decoder | None:
    """A decoder for one column of one shard. None if the encoding is unknown."""
    if encoding == "str_int":
        return Integers()
    if not (match := _NDARRAY.fullmatch(encoding)):
        return _DECODERS.get(encoding)
    if not match[2]:
        return ShapedArrays(match[1])
    shape = tuple(map(int, re.findall(r"\d+", match[2])))
    fits = len(shape) < limits.ARRAY_DEPTH and math.prod(shape) * _width(match[1]) <= limits.SAMPLE_BYTES
    return functools.partial(_fixed, match[1], shape) if fits else None
