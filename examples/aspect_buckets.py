"""Trains on JPEG files of many shapes. Each batch has one aspect ratio, so no image is forced into a square.

    python examples/aspect_buckets.py

It needs the `media` extra. The photos are made up: each is a landscape at dawn or at noon, in a folder that says which.
"""

import math
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import shardtool

BUCKET = "round(2 * log2(width / height))"  # 0 is square, 2 is twice as wide as high, and -2 twice as high as wide
SIDE, BATCH_SIZE = 32, 16  # Every bucket has about the pixels of a square with that side.
SKIES = {"dawn": (230, 140, 90), "noon": (110, 170, 240)}


def photograph(folder, photos=300):
    chance = np.random.default_rng(0)
    for number in range(photos):
        hour, height = chance.choice(list(SKIES)), chance.integers(48, 128)
        aspect = 4 if number == 0 else chance.choice([9 / 16, 3 / 4, 1, 4 / 3, 3 / 2, 16 / 9])  # One is a panorama.
        pixels = np.full((height, round(height * aspect), 3), (60, 110, 50))
        pixels[: round(height * chance.uniform(0.3, 0.7))] = SKIES[hour]
        (folder / hour).mkdir(parents=True, exist_ok=True)
        Image.fromarray(chance.normal(pixels, 20).clip(0, 255).astype(np.uint8)).save(folder / hour / f"{number}.jpg")


def prepare(folder):
    shardtool.reshard(folder / "photos", folder / "even", world_size=1, jobs=1)
    shardtool.annotate(folder / "even", measure=True, jobs=1)  # which adds `width` and `height`
    shardtool.plan(folder / "even", output=folder / "by-aspect.json", world_size=1, bucket_by=BUCKET)
    shardtool.stage(folder / "by-aspect.json", to=folder / "local")


def resized(photo):
    """To the size of its bucket. The Loader stacks the images, and would refuse a batch of several sizes."""
    stretch = 2 ** (round(2 * math.log2(photo["width"] / photo["height"])) / 4)
    image = shardtool.decode("pil")(photo)["jpg"].resize((round(SIDE * stretch), round(SIDE / stretch)))
    return {"image": torch.from_numpy(np.array(image)).permute(2, 0, 1) / 255, "hour": int(photo["cls"])}


def train(folder):
    options = {"local": folder / "local", "batch_size": BATCH_SIZE, "transform": resized}
    loader = shardtool.Loader(shardtool.Reader(folder / "by-aspect.json", **options))
    torch.manual_seed(0)
    layers = torch.nn.Conv2d(3, 8, 3), torch.nn.ReLU(), torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten()
    model = torch.nn.Sequential(*layers, torch.nn.Linear(8, len(SKIES)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-2)

    for epoch in range(3):
        total, sizes = 0, Counter()
        for batch in loader:
            loss = torch.nn.functional.cross_entropy(model(batch["image"]), batch["hour"], reduction="sum")
            optimizer.zero_grad()
            (loss / BATCH_SIZE).backward()  # The panorama has a batch to itself, and a mean would overrate it.
            optimizer.step()
            count, _, height, width = batch["image"].shape
            total, sizes[width, height] = total + loss.item(), sizes[width, height] + count
        print(f"epoch {epoch}: loss {total / sizes.total():.4f}")
    for (width, height), count in sorted(sizes.items()):
        print(f"{width} x {height}: {count} of the photos")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        photograph(Path(name, "photos"))
        prepare(Path(name))
        train(Path(name))
