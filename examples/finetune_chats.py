"""Fine-tunes on packed chats with the Hugging Face Trainer. Only the assistant's turns count towards the loss.

    python examples/finetune_chats.py HuggingFaceTB/SmolLM2-135M-Instruct

It uses that model's tokenizer and a tiny model of its own. For a real run, load the model with `from_pretrained`.
"""

import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM, TrainingArguments

import shardtool
from shardtool.adapters.transformers import Trainer


def chats():
    for number in range(200):
        question = {"role": "user", "content": f"Is {number} a number?"}
        yield {"messages": [question, {"role": "assistant", "content": "Yes, it is."}]}


def main(tokenizer, folder):
    operations = {"split": "train=0.9,val=0.1", "tokenizer": tokenizer, "text_column": "messages", "pack": 128}
    ready = shardtool.reshard(chats(), folder / "ready", world_size=1, jobs=1, **operations)
    readers = {}
    for name, split in ready.splits.items():
        shardtool.stage(split.manifest, to=folder / "local")
        readers[name] = shardtool.Reader(split.manifest, local=folder / "local", batch_size=4)

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(AutoTokenizer.from_pretrained(tokenizer)), **sizes))
    options = {"per_device_train_batch_size": 4, "learning_rate": 3e-2, "num_train_epochs": 2, "save_strategy": "no"}
    args = TrainingArguments(folder / "checkpoints", use_cpu=not torch.cuda.is_available(), **options)
    trainer = Trainer(model, args, train_dataset=readers["train"], eval_dataset=readers["val"])
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    print(f"loss {before:.3f} before, and loss {trainer.evaluate()['eval_loss']:.3f} after")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(sys.argv[1], Path(name))
