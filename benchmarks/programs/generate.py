"""Write a workload, always the same one: generate WORKLOAD SAMPLES LAYOUT FOLDER

images    tar: 20 to 180 kB of noise as `jpg`, with `json` and `cls`
captions  tar: about 300 B of `txt` and `json`, so headers and padding are most of the file
text      Parquet with zstd: `id`, about 1 kB of `text`, `url` and `score`
chats     Parquet with zstd: `messages`, one to three questions and answers of about 1 kB in all
wide      Parquet with zstd: 100 float32 columns
tokens    Parquet with zstd: `input_ids`, 2,048 int32 a row
table     CSV: `id`, about 100 B of `caption`, `url`, `score`, `width`, `height` and `safe`
photos    tar: real 512x384 JPEGs with `cls`, for jobs that decode

Ids rise through the files. The layouts are `uneven` (13 files, the largest 17 times the smallest), `even` (8 files),
`single` (one file, and for Parquet one row group) and `gzip` (one compressed tar).
"""

import csv
import gzip
import io
import itertools
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

FILE_SHARES = {"uneven": [6, 17, 2, 9, 13, 1, 7, 4, 14, 3, 11, 5, 8], "even": [1] * 8, "single": [1], "gzip": [1]}
BATCH = 10_000
VOCABULARY = 30_000

Sample = dict[str, bytes]


@cache
def vocabulary() -> pa.Array:
    random = np.random.default_rng(7)
    alphabet = np.frombuffer(b"abcdefghilmnoprstuvwy", np.uint8)
    return pa.array([random.choice(alphabet, n).tobytes().decode() for n in random.integers(2, 10, VOCABULARY)])


def prose(random: np.random.Generator, count: int, words: int) -> pa.Array:
    """Texts of `words` words on average. A word's frequency falls with its rank, so they compress as language does."""
    lengths = (words * random.uniform(0.25, 1.75, count)).astype(np.int32)
    ranks = (VOCABULARY ** random.random(lengths.sum())).astype(np.int32)
    bounds = pa.array(np.insert(lengths.cumsum(), 0, 0), pa.int32())
    return pc.binary_join(pa.ListArray.from_arrays(bounds, vocabulary().take(ranks)), " ")


@cache
def photo(number: int) -> bytes:
    """Smooth colour with grain, which costs a decoder about what a photograph does."""
    from PIL import Image

    random = np.random.default_rng(number)
    colour = Image.fromarray(random.integers(0, 256, (12, 16, 3), np.uint8)).resize((512, 384))
    pixels = np.asarray(colour) + random.normal(0, 12, (384, 512, 1))
    encoded = io.BytesIO()
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(encoded, "JPEG", quality=90)
    return encoded.getvalue()


def images(random: np.random.Generator, ids: range) -> Iterator[Sample]:
    for id, size in zip(ids, random.integers(20_000, 180_000, len(ids)), strict=True):
        description = b'{"id": %d, "width": 512, "height": 384}' % id
        yield {"jpg": random.bytes(size), "json": description, "cls": b"%d" % (id % 1000)}


def captions(random: np.random.Generator, ids: range) -> Iterator[Sample]:
    for id, caption in zip(ids, prose(random, len(ids), 40).to_pylist(), strict=True):
        yield {"txt": caption.encode(), "json": b'{"id": %d}' % id}


def photos(random: np.random.Generator, ids: range) -> Iterator[Sample]:
    for id in ids:
        yield {"jpg": photo(id % 100), "cls": b"%d" % (id % 1000)}


def text(random: np.random.Generator, ids: range) -> pa.Table:
    urls = [f"https://example.com/docs/{id}" for id in ids]
    return pa.table({"id": ids, "text": prose(random, len(ids), 150), "url": urls, "score": random.random(len(ids))})


