"""Time a shuffled epoch of JPEGs, decoded, augmented and collated by workers: load_epoch CONTENDER SAMPLES PATH..."""

import io
import random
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


def random_box(width: int, height: int) -> tuple[int, int, int, int]:
    """From 8% to all of the area, and from 3:4 to 4:3 in shape, as is usual for ImageNet."""
    area, shape = width * height * random.uniform(0.08, 1), (4 / 3) ** random.uniform(-1, 1)
    across, down = min(width, int((area * shape) ** 0.5)), min(height, int((area / shape) ** 0.5))
    left, top = random.randint(0, width - across), random.randint(0, height - down)
    return left, top, left + across, top + down


def augmented(jpeg: bytes, label: bytes) -> dict:
    """A random resized crop and a random flip. The pixels stay bytes, for the GPU to normalize."""
    image = Image.open(io.BytesIO(jpeg)).convert("RGB")
    image = image.resize((224, 224), Image.Resampling.BILINEAR, random_box(*image.size))
    if random.random() < 0.5:
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    return {"image": torch.from_numpy(np.array(image)).permute(2, 0, 1), "label": int(label)}


def decode(sample: dict) -> dict:
    return augmented(sample["jpg"], sample["cls"])


def open_shardtool(samples: int, manifest: str, local: str) -> Iterable[dict]:
    import shardtool

    reader = shardtool.Reader(manifest, local=local, batch_size=BATCH_SIZE, remainder="keep", transform=decode)
    len(reader)
    return shardtool.Loader(reader, num_workers=WORKERS)


def open_litdata(samples: int, folder: str) -> Iterable[dict]:
    import litdata

    dataset = litdata.StreamingDataset(
        folder, shuffle=True, batch_decode="0", transform=lambda row: augmented(*row[1:])
    )
    len(dataset)
    return litdata.StreamingDataLoader(dataset, batch_size=BATCH_SIZE, num_workers=WORKERS)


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
    """One image from memory, again and again: all the work but reading."""
    with tarfile.open(min(Path(folder).iterdir())) as tar:
        sample = {"jpg": tar.extractfile(tar.next()).read(), "cls": b"0"}
    return torch.utils.data.DataLoader(Repeated(sample, samples), batch_size=BATCH_SIZE, num_workers=WORKERS)


def main(contender: str, samples: str, *paths: str) -> None:
    openers = {"shardtool": open_shardtool, "litdata": open_litdata, "webdataset": open_webdataset, "floor": open_floor}
    loader = openers[contender](int(samples), *paths)
    report_rate((len(batch["image"]) for batch in loader), int(samples))


if __name__ == "__main__":
    main(*sys.argv[1:])
