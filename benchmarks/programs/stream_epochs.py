"""Train on nothing for some epochs from a store, and report the rate, the waiting and the bytes that it sent."""

import argparse
import json
import sys
import time
from collections.abc import Iterable

from benchmarks.programs.sent_bytes import SentBytes

BATCH_SIZE = 32


def open_shardtool(options: argparse.Namespace) -> Iterable[list]:
    import shardtool

    reader = shardtool.Reader(options.source, local=options.local, batch_size=BATCH_SIZE, remainder="keep")
    return shardtool.Loader(reader, collate_fn=list, **workers(options))


def open_litdata(options: argparse.Namespace) -> Iterable[list]:
    import litdata

    # Its client would refuse the store on loopback, and it has no option for that.
    litdata.streaming.downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True
    dataset = litdata.StreamingDataset(
        options.source,
        cache_dir=options.local,
        shuffle=True,
        max_cache_size=options.cache,
        max_pre_download=options.max_pre_download,
        batch_decode=options.batch_decode,
    )
    return litdata.StreamingDataLoader(dataset, batch_size=BATCH_SIZE, collate_fn=list, **workers(options))


def workers(options: argparse.Namespace) -> dict:
    return {"num_workers": options.workers, "persistent_workers": bool(options.workers)}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", choices=["shardtool", "litdata"])
    parser.add_argument("source")
    parser.add_argument("local")
    parser.add_argument("--samples", type=int, required=True, help="in an epoch")
    parser.add_argument("--block-samples", type=int, required=True, help="waiting counts after so many")
    parser.add_argument("--counter", required=True, help="the file in which the store counts the bytes that it sends")
    parser.add_argument("--epochs", type=int, default=0, help="with 0, stop at the first batch")
    parser.add_argument("--step-seconds", type=float, default=0)
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--cache", type=int, help="for litdata, as are the next two")
    parser.add_argument("--batch-decode")
    parser.add_argument("--max-pre-download", type=int)
    return parser.parse_args()


def main() -> None:
    options = parse_arguments()
    sent = SentBytes(options.counter)
    __import__("torch")
    __import__(options.library)
    start = time.perf_counter()
    loader = {"shardtool": open_shardtool, "litdata": open_litdata}[options.library](options)
    if not options.epochs:
        next(iter(loader))
        print(json.dumps({"first_batch": time.perf_counter() - start}))
        return

    samples, trained, after_first_block, sent_by_epoch = 0, 0.0, start, []
    for epoch in range(1, options.epochs + 1):
        for batch in loader:
            samples += len(batch)
            now = time.perf_counter()
            if samples <= options.block_samples:
                trained, after_first_block = 0.0, now
            if options.step_seconds:
                time.sleep(options.step_seconds)
                trained += time.perf_counter() - now
        if samples != epoch * options.samples:
            sys.exit(f"{epoch} epochs held {samples} samples, not {epoch * options.samples}.")
        sent_by_epoch.append(sent.so_far())
    end = time.perf_counter()
    figures = {
        "rate": samples / (end - start),
        "waiting": 1 - trained / (end - after_first_block),
        "later_epoch_bytes": (sent_by_epoch[-1] - sent_by_epoch[0]) / max(1, options.epochs - 1),
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
