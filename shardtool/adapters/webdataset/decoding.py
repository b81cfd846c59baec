"""webdataset's decoders as a transform, for a tar's fields and for the files that a table holds."""

import contextlib
import io
import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from webdataset import autodecode

from shardtool.core.arguments import one_of
from shardtool.core.errors import BadInput, Error, Undecodable, UsageError, require
from shardtool.core.samples import KEY, Transform
from shardtool.formats.measuring import complaint
from shardtool.reader.columns import column_of, samples_of, settled

Handler = Callable[[str, bytes], Any]

# Named one by one, so that a decoder that webdataset adds cannot bring pickle in. NumPy refuses object arrays.
_PLAIN_EXTENSIONS = re.compile(r"txt|text|transcript|cls|cls2|index|inx|id|json|jsn|ten|tb|mp|msg|npy|npz|cbor")
_CONTAINERS = {dict, list}
_IMAGE_EXTENSIONS = frozenset([*autodecode.IMAGE_EXTENSIONS, "avif"])
_FIELDS = {"bytes", "path"}
# How files begin, by their usual extension. The first that fits is taken.
_SIGNATURES = {
    "jpg": rb"\xff\xd8\xff",
    "png": rb"\x89PNG\r\n",
    "gif": rb"GIF8[79]a",
    "webp": rb"RIFF....WEBP",
    "tiff": rb"II[*+]\0|MM\0[*+]",
    "bmp": rb"BM....\0\0\0\0",
    "pnm": rb"P[1-6]\s+(?:#|\d+\s+\d)",
    "jp2": rb"\0\0\0\x0cjP  |\xff\x4f\xff\x51",
    "wav": rb"(?:RIFF|RF64)....WAVE",
    "flac": rb"fLaC",
    "ogg": rb"OggS",
    "mp3": rb"ID3[\x02-\x04]|\xff[\xe2\xe3\xf2\xf3\xfa\xfb]",
    "avif": rb"....ftypavi[fs]",
    "heic": rb"....ftyp(?:hei[cx]|mif1)",
    "m4a": rb"....ftypM4A ",
    "mp4": rb"....ftyp",
    "avi": rb"RIFF....AVI ",
    "webm": rb"\x1a\x45\xdf\xa3",
    "pdf": rb"%PDF-",
    "npy": rb"\x93NUMPY",
}
_SIGNATURE = re.compile(b"|".join(b"(?P<%s>%s)" % (end.encode(), start) for end, start in _SIGNATURES.items()), re.S)


def decode(image_spec: str | None = None, *handlers: Handler, **renames: str) -> Transform:
    """A transform that decodes each field by its extension, and each `{bytes, path}` value as the file that it is.

    `image_spec` is one of webdataset's, such as "pil", "rgb8" or "torchrgb". Without one, images stay as they are, like
    pickles and unknown fields. `handlers` are as in webdataset, and are asked first: each takes a name and bytes, and
    returns None for a file that is not its own.

    `renames` are those of webdataset's `rename`: with `image="jpg;png"`, the field `image` takes the place of both,
    and holds the first that a sample has.
    """
    return _Decoder(image_spec, handlers, renames)


class _Unknown(NamedTuple):
    """Bytes that no handler has taken."""

    name: str
    data: bytes


