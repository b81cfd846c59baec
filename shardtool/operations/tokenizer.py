"""A Hugging Face tokenizer, in a form that is cheap to send to workers and to load there."""

import functools
import gc
import itertools
import json
import operator
import os
import pickle
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardtool.core import arrays
from shardtool.core.checksums import checksum
from shardtool.core.errors import BadInput, UsageError, require
from shardtool.documents.codec import fingerprint
from shardtool.documents.index import vocabulary_hash
from shardtool.engines.processes import in_own_process
from shardtool.formats.base import BATCH_BYTES
from shardtool.operations.fast_encoding import encoder_for, obstacle_in
from shardtool.operations.token_lists import Chosen, TokenLists

Tally = Callable[[str, str, int], None]  # is told a library, why it was chosen, and for how many texts

_EXTRA = '"shardtool[tokenize]"'
_PROBES = ["A plain sentence.", " two  spaces\nand é, 漢字 "]
_WHITESPACE = "".join(filter(str.isspace, map(chr, range(0x3001))))
_TEXT_BYTES, _BYTE_BYTES = 2048, 32  # about what a text and each of its bytes take while `tokenizers` works on them


@dataclass(frozen=True)
class Tokenizer:
    name: str
    identity: str
    vocabulary: str  # a hash of what each id stands for, which a chat template does not change
    end_id: int
    padding_id: int
    largest_id: int
    end_text: str  # what stands for the end token within a text, unless nothing does
    adds_start: bool  # Whether it adds a start token to every text by itself.
    adds_end: bool
    sanitizing: str  # its settings for control tokens within messages
    has_chat_template: bool
    obstacle: str  # why gigatoken is not to be tried, if there is a reason
    # Where the `tokenizers` library alone gives the same ids, workers need not import transformers and torch.
    definition: str | None = field(repr=False)
    pickled: bytes = field(repr=False)

    @classmethod
    def load(cls, given: Any) -> "Tokenizer":
        if not isinstance(given, str | os.PathLike):
            if not hasattr(given, "apply_chat_template"):
                raise UsageError(f"tokenizer must be a name, a path or one of transformers, not {given!r:.60}.")
            return _described(given, getattr(given, "name_or_path", "") or type(given).__name__)
        if "transformers" in sys.modules:
            return _named(os.fspath(given))
        # Importing transformers would add hundreds of megabytes to this process for good.
        lean = in_own_process(functools.partial(_named_without_torch, os.getpid()), os.fspath(given))
        return lean or in_own_process(_named, os.fspath(given))

    @property
    def whole(self) -> Any:
        """The tokenizer as transformers has it. Asking for it imports transformers."""
        return _unpickled(self.pickled)

    def encode(self, texts: pa.Array, sampled: Chosen, tally: Tally) -> TokenLists:
        """The ids of each text, ending in one end-of-text token. A text from a chat template has that already.

        If gigatoken encodes them, the `sampled` ones are also encoded by `tokenizers`, and compared.
        """
        trimmed = pc.utf8_rtrim(texts, _WHITESPACE)
        if self.end_text and (are_ended := pc.ends_with(trimmed, self.end_text)).true_count:
            texts = pc.if_else(are_ended, trimmed, texts)
        lists = self.beginnings(texts, sampled, tally)
        return lists.with_id(self.end_id, True, (lists.lengths <= self.adds_start) | (lists.at(-1) != self.end_id))

    def decode(self, ids: list[int]) -> str:
        """Special tokens are written out."""
        decoder = _core(self.definition) if self.definition else self.whole
        return str(decoder.decode(ids, skip_special_tokens=False))

    def beginnings(self, texts: pa.Array, sampled: Chosen, tally: Tally) -> TokenLists:
        """The ids of each text, with no end token added, and no start token added to a text that has its own."""
        lists = self._ids(texts, sampled, tally) if len(texts) else TokenLists.of([])
        lists = lists.without_id(at_end=True) if self.adds_end else lists
        return lists.without_id(False, lists.at(0) == lists.at(1)) if self.adds_start else lists

    def _ids(self, texts: pa.Array, sampled: Chosen, tally: Tally) -> TokenLists:
        """What transformers gives, from the fastest library that gives the same."""
        library, definition = "tokenizers" if self.definition else "transformers", self.definition or ""
        fast = self.obstacle or encoder_for(definition, _core(definition))
        if isinstance(fast, str):
            tally(library, fast, len(texts))
            return self._slow_ids(texts)
        taken = fast.can_take(texts)
        tally("gigatoken", "it gave the same ids as transformers for a probe and a sample", int(taken.sum()))
        if taken.all():
            return fast.encode(texts, sampled)
        tally(library, "gigatoken may treat some of their characters or special tokens otherwise", int((~taken).sum()))
        easy, hard = (texts.filter(arrays.from_numpy(each)) for each in (taken, ~taken))
        places = np.argsort(np.argsort(~taken, kind="stable"))
        return TokenLists.joined([fast.encode(easy, sampled[taken]), self._slow_ids(hard)]).take(places)

    def _slow_ids(self, texts: pa.Array) -> TokenLists:
        def ids_of(some: list[str]) -> Any:
            if self.definition:
                return [each.ids for each in _core(self.definition).encode_batch_fast(some)]
            return self.whole(some, verbose=False)["input_ids"]

        parts = arrays.slices_by_size(_TEXT_BYTES + _BYTE_BYTES * np.diff(arrays.value_offsets(texts)), BATCH_BYTES)
        return TokenLists.joined(TokenLists.of(ids_of(texts[part].to_pylist())) for part in parts)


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


