"""Thrift's compact protocol, as far as Parquet's footers and page headers use it. pyarrow exposes no page."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

_TRUE, _FALSE, _BYTE, _I16, I32, I64, _DOUBLE, _BINARY, LIST, _SET, _MAP, STRUCT = range(1, 13)
_FIXED_WIDTHS = {_TRUE: 1, _FALSE: 1, _BYTE: 1, _DOUBLE: 8}  # a boolean takes a byte only in a list
_DEEPEST = 32


class Malformed(Exception):
    """The bytes are cut short, or are not Thrift."""


class Typed(NamedTuple):
    kind: int
    value: Any  # of a list, a Typed that holds the items' kind and the items


Struct = dict[int, Typed]  # by the field's number


def is_false(field: Typed | None) -> bool:
    return field is not None and field.kind == _FALSE


class Decoder:
    """`reducers` shrink the items of the outermost lists as they are read, by the number of the list's field."""

    def __init__(self, data: bytes, reducers: Mapping[int, Callable[[Any], Any]] | None = None) -> None:
        self._data = data
        self._reducers = reducers or {}
        self.position = 0

    def decode(self) -> Struct:
        try:
            return self._struct(0)
        except IndexError:
            raise Malformed from None

    def _struct(self, depth: int) -> Struct:
        fields, number = {}, 0
        while head := self._byte():
            number = number + (head >> 4) if head >> 4 else self._value(_I16, depth)
            kind = head & 15
            if kind == LIST and not depth and number in self._reducers:
                fields[number] = Typed(kind, self._list(1, self._reducers[number]))
            else:
                fields[number] = Typed(kind, None if kind in (_TRUE, _FALSE) else self._value(kind, depth + 1))
        return fields

    def _list(self, depth: int, reduce: Callable[[Any], Any] = lambda item: item) -> Typed:
        head = self._byte()
        count = self._varint() if head >> 4 == 15 else head >> 4
        return Typed(head & 15, [reduce(self._value(head & 15, depth + 1)) for _ in range(count)])

    def _value(self, kind: int, depth: int) -> Any:
        if _I16 <= kind <= I64:
            zigzag = self._varint()
            return (zigzag >> 1) ^ -(zigzag & 1)
        if kind in _FIXED_WIDTHS or kind == _BINARY:
            size = _FIXED_WIDTHS.get(kind) or self._varint()
            self.position += size
            if self.position > len(self._data):
                raise Malformed
            return self._data[self.position - size : self.position]
        if depth > _DEEPEST or kind not in (STRUCT, LIST):
            raise Malformed
        return self._struct(depth) if kind == STRUCT else self._list(depth)

    def _byte(self) -> int:
        self.position += 1
        return self._data[self.position - 1]

    def _varint(self) -> int:
        value = shift = 0
        while (byte := self._byte()) >= 128 and shift < 64:
            value |= (byte & 127) << shift
            shift += 7
        return value | byte << shift


def encode(fields: Struct) -> bytes:
    # Every field takes the long form, with its number written out, which all readers accept.
    encoded = (
        bytes([kind]) + _encoded(_I16, number) + (b"" if value is None else _encoded(kind, value))
        for number, (kind, value) in fields.items()
    )
    return b"".join(encoded) + b"\0"


def _encoded(kind: int, value: Any) -> bytes:
    if kind in (_I16, I32, I64):
        return _varint(2 * value if value >= 0 else -2 * value - 1)
    if kind == STRUCT:
        return encode(value)
    if kind == LIST:
        item_kind, items = value
        return bytes([15 << 4 | item_kind]) + _varint(len(items)) + b"".join(_encoded(item_kind, i) for i in items)
    return (_varint(len(value)) if kind == _BINARY else b"") + bytes(value)


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 128:
        encoded.append(value & 127 | 128)
        value >>= 7
    return bytes([*encoded, value])
