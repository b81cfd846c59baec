"""What torchtitan and Megatron-LM need to read a run. These functions are tested, but not within either framework."""

import torch

import shardtool

MANIFEST, LOCAL = "run.json", "run-disk"


def shifted(batch):
    return {name: torch.from_numpy(each) for name, each in shardtool.packed_arrays(batch, shift=True).items()}


def titan_batch(batch):
    rows = shifted(batch)
    return {"input": rows["input_ids"], "positions": rows["position_ids"]}, rows["labels"]


def build_dataloader(dp_world_size, dp_rank, tokenizer, job_config):
    size, place = job_config.training.local_batch_size, {"rank": dp_rank, "world_size": dp_world_size}
    reader = shardtool.Reader(MANIFEST, local=LOCAL, batch_size=size, remainder="mask", **place)
    return shardtool.Loader(reader, collate_fn=titan_batch)


def micro_batches(args, rank, ranks):
    size = args.micro_batch_size
    reader = shardtool.Reader(MANIFEST, local=LOCAL, batch_size=size, remainder="mask", rank=rank, world_size=ranks)
    reader.seek(0, args.consumed_train_samples // (size * ranks))
    for rows in map(shifted, reader):
        targets = {"labels": rows["labels"].clamp(min=0), "loss_mask": (rows["labels"] >= 0).float()}
        yield {"tokens": rows["input_ids"], "position_ids": rows["position_ids"], **targets}
