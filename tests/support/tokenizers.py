"""Tokenizers for tests. `python -m tests.support.tokenizers FOLDER` downloads the real ones."""

import sys
from pathlib import Path

import pytest

REAL = {"gpt2": "openai-community/gpt2", "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct"}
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


def bytewise(folder, template=None):
    """A token for each byte, saved in `folder`."""
    import tokenizers
    import transformers

    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({each: n for n, each in enumerate(alphabet)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens(["<|end|>", "<|start|>"])
    core.enable_truncation(16)  # Some published tokenizers come with this, and it must not cut a document.
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|end|>")
    tokenizer.chat_template = template and TEMPLATES[template]
    tokenizer.save_pretrained(folder)
    return tokenizer


if __name__ == "__main__":
    from huggingface_hub import snapshot_download

    partial = Path(f"{sys.argv[1]}.partial")
    for name, repository in REAL.items():
        files = ["config.json", "tokenizer*.json", "special_tokens_map.json"]
        snapshot_download(repository, local_dir=partial / name, allow_patterns=files)
    partial.rename(sys.argv[1])
