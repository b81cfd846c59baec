"""Reading and writing JSON documents: version first, then shape, then checksum."""

from typing import Annotated, Any, ClassVar, Protocol, TypeVar

import msgspec

from shardtool.core import limits
from shardtool.core.checksums import checksum
from shardtool.core.errors import BadInput
from shardtool.core.urls import Entry

_GLANCE_BYTES = 2**16
_SPACES = b" \t\r\n"

Count = Annotated[int, msgspec.Meta(ge=0, le=2**62)]
Positive = Annotated[int, msgspec.Meta(ge=1, le=2**62)]


class Record(msgspec.Struct, omit_defaults=True, kw_only=True):
    """Defaults are left out, so that a field added later does not change an old document's checksum."""


class Part(Record, kw_only=True):
    """Names a file beside a manifest, which `parts.py` reads."""

    hash: str  # of its pieces
    sizes: list[Count]  # of each piece, as stored
    data: bytes = b""  # the file's bytes, if it is so small that there is none


class Document(Record, kw_only=True):
    KIND: ClassVar[str]
    VERSION: ClassVar[int]  # each kind has its own, so that a change to one leaves the others as they are

    def check(self) -> None:
        """Raise ValueError if the fields contradict each other."""


D = TypeVar("D", bound=Document)


class Readable(Protocol):
    """The part of `Storage` that documents are read through."""

    def stat(self, url: str) -> Entry | None: ...

    def read(self, entry: Entry, start: int = 0, stop: int | None = None) -> bytes: ...


class _Envelope(msgspec.Struct):
    shardtool: str = ""
    version: int = 0
    checksum: str = ""


def fingerprint(value: Any) -> str:
    """A hash of a value that does not depend on spacing or the order of keys."""
    return checksum(msgspec.json.encode(value, order="sorted"))


def encode(document: Document) -> bytes:
    envelope = msgspec.json.encode(_Envelope(document.KIND, document.VERSION, fingerprint(document)))
    return msgspec.json.format(envelope[:-1] + b"," + msgspec.json.encode(document)[1:], indent=1) + b"\n"


def decode(data: bytes, kind: type[D], url: str) -> D:
    try:
        envelope = msgspec.json.decode(data, type=_Envelope)
        if envelope.shardtool != kind.KIND:
            found = f"a shardtool {envelope.shardtool:.20}" if envelope.shardtool else "some other JSON file"
            raise BadInput(f"{url} is {found}, not a shardtool {kind.KIND}. Check the path.")
        if envelope.version > kind.VERSION:
            raise too_new(url, f"format version {envelope.version}")
        if envelope.version < 1:
            raise ValueError("it has no format version")
        document = _verified(data, kind, envelope.checksum, url)
        document.check()
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise BadInput(
            f"{url} is damaged or is not a shardtool {kind.KIND} ({error!s:.200}). Restore it or write it again."
        ) from None
    return document


def too_new(name: str, part: str) -> BadInput:
    return BadInput(f"{name} has {part}, from a newer shardtool. Upgrade shardtool.")


def _verified(data: bytes, kind: type[D], expected: str, url: str) -> D:
    """Decoding drops unknown fields, so only the checksum of all the text's fields tells them from damage."""
    unknown = "an unknown field"
    try:
        document = msgspec.json.decode(data, type=kind)
        if fingerprint(document) == expected:
            return document
    except msgspec.ValidationError as error:
        if not str(error).startswith("Invalid enum value"):
            raise
        unknown = f"the {str(error).removeprefix('Invalid enum '):.100}"
    fields = msgspec.json.decode(data)
    if fingerprint({name: fields[name] for name in fields.keys() - _Envelope.__struct_fields__}) == expected:
        raise too_new(url, unknown)
    raise ValueError("its contents do not match its checksum")


def read(storage: Readable, entry: Entry, kind: type[D]) -> D:
    return decode(text_of(storage, entry, kind), kind, entry.url)


def text_of(storage: Readable, entry: Entry, kind: type[Document]) -> bytes:
    if entry.size > limits.DOCUMENT_BYTES:
        raise BadInput(
            f"{entry.url} has {entry.size:,} bytes, over the limit of {limits.DOCUMENT_BYTES:,} for a shardtool "
            f"{kind.KIND}. Check the path."
        )
    # A shard that was named by mistake should not be read whole.
    if entry.size > 256 * _GLANCE_BYTES and not kind_of(storage, entry):
        raise BadInput(f"{entry.url} is damaged or is not a shardtool {kind.KIND}. Check the path.")
    return storage.read(entry)


def kind_of(storage: Readable, entry: Entry) -> str | None:
    """The kind, "index" or "manifest", of a file that claims to be one of ours, even a damaged one."""
    text = storage.read(entry, 0, 256).translate(None, _SPACES)
    # A tool that sorts keys moves the marker behind these, to near the end.
    if text.startswith((b'{"accepted"', b'{"cache"', b'{"carryover"', b'{"checksum"')):
        text = storage.read(entry, max(0, entry.size - _GLANCE_BYTES)).translate(None, _SPACES)
    elif not text.startswith(b'{"shardtool"'):
        return None
    return next((kind for kind in ("index", "manifest") if f'"shardtool":"{kind}"'.encode() in text), None)
