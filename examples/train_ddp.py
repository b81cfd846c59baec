"""Trains a small language model with DDP. Stop it at any time, and the same command carries on exactly.

    torchrun --nproc-per-node 2 examples/train_ddp.py even/manifest.json local

make_tokens.py shows how to prepare the data.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from tiny_lm import TinyLM

import shardtool


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifest")
    parser.add_argument("local", help="the folder that `shardtool stage` has filled")
    parser.add_argument("--validation", help="another manifest staged there (default: the training one)")
    parser.add_argument("--checkpoint", type=Path, default="checkpoint.pt", help="on storage that all nodes share")
    parser.add_argument("--save-every", type=int, default=10, metavar="STEPS")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--workers", type=int, default=1)
    return parser.parse_args()


@torch.no_grad()
def validate(model, loader, device):
    """The mean loss, with each sample counted once on any number of ranks."""
    model.eval()
    totals = torch.zeros(2, device=device)
    for batch in loader:
        losses = model(batch["input_ids"].to(device))
        totals += torch.stack([losses.sum(), losses.new_tensor(len(losses))])  # Batches may differ in size.
    dist.all_reduce(totals)
    model.train()
    return (totals[0] / totals[1]).item()


def save(path, step, parts):
    partial = path.with_suffix(".partial")
    torch.save({"step": step} | {name: part.state_dict() for name, part in parts.items()}, partial)
    partial.replace(path)


def main():
    args = parse_arguments()
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)

    options = {"local": args.local, "batch_size": args.batch_size, "batch_format": "numpy"}
    loader = shardtool.Loader(shardtool.Reader(args.manifest, **options), num_workers=args.workers)
    validation = shardtool.Loader(shardtool.Reader(args.validation or args.manifest, **options))

    torch.manual_seed(0)
    model = TinyLM().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    parts, step = {"model": model, "optimizer": optimizer, "data": loader}, 0
    if args.checkpoint.exists():
        checkpoint = torch.load(args.checkpoint, map_location="cpu")
        step = checkpoint["step"]
        for name, part in parts.items():
            part.load_state_dict(checkpoint[name])

    # A process group that outlives the program can abort it at exit. The first optimizer imports a part of torch that
    # would keep the group forever, so the group is started after it.
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    parallel_model = torch.nn.parallel.DistributedDataParallel(model)

    for epoch in range(loader.epoch, args.epochs):
        loader.set_epoch(epoch)
        for batch in loader:
            torch.manual_seed(step * dist.get_world_size() + dist.get_rank())  # so that dropout resumes too
            optimizer.zero_grad()
            parallel_model(batch["input_ids"].to(device)).mean().backward()
            optimizer.step()
            step += 1
            if step % args.save_every == 0 and dist.get_rank() == 0:  # the state is the same on every rank
                save(args.checkpoint, step, parts)
        loss = validate(model, validation, device)
        if dist.get_rank() == 0:
            print(f"epoch {epoch}, step {step}: validation loss {loss:.4f}", flush=True)
    del parallel_model  # It holds the group too.
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
