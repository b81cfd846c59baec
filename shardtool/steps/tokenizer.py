"""A Hugging Face tokenizer, in a form that is cheap to send to workers and to load there."""

import functools
import json
import os
import pickle
import sys
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardtool.core.checksums import checksum
from shardtool.core.errors import BadInput, UsageError, require
from shardtool.documents.codec import fingerprint
from shardtool.engines.processes import in_own_process

Tokens = NDArray[np.int32]

_EXTRA = '"shardtool[tokenize]"'
_PROBES = ["A plain sentence.", " two  spaces\nand é, 漢字 "]


@dataclass(frozen=True)
class Tokenizer:
    name: str
    identity: str
    vocabulary: str  # a hash of what each id stands for, which a chat template does not change
    end_id: int
    padding_id: int
    adds_end: bool  # by itself, to every text
    has_chat_template: bool
    # Where the `tokenizers` library alone gives the same ids, workers need not import transformers and torch.
    definition: str | None = field(repr=False)
    pickled: bytes = field(repr=False)

    @classmethod
    def load(cls, given: Any) -> "Tokenizer":
        if not isinstance(given, str | os.PathLike):
            if not hasattr(given, "apply_chat_template"):
                raise UsageError(f"tokenizer must be a name, a path or one of transformers, not {given!r:.60}.")
            return _described(given, getattr(given, "name_or_path", "") or type(given).__name__)
        # Importing transformers would add hundreds of megabytes to this process for good.
        return _named(os.fspath(given)) if "transformers" in sys.modules else in_own_process(_named, os.fspath(given))

    @property
    def whole(self) -> Any:
        """The object of transformers."""
        return _unpickled(self.pickled)

    def encode(self, texts: list[str]) -> list[Tokens]:
        """Each ends with the end-of-text token."""
        if self.definition:
            encoded = (each.ids for each in _core(self.definition).encode_batch_fast(texts))
        else:
            encoded = self.whole(texts, verbose=False)["input_ids"]
        ending = [] if self.adds_end else [self.end_id]
        return [np.array(ids + ending, np.int32) for ids in encoded]


@functools.lru_cache(1)
def _unpickled(pickled: bytes) -> Any:
    _import_transformers()
    return pickle.loads(pickled)


@functools.lru_cache(1)
def _core(definition: str) -> Any:
    core = require("tokenizers", _EXTRA).Tokenizer.from_str(definition)
    core.no_truncation()
    core.no_padding()
    return core


def _import_transformers() -> Any:
    return require("transformers", _EXTRA)


def _named(name: str) -> Tokenizer:
    transformers = _import_transformers()
    if os.path.isfile(name):
        raise UsageError(f"--tokenizer takes the folder that holds {name}, whose other files name the special tokens.")
    try:
        loaded = transformers.AutoTokenizer.from_pretrained(os.path.expanduser(name), trust_remote_code=False)
    except Exception as error:  # The hub's client and the many tokenizers each have exceptions of their own.
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise BadInput(
            f"Cannot load the tokenizer {name} ({cause:.300}). Give its name on the Hugging Face Hub, or a folder that "
            "`save_pretrained` wrote."
        ) from None
    return _described(loaded, name)


def _vocabulary_hash(tokenizer: Any) -> str:
    return checksum(json.dumps(sorted(tokenizer.get_vocab().items())).encode())


def _described(tokenizer: Any, name: str) -> Tokenizer:
    end_id = tokenizer.sep_token_id if tokenizer.eos_token_id is None else tokenizer.eos_token_id
    if end_id is None:
        raise BadInput(f"The tokenizer {name} has no end-of-text token. Set its eos_token, and save it in a folder.")
    probes = [*_PROBES, f"a{tokenizer.convert_ids_to_tokens(end_id)}b"]
    expected = [tokenizer(text)["input_ids"] for text in probes]
    # A folder with a model's configuration and no vocabulary loads as a tokenizer that turns any text into nothing.
    if not tokenizer(_PROBES[0], add_special_tokens=False)["input_ids"]:
        raise BadInput(f"The tokenizer {name} has no vocabulary. Check that its tokenizer.json is there.")
    core = getattr(tokenizer, "backend_tokenizer", None)
    definition = core.to_str() if core else json.dumps(sorted(tokenizer.get_vocab().items()))
    is_enough = core and [_core(definition).encode(text).ids for text in probes] == expected
    special = {key: str(token) for key, token in tokenizer.special_tokens_map.items()}
    return Tokenizer(
        name,
        fingerprint([checksum(definition.encode()), special, tokenizer.chat_template, expected]),
        _vocabulary_hash(tokenizer),
        end_id,
        end_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id,
        expected[0][-1] == end_id != tokenizer(_PROBES[0], add_special_tokens=False)["input_ids"][-1],
        bool(tokenizer.chat_template),
        definition if is_enough else None,
        pickle.dumps(tokenizer),
    )
