"""webdataset's decoders as a transform, for a tar's fields and for the files that a table holds."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from webdataset import autodecode

from shardtool.adapters import embedded
from shardtool.adapters.images import EXTENSIONS, ImageHandler
from shardtool.core.errors import BadInput, UsageError
from shardtool.reader.columns import column_of, settled

Handler = Callable[[str, bytes], Any]

# Named one by one, so that a decoder that webdataset adds cannot bring pickle in. NumPy refuses object arrays.
_PLAIN_EXTENSIONS = re.compile(r"txt|text|transcript|cls|cls2|index|inx|id|json|jsn|ten|tb|mp|msg|npy|npz|cbor")
_CONTAINERS = {dict, list}


class _Unknown(NamedTuple):
    """Bytes that no handler has taken."""

    name: str
    data: bytes


class Decoder:
    def __init__(self, image_spec: str | None, handlers: Sequence[Handler]) -> None:
        for handler in handlers:
            if not callable(handler):
                raise UsageError(
                    f"decode takes one image spec and then handlers, and {handler!r} is no handler. "
                    "Give a function of a field's name and its bytes."
                )
        images = [] if image_spec is None else [ImageHandler(image_spec)]
        self._image_extensions = EXTENSIONS if images else frozenset()
        self._decoder = autodecode.Decoder([*handlers, *images], post=[decode_plain, _Unknown])

    def __call__(self, sample: Mapping[str, Any]) -> dict[str, Any]:
        return {name: self._field(name, value) for name, value in sample.items()}

    def _field(self, name: str, value: Any) -> Any:
        if isinstance(value, list) and any(isinstance(each, bytes) for each in value):  # a column, or a window
            return settled(column_of([self._field(name, each) for each in value]))
        if not isinstance(value, bytes):
            return self._with_files_decoded(name, value)
        if name.startswith("__"):
            return value
        decoded = self._decoded(name, name, value)
        return decoded.data if isinstance(decoded, _Unknown) else decoded

    def _with_files_decoded(self, name: str, value: Any) -> Any:
        """A value that holds no file to decode is returned itself, so that its lists keep their form."""
        if type(value) is dict:
            if embedded.is_embedded(value):
                return self._file(name, value)
            fields = {key: self._with_files_decoded(f"{name}.{key}", each) for key, each in value.items()}
            return value if all(fields[key] is each for key, each in value.items()) else fields
        if type(value) is not list or _CONTAINERS.isdisjoint(map(type, value)):
            return value
        items = [self._with_files_decoded(name, each) for each in value]
        is_unchanged = all(item is each for item, each in zip(items, value, strict=True))
        return value if is_unchanged else settled(column_of(items))

    def _file(self, column: str, file: dict[str, Any]) -> Any:
        data, path = file["bytes"], file["path"]
        if data is None:
            if embedded.file_name(path).rpartition(".")[2] in self._image_extensions:
                raise BadInput(
                    f"The field {column} has the path {path!r} but no bytes, so it cannot be decoded. Store the files' "
                    "bytes in the table, or open the path in a transform of your own."
                )
            return None if path is None else file
        for name in embedded.names_to_try(column, path, data):
            if not isinstance(decoded := self._decoded(f"{column} ({path})" if path else column, name, data), _Unknown):
                return decoded
        return file

    def _decoded(self, field: str, name: str, data: bytes) -> Any:
        try:
            return self._decoder.decode1(name, data)
        except Exception as error:
            raise BadInput(
                f"The field {field} cannot be decoded: {str(error).rstrip('.')}. To skip such samples, catch "
                "shardtool.Error in a transform of your own and return None."
            ) from error


def decode_plain(name: str, data: bytes) -> Any:
    return autodecode.basichandlers(name, data) if _PLAIN_EXTENSIONS.fullmatch(name.rpartition(".")[2]) else None
