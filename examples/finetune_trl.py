"""Fine-tunes on raw chats with TRL's SFT, and then on preferences with its DPO.

    python examples/finetune_trl.py HuggingFaceTB/SmolLM2-135M-Instruct

It uses that model's tokenizer and a tiny model of its own. For a real run, give SFTTrainer the model's name.
"""

import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM
from trl import DPOConfig, SFTConfig

import shardtool
from shardtool.adapters.trl import DPOTrainer, SFTTrainer


def preferences():
    for number in range(100):
        yield {
            "prompt": [{"role": "user", "content": f"Is {number} a number?"}],
            "chosen": [{"role": "assistant", "content": "Yes, it is."}],
            "rejected": [{"role": "assistant", "content": "No, it is not."}],
        }


def chosen_answer(row):
    return {"prompt": row["prompt"], "completion": row["chosen"]}


def fit(name, trainer):
    before = trainer.evaluate()["eval_loss"]
    trainer.train()  # or resume_from_checkpoint=True
    print(f"{name}: loss {before:.3f} before, and loss {trainer.evaluate()['eval_loss']:.3f} after")
    trainer.save_model()


def main(tokenizer_name, folder):
    ready = shardtool.reshard(preferences(), folder / "ready", world_size=1, jobs=1, split="train=0.8,val=0.2")
    for split in ready.splits.values():
        shardtool.stage(split.manifest, to=folder / "local")

    def readers(transform=None):
        manifests = (ready.splits[name].manifest for name in ("train", "val"))
        return [shardtool.Reader(each, local=folder / "local", batch_size=4, transform=transform) for each in manifests]

    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_name)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **sizes))
    options = {"per_device_train_batch_size": 4, "num_train_epochs": 1, "use_cpu": not torch.cuda.is_available()}

    train, val = readers(chosen_answer)
    args = SFTConfig(str(folder / "sft"), learning_rate=5e-2, **options)
    trainer = SFTTrainer(model, args, train_dataset=train, eval_dataset=val, processing_class=tokenizer)
    fit("SFT", trainer)

    train, val = readers()
    args = DPOConfig(str(folder / "dpo"), learning_rate=1e-2, **options)
    fit("DPO", DPOTrainer(str(folder / "sft"), args=args, train_dataset=train, eval_dataset=val))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(sys.argv[1], Path(name))
