"""From raw JSONL to a trained language model: filter, split, tokenize and pack in one command.

    python examples/pretrain_packed.py openai-community/gpt2

In a shell, the first step is:

    shardtool reshard raw ready --world-size 1 --map pretrain_packed:keep_english \\
        --split train=0.9,val=0.1 --tokenizer openai-community/gpt2 --pack 64
"""

import json
import random
import sys
import tempfile
from pathlib import Path

import shardtool


def keep_english(sample):
    return {"text": sample["text"].strip()} if sample["language"] == "en" else None


def write_raw(folder):
    chance, words = random.Random(0), ["one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"]
    folder.mkdir()
    with open(folder / "pages.jsonl", "w") as file:
        for number in range(400):
            text = " ".join(words[: chance.randint(3, 10)])
            print(
                json.dumps({"text": f"{number}: {text}\n", "language": chance.choice(["en", "en", "en", "xx"])}),
                file=file,
            )


def main(tokenizer, folder):
    import torch
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

    write_raw(folder / "raw")
    operations = {"map": keep_english, "split": {"train": 0.9, "val": 0.1}, "tokenizer": tokenizer, "pack": 64}
    ready = shardtool.reshard(folder / "raw", folder / "ready", world_size=1, **operations)
    print(f"{ready.documents} documents of {ready.tokens} tokens in {ready.samples} packs, {ready.fill:.0%} full")

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(AutoTokenizer.from_pretrained(tokenizer)), **sizes)).to(device)

    loaders = {}
    for name, split in ready.splits.items():
        shardtool.stage(split.manifest, to=folder / "local")
        reader = shardtool.Reader(split.manifest, local=folder / "local", batch_size=4, batch_format="numpy")
        loaders[name] = shardtool.Loader(reader, collate_fn=shardtool.packed_collator(model))

    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-2)
    for epoch in range(3):
        for batch in loaders["train"]:
            optimizer.zero_grad()
            model(**batch.to(device)).loss.backward()
            optimizer.step()
        with torch.no_grad():
            losses = [model(**batch.to(device)).loss.item() for batch in loaders["val"]]
        print(f"epoch {epoch}: validation loss {sum(losses) / len(losses):.3f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(sys.argv[1], Path(name))
