"""Tiny language models, tokenized samples, and the loss that they should give."""

import random

import torch
import transformers

import shardtool
from tests.adapters.job import Job

VOCABULARY = 260  # which holds the bytewise tokenizer's
_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "intermediate_size": 16,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
_LINEAR = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 8,
    **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim"], 4),
    **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], 2),
}
_OWN_SIZES = {
    "opt": {"ffn_dim": 16, "word_embed_proj_dim": 16},
    "gptj": {"rotary_dim": 4},
    "qwen3_moe": _EXPERTS,
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"], "mamba_n_heads": 2, "mamba_chunk_size": 8},
    "qwen3_5_text": _LINEAR,
    "qwen3_next": _LINEAR | _EXPERTS,
}


def tiny(kind="llama", seed=0, **options):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(kind, **_SIZES | _OWN_SIZES.get(kind, {}) | options)
    return transformers.AutoModelForCausalLM.from_config(config)


def documents(count):
    """Each has a masked prompt and an answer, of various lengths. Its first token is its number plus 3."""
    chance = random.Random(0)
    for number in range(count):
        prompt, answer = chance.randint(2, 6), chance.randint(1, 7)
        ids = [number + 3, *chance.choices(range(3, VOCABULARY), k=prompt + answer - 1)]
        yield {"input_ids": ids, "loss_mask": [False] * prompt + [True] * answer}


DOCUMENTS = list(documents(30))


def staged(folder, rows, world_size=1, **operations):
    shardtool.stage(
        shardtool.reshard(list(rows), folder / "even", world_size=world_size, jobs=1, **operations).manifest,
        to=folder / "local",
    )
    return Job(folder)


def loss_alone(model, samples):
    """The mean over all trained tokens, with the model run on each document by itself."""
    losses = []
    for sample in samples:
        ids = torch.tensor(sample["input_ids"])
        with torch.no_grad():
            logits = model.eval()(input_ids=ids[None], use_cache=False).logits[0]
        is_trained = torch.tensor(sample.get("loss_mask", [True] * len(ids)))[1:]
        losses.append(torch.nn.functional.cross_entropy(logits[:-1], ids[1:], reduction="none")[is_trained])
    return torch.cat(losses).mean().item()


def arguments(output, kind=transformers.TrainingArguments, batch_size=4, **options):
    defaults = {"save_strategy": "no", "use_cpu": True, "bf16": False, "disable_tqdm": True, "num_train_epochs": 1}
    return kind(str(output), per_device_train_batch_size=batch_size, **defaults | options)


def same_weights(model, other):
    return all(map(torch.equal, model.state_dict().values(), other.state_dict().values()))
