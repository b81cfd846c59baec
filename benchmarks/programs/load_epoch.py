"""Time one shuffled epoch of decoded, collated JPEGs, starting the workers too: load_epoch CONTENDER SAMPLES PATH..."""

import io
import sys
import tarfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch.utils.data
from PIL import Image

from benchmarks.programs.timing import report_rate

BATCH_SIZE = 32
WORKERS = 2


def decode(sample: dict) -> dict:
    image = Image.open(io.BytesIO(sample["jpg"])).crop((0, 0, 224, 224))
    return {"image": np.array(image), "label": int(sample["cls"])}


def open_shardtool(samples: int, manifest: str, local: str) -> Iterable[dict]:
    import shardtool

    reader = shardtool.Reader(manifest, local=local, batch_size=BATCH_SIZE, remainder="keep", transform=decode)
    len(reader)
    return shardtool.Loader(reader, num_workers=WORKERS)


def open_webdataset(samples: int, folder: str) -> Iterable[dict]:
    import webdataset

    paths = sorted(map(str, Path(folder).iterdir()))
    dataset = webdataset.WebDataset(paths, shardshuffle=len(paths)).shuffle(1000).map(decode)
    return webdataset.WebLoader(dataset, batch_size=BATCH_SIZE, num_workers=WORKERS)


class Repeated(torch.utils.data.Dataset):
    def __init__(self, sample: dict, length: int) -> None:
        self.sample, self.length = sample, length

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> dict:
        return decode(self.sample)


def open_floor(samples: int, folder: str) -> Iterable[dict]:
    """One image from memory, again and again: decoding and collating with no reading."""
    with tarfile.open(min(Path(folder).iterdir())) as tar:
        sample = {"jpg": tar.extractfile(tar.next()).read(), "cls": b"0"}
    return torch.utils.data.DataLoader(Repeated(sample, samples), batch_size=BATCH_SIZE, num_workers=WORKERS)


def main(contender: str, samples: str, *paths: str) -> None:
    openers = {"shardtool": open_shardtool, "webdataset": open_webdataset, "floor": open_floor}
    loader = openers[contender](int(samples), *paths)
    report_rate((len(batch["image"]) for batch in loader), int(samples))


if __name__ == "__main__":
    main(*sys.argv[1:])
