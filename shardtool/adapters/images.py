"""Decoding images to webdataset's specs as they are meant to be seen: upright, and with all of their range."""

import io
from typing import Any

import numpy as np
from webdataset import autodecode

from shardtool.core.arguments import one_of
from shardtool.core.errors import require

EXTENSIONS = frozenset([*autodecode.IMAGE_EXTENSIONS, "avif"])


class ImageHandler:
    """webdataset's own ignores how a photo is turned, and clips 16 bits at 255."""

    def __init__(self, spec: str) -> None:
        one_of("The image spec", spec, autodecode.imagespecs)
        require("PIL", "pillow")
        self._spec = spec

    def __call__(self, name: str, data: bytes) -> Any:
        from PIL import Image, ImageOps

        if name.rpartition(".")[2].lower() not in EXTENSIONS:
            return None
        image = Image.open(io.BytesIO(data))
        image.load()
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
