"""A Hugging Face tokenizer, in a form that is cheap to send to workers and to load there."""

import functools
import itertools
import json
import operator
import os
import pickle
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardtool.core.checksums import checksum
from shardtool.core.errors import BadInput, UsageError, require
from shardtool.documents.codec import fingerprint
from shardtool.documents.index import vocabulary_hash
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
    end_text: str
    adds_start: bool  # Whether it adds a start token to every text by itself.
    adds_end: bool
    sanitizing: str  # its settings for control tokens within messages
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
        """The tokenizer as transformers has it. Asking for it imports transformers."""
        return _unpickled(self.pickled)

    def encode(self, texts: list[str]) -> list[Tokens]:
        """The ids of each text, ending in one end-of-text token. A text from a chat template has that already."""
        trimmed = [bare if (bare := text.rstrip()).endswith(self.end_text) else text for text in texts]
        return [
            np.array(ids if len(ids) > self.adds_start and ids[-1] == self.end_id else [*ids, self.end_id], np.int32)
            for ids in self.beginnings(trimmed)
        ]

    def decode(self, ids: list[int]) -> str:
        """Special tokens are written out."""
        decoder = _core(self.definition) if self.definition else self.whole
        return str(decoder.decode(ids, skip_special_tokens=False))

    def beginnings(self, texts: list[str]) -> Iterator[list[int]]:
        """The ids of each text, with no end token added, and no start token added to a text that has its own."""
        if not texts:
            return
        if self.definition:
            encoded = (each.ids for each in _core(self.definition).encode_batch_fast(texts))
        else:
            encoded = self.whole(texts, verbose=False)["input_ids"]
        for ids in encoded:
            if self.adds_end:
                del ids[-1]
            yield ids[1:] if self.adds_start and ids[1:2] == ids[:1] else ids


def shared_length(one: Iterable[Any], other: Iterable[Any]) -> int:
    """The length of the beginning that the two have in common."""
    return sum(1 for _ in itertools.takewhile(bool, map(operator.eq, one, other)))


@functools.lru_cache(1)
def _unpickled(pickled: bytes) -> Any:
    require("transformers", _EXTRA)
    return pickle.loads(pickled)


@functools.lru_cache(1)
def _core(definition: str) -> Any:
    core = require("tokenizers", _EXTRA).Tokenizer.from_str(definition)
    core.no_truncation()
    core.no_padding()
    return core


def _named(name: str) -> Tokenizer:
    transformers = require("transformers", _EXTRA)
    if os.path.isfile(name):
        raise UsageError(f"--tokenizer takes the folder that holds {name}, whose other files name the special tokens.")
    own_code = (
        f"The tokenizer {name} needs code of its own, which shardtool never runs unasked. If you trust it, call "
        f"shardtool.reshard(..., tokenizer=AutoTokenizer.from_pretrained({name!r}, trust_remote_code=True)) in Python."
    )
    try:
        loaded = transformers.AutoTokenizer.from_pretrained(os.path.expanduser(name), trust_remote_code=False)
    except Exception as error:  # The hub's client and the many tokenizers each have exceptions of their own.
        if "trust_remote_code" in str(error):
            raise BadInput(own_code) from None
        cause = " ".join(str(error).split()).rstrip(".")
        advice = "Give its name on the Hugging Face Hub, or a folder that `save_pretrained` wrote."
        if isinstance(error, ImportError):
            advice = "Install what it lacks."
        raise BadInput(f"Cannot load the tokenizer {name} ({cause:.400}). {advice}") from None
    # For a known architecture, transformers puts its plain class in the place of that code, and the ids may differ.
    if type(loaded) is transformers.PreTrainedTokenizerFast and loaded.init_kwargs.get("auto_map"):
        raise BadInput(own_code)
    return _described(loaded, name)


def is_mistrals(tokenizer: Any) -> bool:
    """Whether mistral-common is its backend, which has code in the place of a chat template."""
    return hasattr(getattr(tokenizer, "tokenizer", None), "instruct_tokenizer")


def _described(tokenizer: Any, name: str) -> Tokenizer:
    if is_mistrals(tokenizer) and not hasattr(tokenizer, "special_tokens_map"):
        raise BadInput(f"The tokenizer {name} needs transformers 5. Run: pip install -U transformers mistral-common")
    end_id = tokenizer.sep_token_id if tokenizer.eos_token_id is None else tokenizer.eos_token_id
    if end_id is None:
        raise BadInput(f"The tokenizer {name} has no end-of-text token. Set its eos_token, and save it in a folder.")
    probes = [*_PROBES, f"a{tokenizer.convert_ids_to_tokens(end_id)}b"]
    expected = [tokenizer(text)["input_ids"] for text in probes]
    # A folder with a model's configuration and no vocabulary loads as a tokenizer that turns any text into nothing.
    if not (bare := tokenizer(_PROBES[0], add_special_tokens=False)["input_ids"]):
        raise BadInput(f"The tokenizer {name} has no vocabulary. Check that its tokenizer.json is there.")
    core = getattr(tokenizer, "backend_tokenizer", None)
    definition = core.to_str() if core else json.dumps(sorted(tokenizer.get_vocab().items()))
    is_enough = core and [_core(definition).encode(text).ids for text in probes] == expected
    special = {key: str(token) for key, token in tokenizer.special_tokens_map.items()}
    return Tokenizer(
        name,
        fingerprint([checksum(definition.encode()), special, tokenizer.chat_template, expected]),
        vocabulary_hash(tokenizer.get_vocab().items()),
        end_id,
        end_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id,
        tokenizer.convert_ids_to_tokens(end_id),
        expected[0][0] != bare[0],
        expected[0][-1] == end_id != bare[-1],
        repr([getattr(tokenizer, setting, None) for setting in ("sanitize_control_tokens", "chat_control_tokens")]),
        bool(tokenizer.chat_template) or is_mistrals(tokenizer),
        definition if is_enough else None,
        pickle.dumps(tokenizer),
    )