class _Decoder:
    def __init__(self, image_spec: str | None, handlers: Sequence[Handler], renames: Mapping[str, str]) -> None:
        if isinstance(image_spec, Mapping):
            raise UsageError('decode makes a transform, so call it, as in transform=shardtool.decode("pil").')
        for handler in handlers:
            if not callable(handler):
                raise UsageError(
                    f"decode takes one image spec and then handlers, and {handler!r} is no handler. "
                    "Give a function of a field's name and its bytes."
                )
        for new, old in renames.items():
            if not isinstance(old, str):
                raise UsageError(f'The keywords of decode rename fields, as in image="jpg;png", and not {new}={old!r}.')
        self._renames = {new: _field_names(old) for new, old in renames.items()}
        self._renamed = {*renames, *itertools.chain(*self._renames.values())}
        images = [] if image_spec is None else [ImageHandler(image_spec)]
        self._image_extensions = _IMAGE_EXTENSIONS if images else frozenset()
        self._decoder = autodecode.Decoder([*handlers, *images], post=[decode_plain, _Unknown])

    def __call__(self, sample: Mapping[str, Any]) -> dict[str, Any]:
        decoded = {name: self._field(name, value) for name, value in sample.items() if name not in self._renamed}
        return decoded | {new: self._first_of(names, sample) for new, names in self._renames.items()}

    def _first_of(self, names: Sequence[str], sample: Mapping[str, Any]) -> Any:
        """In a table or a batch of columns, the fields that a sample lacks are null."""
        fields = {name: sample[name] for name in names if name in sample}
        if not fields:
            raise BadInput(
                f"The sample {sample.get(KEY, '')!s:.200} has none of the fields {';'.join(names)}. Give decode one of "
                f"its own: {', '.join(sample):.200}."
            )
        if len(fields) > 1 and all(isinstance(each, list) for each in fields.values()):
            return settled(column_of(_for_each_row(lambda row: self._first_of(names, row), samples_of(fields))))
        name = next((name for name, value in fields.items() if value is not None), None)
        return None if name is None else self._field(name, fields[name])

    def _field(self, name: str, value: Any) -> Any:
        if isinstance(value, list) and any(isinstance(each, bytes) for each in value):  # a column, or a window
            return settled(column_of(_for_each_row(lambda each: self._field(name, each), value)))
        if not isinstance(value, bytes):
            return self._with_files_decoded(name, value)
        if name.startswith("__"):
            return value
        decoded = self._decoded(name, name, value)
        return decoded.data if isinstance(decoded, _Unknown) else decoded

    def _with_files_decoded(self, name: str, value: Any) -> Any:
        """A value that holds no file to decode is returned itself, so that its lists keep their form."""
        if type(value) is dict:
            if _is_embedded(value):
                return self._file(name, value)
            fields = {key: self._with_files_decoded(f"{name}.{key}", each) for key, each in value.items()}
            return value if all(fields[key] is each for key, each in value.items()) else fields
        if type(value) is not list or _CONTAINERS.isdisjoint(map(type, value)):
            return value
        items = _for_each_row(lambda each: self._with_files_decoded(name, each), value)
        is_unchanged = all(item is each for item, each in zip(items, value, strict=True))
        return value if is_unchanged else settled(column_of(items))

    def _file(self, column: str, file: dict[str, Any]) -> Any:
        data, path = file["bytes"], file["path"]
        if data is None:
            if _file_name(path).rpartition(".")[2] in self._image_extensions:
                raise BadInput(
                    f"The field {column} has the path {path!r} but no bytes, so it cannot be decoded. Store the files' "
                    "bytes in the table, or open the path in a transform of your own."
                )
            return None if path is None else file
        for name in _names_to_try(column, path, data):
            if not isinstance(decoded := self._decoded(f"{column} ({path})" if path else column, name, data), _Unknown):
                return decoded
        return file

    def _decoded(self, field: str, name: str, data: bytes) -> Any:
        try:
            return self._decoder.decode1(name, data)
        except (MemoryError, ImportError, Error):  # These say nothing against the sample.
            raise
        except Exception as error:
            advice = "To skip such samples, pass skip_bad=True to the Reader."
            if name.rpartition(".")[2] in _IMAGE_EXTENSIONS:
                advice += (
                    " To leave them out beforehand, run `shardtool annotate DATASET --measure --accept missing`, and "
                    'plan with --where "width IS NOT NULL".'
                )
            raise Undecodable(f"The field {field} cannot be decoded: {complaint(error)}.", advice) from error