def _named_without_torch(driver: int, name: str) -> Tokenizer | None:
    """transformers takes seconds to import torch wherever that is installed. None if this tokenizer does need it."""
    if os.getpid() != driver:
        sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
        gc.disable()  # The process ends after this.
        os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"
    try:
        return _named(name)
    except (BadInput, ImportError) as error:
        if "torch" in str(error).lower():
            return None
        raise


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
    end_text = tokenizer.convert_ids_to_tokens(end_id)
    probes = [*_PROBES, f"a{end_text}b"]
    expected = [tokenizer(text)["input_ids"] for text in probes]
    # A folder with a model's configuration and no vocabulary loads as a tokenizer that turns any text into nothing.
    if not (bare := tokenizer(_PROBES[0], add_special_tokens=False)["input_ids"]):
        raise BadInput(f"The tokenizer {name} has no vocabulary. Check that its tokenizer.json is there.")
    core, vocabulary = getattr(tokenizer, "backend_tokenizer", None), tokenizer.get_vocab()
    definition = core.to_str() if core else json.dumps(sorted(vocabulary.items()))
    is_enough = core and [_core(definition).encode(text).ids for text in probes] == expected
    obstacle = obstacle_in(definition) if is_enough else "this tokenizer needs the code of its own class"
    special = {key: str(token) for key, token in tokenizer.special_tokens_map.items()}
    return Tokenizer(
        name,
        fingerprint([checksum(definition.encode()), special, tokenizer.chat_template, expected]),
        vocabulary_hash(vocabulary.items()),
        end_id,
        end_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id,
        max(len(tokenizer) - 1, *vocabulary.values(), *expected[0]),
        end_text if end_id in tokenizer(end_text, add_special_tokens=False)["input_ids"] else "",
        expected[0][0] != bare[0],
        expected[0][-1] == end_id != bare[-1],
        repr([getattr(tokenizer, setting, None) for setting in ("sanitize_control_tokens", "chat_control_tokens")]),
        bool(tokenizer.chat_template) or is_mistrals(tokenizer),
        obstacle,
        definition if is_enough else None,
        pickle.dumps(tokenizer),
    )
