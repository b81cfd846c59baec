"""Tokenizers for tests. `python -m tests.support.tokenizers FOLDER` downloads the real ones."""

import itertools
import sys
from pathlib import Path

import pytest

REAL = {
    "gpt2": "openai-community/gpt2",
    "roberta": "FacebookAI/roberta-base",
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "t5": "google-t5/t5-small",
}
FOLDER = Path(__file__).parents[2] / ".tools/tokenizers"

_TURN = "<|start|>{{ message.role }}\n{{ message.content }}<|end|>\n"
_PROMPT = "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
TEMPLATES = {
    "unmarked": "{% for message in messages %}" + _TURN + "{% endfor %}" + _PROMPT,
    "marked": (
        "{% for message in messages %}{% if message.role == 'assistant' %}<|start|>assistant\n"
        "{% generation %}{{ message.content }}<|end|>\n{% endgeneration %}{% else %}"
        + _TURN
        + "{% endif %}{% endfor %}"
    )
    + _PROMPT,
    # As with reasoning models, the last turn is written differently from the same turn in a longer chat.
    "rewriting": (
        "{% for message in messages %}<|start|>{{ message.role }}\n{% if loop.last %}(last){% endif %}"
        "{{ message.content }}<|end|>\n{% endfor %}" + _PROMPT
    ),
}


def real(name):
    if not (FOLDER / name).is_dir():
        pytest.skip(f"the tokenizer {REAL[name]} has not been downloaded")
    return FOLDER / name


def bytewise(folder, template=None, special=("<|end|>", "<|start|>"), adds_start=False, **settings):
    """A token for each byte, saved in `folder`. The template is a name in TEMPLATES, or its own source."""
    import tokenizers
    import transformers

    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({each: n for n, each in enumerate(alphabet)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens(list(special))
    if adds_start:
        start = [("<|start|>", core.token_to_id("<|start|>"))]
        core.post_processor = tokenizers.processors.TemplateProcessing("<|start|> $A", special_tokens=start)
    core.enable_truncation(16)  # Some published tokenizers come with this, and it must not cut a document.
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, **{"eos_token": "<|end|>", **settings})
    tokenizer.chat_template = TEMPLATES.get(template, template)
    tokenizer.save_pretrained(folder)
    return tokenizer


def runs(tokenizer, ids, mask):
    """The text in stretches, each with whether it is trained on."""
    groups = itertools.groupby(zip(ids, mask, strict=True), lambda pair: bool(pair[1]))
    return [(is_trained, tokenizer.decode([int(token) for token, _ in group])) for is_trained, group in groups]


def shown(tokenizer, sample):
    """The text, with what is trained on in [[brackets]]."""
    stretches = runs(tokenizer, sample["input_ids"], sample["loss_mask"])
    return "".join(f"[[{text}]]" if is_trained else text for is_trained, text in stretches)


if __name__ == "__main__":
    from huggingface_hub import snapshot_download

    partial = Path(f"{sys.argv[1]}.partial")
    for name, repository in REAL.items():
        files = ["config.json", "tokenizer*.json", "special_tokens_map.json"]
        snapshot_download(repository, local_dir=partial / name, allow_patterns=files)
    partial.rename(sys.argv[1])