def _field_names(text: str) -> list[str]:
    """Images may also be listed as in ".jpg, .png". Other names may be columns with a comma or dot of their own."""
    extensions = [each.lstrip(".") for each in re.findall(r"[^;,\s]+", text)]
    if extensions and _IMAGE_EXTENSIONS.issuperset(extensions):
        return extensions
    return [each.strip() for each in text.split(";")]


def _for_each_row(function: Callable[[Any], Any], rows: list[Any]) -> list[Any]:
    results = []
    try:
        for row in rows:
            results.append(function(row))
    except Undecodable as error:
        error.row = len(results)  # The outermost list, which is the batch's column, has the last word.
        raise
    return results


def decode_plain(name: str, data: bytes) -> Any:
    return autodecode.basichandlers(name, data) if _PLAIN_EXTENSIONS.fullmatch(name.rpartition(".")[2]) else None


class ImageHandler:
    """Decodes to webdataset's specs. Its own handler ignores how a photo is turned, and clips 16 bits at 255."""

    def __init__(self, spec: str) -> None:
        one_of("The image spec", spec, autodecode.imagespecs)
        require("PIL", "pillow")
        self._spec = spec

    def __call__(self, name: str, data: bytes) -> Any:
        from PIL import Image, ImageOps

        if name.rpartition(".")[2].lower() not in _IMAGE_EXTENSIONS:
            return None
        image = Image.open(io.BytesIO(data))
        image.load()
        with contextlib.suppress(Exception):  # Viewers show a picture with damaged EXIF as it is stored.
            ImageOps.exif_transpose(image, in_place=True)
        container, element, mode = autodecode.imagespecs[self._spec]
        if image.mode[0] in "IF":  # These modes have one channel of 16 or 32 bits.
            if self._spec == "pil":
                return image
            pixels = _scaled(np.asarray(image), mode, as_floats=element == "float")
        elif container == "pil":
            return image.convert(mode.upper())
        else:
            pixels = np.asarray(image.convert(mode.upper()))
            pixels = pixels.astype(np.float32) / 255 if element == "float" else pixels
        if container == "torch":
            channels_first = pixels.transpose(2, 0, 1) if pixels.ndim == 3 else pixels
            return require("torch", '"shardtool[torch]"').from_numpy(channels_first.copy())
        return Image.fromarray(pixels) if container == "pil" else pixels


def _scaled(pixels: Any, mode: str, as_floats: bool) -> Any:
    if pixels.dtype.kind == "f" or pixels.min() < 0 or pixels.max() > 65_535:
        raise ValueError('its pixels have 32 bits and no fixed range to scale by, so only the spec "pil" keeps them')
    grey = pixels.astype(np.float32) / 65_535
    if mode != "l":
        grey = np.stack([grey, grey, grey, np.ones_like(grey)][: len(mode)], axis=2)
    return grey if as_floats else (grey * 255).round().astype(np.uint8)


def _is_embedded(value: dict[Any, Any]) -> bool:
    """Whether it is a file that a table holds as `{bytes, path}`, as `datasets` stores images and audio."""
    return (
        value.keys() == _FIELDS and isinstance(value["bytes"], bytes | None) and isinstance(value["path"], str | None)
    )


def _file_name(path: str | None) -> str:
    """In lower case, like a tar's fields. It is empty if the name has no extension."""
    path = path or ""
    if "://" in path:  # `datasets` names a member of an archive as zip://a.jpg::https://host/all.zip
        path = re.split(r"::|\?", path)[0]
    name = re.split(r"[/\\]", path)[-1].lower()
    return name if "." in name else ""


def _names_to_try(column: str, path: str | None, data: bytes) -> Iterator[str]:
    """Handlers go by extension. The path tells it best, then the first bytes, and without either the column."""
    if name := _file_name(path):
        yield name
    if signature := _SIGNATURE.match(data):
        yield str(signature.lastgroup)
    elif not name:
        yield column.lower()
