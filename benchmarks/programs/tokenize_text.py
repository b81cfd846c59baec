"""Tokenize the `text` of Parquet files on every core: tokenize_text bare|datasets SOURCE TOKENIZER OUTPUT

`bare` only calls the tokenizer and drops the ids. `datasets` also stores them, and neither packs nor shuffles.
"""

import os
import sys
from pathlib import Path

import pyarrow.parquet as pq
from transformers import AutoTokenizer


def main(contender: str, source: str, name: str, output: str) -> None:
    tokenizer, files = AutoTokenizer.from_pretrained(name), sorted(map(str, Path(source).iterdir()))
    if contender == "bare":
        for path in files:
            for batch in pq.ParquetFile(path).iter_batches(1000, columns=["text"]):
                tokenizer(batch["text"].to_pylist(), return_attention_mask=False, verbose=False)
        return
    import datasets

    dataset = datasets.Dataset.from_parquet(files, cache_dir=output)
    dataset.map(
        lambda batch: tokenizer(batch["text"], return_attention_mask=False, verbose=False),
        batched=True,
        num_proc=len(os.sched_getaffinity(0)),
        remove_columns=dataset.column_names,
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
