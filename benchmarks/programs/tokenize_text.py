"""Tokenize Parquet files on every core: tokenize_text bare|datasets|chats SOURCE TOKENIZER OUTPUT

`bare` only calls the `tokenizers` library on their `text`, in its fastest way, and drops the ids. `datasets` also
stores them. `chats` does that for their `messages`, with no loss mask. None of them packs or shuffles.
"""

import os
import sys
from pathlib import Path

import pyarrow.parquet as pq


def bare(files: list[str], name: str) -> None:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(f"{name}/tokenizer.json")
    for path in files:
        for batch in pq.ParquetFile(path).iter_batches(1000, columns=["text"]):
            tokenizer.encode_batch_fast(batch["text"].to_pylist())


def main(contender: str, source: str, name: str, output: str) -> None:
    files = sorted(map(str, Path(source).iterdir()))
    if contender == "bare":
        return bare(files, name)
    import datasets
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name)

    def encode(batch: dict[str, list[object]]) -> object:
        if contender == "chats":
            return {"input_ids": tokenizer.apply_chat_template(batch["messages"], return_dict=False)}
        return tokenizer(batch["text"], return_attention_mask=False, verbose=False)

    dataset = datasets.Dataset.from_parquet(files, cache_dir=output)
    dataset.map(encode, batched=True, num_proc=len(os.sched_getaffinity(0)), remove_columns=dataset.column_names)


if __name__ == "__main__":
    main(*sys.argv[1:])
