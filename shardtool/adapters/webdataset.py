"""A rank's samples as a webdataset pipeline, and webdataset's decoders as a transform."""

import re
from collections.abc import Mapping
from typing import Any

from webdataset import autodecode

from shardtool.adapters.pipeline import Pipeline
from shardtool.core.arguments import one_of
from shardtool.core.errors import BadInput, require
from shardtool.reader.batching import Transform
from shardtool.reader.columns import column_of, settled
from shardtool.reader.reader import Reader, expect_reader

# Named one by one, so that a decoder that webdataset adds cannot bring pickle in. NumPy refuses object arrays.
_PLAIN_EXTENSIONS = re.compile(r"txt|text|transcript|cls|cls2|index|inx|id|json|jsn|ten|tb|mp|msg|npy|npz|cbor")


def as_pipeline(reader: Reader) -> Any:
    """Each iteration is one of the reader's. DataLoader workers take its steps in turn."""
    return Pipeline(expect_reader(reader, "as_pipeline"))


def decode(image_spec: str | None = None) -> Transform:
    """A transform that decodes each field by its extension. Pickles and unknown fields stay bytes.

    `image_spec` is one of webdataset's, such as "pil", "rgb8" or "torchrgb". Without one, images stay bytes.
    """
    return _Decoder(image_spec)


class _Decoder:
    def __init__(self, image_spec: str | None) -> None:
        images = []
        if image_spec is not None:
            one_of("The image spec", image_spec, autodecode.imagespecs)
            require("PIL", "pillow")
            images.append(autodecode.ImageHandler(image_spec))
        self._decoder = autodecode.Decoder(images, post=[_plain])

    def __call__(self, sample: Mapping[str, Any]) -> dict[str, Any]:
        return {name: self._field(name, value) for name, value in sample.items()}

    def _field(self, name: str, value: Any) -> Any:
        if isinstance(value, list) and any(isinstance(each, bytes) for each in value):  # a column, or a window
            return settled(column_of([self._field(name, each) for each in value]))
        if name.startswith("__") or not isinstance(value, bytes):
            return value
        try:
            return self._decoder.decode1(name, value)
        except Exception as error:
            raise BadInput(
                f"The field {name} cannot be decoded: {str(error).rstrip('.')}. To skip such samples, catch "
                "shardtool.Error in a transform of your own and return None."
            ) from error


def _plain(name: str, data: bytes) -> Any:
    return autodecode.basichandlers(name, data) if _PLAIN_EXTENSIONS.fullmatch(name.rpartition(".")[2]) else None
