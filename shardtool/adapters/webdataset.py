"""A rank's samples as a webdataset pipeline, and webdataset's decoders as a transform."""

from typing import Any

from shardtool.adapters.decoding import Decoder, Handler
from shardtool.adapters.pipeline import Pipeline
from shardtool.reader.batching import Transform
from shardtool.reader.reader import Reader, expect_reader


def as_pipeline(reader: Reader) -> Any:
    """Each iteration is one of the reader's. DataLoader workers take its steps in turn."""
    return Pipeline(expect_reader(reader, "as_pipeline"))


def decode(image_spec: str | Handler | None = None, *handlers: Handler) -> Transform:
    """A transform that decodes each field by its extension, and each `{bytes, path}` value as the file that it is.

    `image_spec` is one of webdataset's, such as "pil", "rgb8" or "torchrgb". Without one, images stay as they are, like
    pickles and unknown fields. `handlers` are as in webdataset, and are asked first: each takes a name and bytes, and
    returns None for a file that is not its own.
    """
    return Decoder(None, [image_spec, *handlers]) if callable(image_spec) else Decoder(image_spec, handlers)
