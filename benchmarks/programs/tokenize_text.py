"""Tokenize Parquet files on every core: tokenize_text bare|wrapped|datasets|chats SOURCE TOKENIZER OUTPUT

`bare` calls the `tokenizers` library on their `text` in its fastest way, and drops the ids. `wrapped` calls it through
transformers, as most programs do. `datasets` also stores the ids, and `chats` does so for `messages`, with no loss
mask. None of them packs or shuffles.
"""

import os
import sys
from collections.abc import Callable
from pathlib import Path

import pyarrow.parquet as pq


def encode_all(files: list[str], encode: Callable[[list[str]], object]) -> None:
    for path in files:
        for batch in pq.ParquetFile(path).iter_batches(1000, columns=["text"]):
            encode(batch["text"].to_pylist())


def main(contender: str, source: str, name: str, output: str) -> None:
    files = sorted(map(str, Path(source).iterdir()))
    if contender == "bare":
        from tokenizers import Tokenizer

        encode_all(files, Tokenizer.from_file(f"{name}/tokenizer.json").encode_batch_fast)
        return
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name)
    if contender == "wrapped":
        encode_all(files, lambda texts: tokenizer(texts, return_attention_mask=False, verbose=False))
        return
    import datasets

    def encode(batch: dict[str, list[object]]) -> object:
        if contender == "chats":
            return {"input_ids": tokenizer.apply_chat_template(batch["messages"], return_dict=False)}
        return tokenizer(batch["text"], return_attention_mask=False, verbose=False)

    dataset = datasets.Dataset.from_parquet(files, cache_dir=output)
    dataset.map(encode, batched=True, num_proc=len(os.sched_getaffinity(0)), remove_columns=dataset.column_names)


if __name__ == "__main__":
    main(*sys.argv[1:])