def chats(random: np.random.Generator, ids: range) -> pa.Table:
    bounds = np.insert(2 * random.integers(1, 4, len(ids)).cumsum(), 0, 0)
    roles = pa.array(["user", "assistant"] * (bounds[-1] // 2))
    messages = pa.StructArray.from_arrays([roles, prose(random, bounds[-1], 40)], ["role", "content"])
    return pa.table({"messages": pa.ListArray.from_arrays(pa.array(bounds, pa.int32()), messages)})


def wide(random: np.random.Generator, ids: range) -> pa.Table:
    return pa.table({f"c{number}": random.random(len(ids), np.float32) for number in range(100)})


def tokens(random: np.random.Generator, ids: range) -> pa.Table:
    bounds = np.arange(len(ids) + 1, dtype=np.int32) * 2048
    return pa.table({"input_ids": pa.ListArray.from_arrays(bounds, random.integers(0, 50_000, bounds[-1], np.int32))})


TABLES = {"text": text, "chats": chats, "wide": wide, "tokens": tokens}


def tar_member(name: str, body: bytes) -> bytes:
    """A ustar file entry. `tarfile` would take minutes over the millions that the largest workload has."""
    fields = (name.encode().ljust(100, b"\0"), 0o644, 0, 0, len(body), 0)
    start = b"%s%07o\0%07o\0%07o\0%011o\0%011o\0" % fields
    end = b"0" + bytes(100) + b"ustar\x0000"
    checksum = b"%06o\0 " % (sum(start) + sum(b" " * 8) + sum(end))
    return (start + checksum + end).ljust(512, b"\0") + body + bytes(-len(body) % 512)


def write_tar(workload: str, random: np.random.Generator, batches: list[range], stem: Path, layout: str) -> None:
    samples = {"images": images, "captions": captions, "photos": photos}[workload]
    with gzip.open(f"{stem}.tar.gz", "wb", compresslevel=1) if layout == "gzip" else open(f"{stem}.tar", "wb") as file:
        for ids in batches:
            for id, sample in zip(ids, samples(random, ids), strict=True):
                file.write(b"".join(tar_member(f"{id:09d}.{field}", body) for field, body in sample.items()))
        file.write(bytes(2 * 512))


def write_parquet(workload: str, random: np.random.Generator, batches: list[range], stem: Path, layout: str) -> None:
    table = pa.concat_tables(TABLES[workload](random, ids) for ids in batches)
    group_rows = len(table) if layout == "single" else BATCH
    pq.write_table(table, f"{stem}.parquet", row_group_size=group_rows, compression="zstd")


def table_rows(random: np.random.Generator, ids: range) -> Iterator[tuple[object, ...]]:
    """A third of the captions need quoting, and some hold a line break or a letter beyond ASCII."""
    endings = random.choice(
        ["", ", too", ' "quoted"', "\nand more", " café"], len(ids), p=[0.6, 0.25, 0.05, 0.03, 0.07]
    )
    captions = [caption + end for caption, end in zip(prose(random, len(ids), 15).to_pylist(), endings, strict=True)]
    urls = [f"https://example.com/images/{id}.jpg" for id in ids]
    scores, sizes = random.random(len(ids)).tolist(), random.integers(64, 4096, (2, len(ids))).tolist()
    return zip(ids, captions, urls, scores, *sizes, (score > 0.1 for score in scores), strict=True)


def write_csv(workload: str, random: np.random.Generator, batches: list[range], stem: Path, layout: str) -> None:
    with open(f"{stem}.csv", "w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["id", "caption", "url", "score", "width", "height", "safe"])
        for ids in batches:
            writer.writerows(table_rows(random, ids))


def main(workload: str, samples: str, layout: str, folder: str) -> None:
    shares = FILE_SHARES[layout]
    bounds = [int(samples) * share // sum(shares) for share in itertools.accumulate(shares, initial=0)]
    for number, (first, stop) in enumerate(itertools.pairwise(bounds)):
        random = np.random.default_rng([1, number])
        batches = [range(start, min(start + BATCH, stop)) for start in range(first, stop, BATCH)]
        stem = Path(folder, f"source-{number:02d}")
        write = write_csv if workload == "table" else write_parquet if workload in TABLES else write_tar
        write(workload, random, batches, stem, layout)


if __name__ == "__main__":
    main(*sys.argv[1:])
