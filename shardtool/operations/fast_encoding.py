"""Encoding with gigatoken, wherever it can be shown to give the ids that `tokenizers` gives.

It is many times as fast, but the two do differ, and too rarely for a sample to show. So there are four guards:

1. `obstacle_in` admits only the settings that gigatoken follows. It ignores others without a word.
2. Each process tries it on hard texts.
3. A text is left to `tokenizers` if it needs normalizing, has an added token with rules of its own, or has a character
   that the two split differently, as they know different versions of Unicode. Each is tried when it is first met.
4. All ids must spell their texts, and a sample of the texts is encoded by both. A difference there is of an unknown
   kind, so it raises `IdsDiffer`, and nothing that gigatoken has made may be kept.
"""

import contextlib
import functools
import json
import mmap
import os
import random
import unicodedata
from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardtool.core import arrays
from shardtool.core.allocator import keep_freed_memory
from shardtool.core.errors import BadInput
from shardtool.core.hashing import hash_numbers
from shardtool.core.runs import Indices
from shardtool.operations.token_lists import Chosen, TokenLists

_SWITCH = "SHARDTOOL_NO_GIGATOKEN"
SWITCHED_OFF = f"{_SWITCH} is set"
HELD_BYTES = 220_000_000  # the most that it adds to a worker: its tables, and its cache of words while that doubles

_CACHE_BYTES = 64 * 2**20
_CACHE_PER_BYTE = 8  # what text of nothing but new words adds to the cache
_STEP_BYTES = 2**20  # of text, between two looks at the cache
_SAMPLED_FIRST, _SAMPLED_ONE_IN = 32, 256

# How a character is split from these neighbours tells whether it counts as a letter, capital, digit, sign or space.
_NEIGHBOURS = "a{0}a A{0}A a{0}A 1{0}1 !{0}! a'{0}a  {0}  \n{0}\n"
_UNTRIED, _ALIKE, _UNLIKE = range(3)
_HARD_PIECES = (
    *("The", " quick", "HTTPServer", "naïve", "Straße", "привет", "漢字かな", "한글", "हिन्दी", "ไทย", "عَرَبِيّ"),
    *("'s", "'LL", "'ve", "'", "1", "2024", "3.14159", "٣", "½", "x\u0302", "\u0301", "🙂", "👩\u200d💻", "\ufeff"),
    *(" ", " ", "    ", "\t", "\n", "\r\n", "\n\n", "\xa0", "\u3000", "\0"),
    *("def f(x):", "://", "/", "...", "====", "_"),
)


class IdsDiffer(BadInput):
    def __init__(self, reason: str) -> None:
        super().__init__(f"{reason}, so nothing was written.", f"Run it again with {_SWITCH}=1 in the environment.")
        self.reason = reason

    def __reduce__(self) -> tuple[type["IdsDiffer"], tuple[str]]:
        return IdsDiffer, (self.reason,)


class _Model(msgspec.Struct):
    type: str = ""
    byte_fallback: bool = False
    dropout: float | None = None
    continuing_subword_prefix: str | None = None
    end_of_word_suffix: str | None = None


class _Definition(msgspec.Struct):
    """A tokenizer.json without its vocabulary."""

    model: _Model
    added_tokens: list[dict[str, Any]]
    normalizer: dict[str, Any] | None
    pre_tokenizer: dict[str, Any] | None


def obstacle_in(definition: str) -> str:
    """Why gigatoken is not to be tried on this tokenizer, or else nothing."""
    parsed = msgspec.json.decode(definition, type=_Definition)
    model, normalizer, splitter = parsed.model, parsed.normalizer or {}, parsed.pre_tokenizer or {}
    *splits, last = splitter.get("pretokenizers") or [splitter]
    if model.type != "BPE" or model.byte_fallback or last.get("type") != "ByteLevel":
        return "gigatoken is used only for byte-level BPE"
    if model.dropout or model.continuing_subword_prefix or model.end_of_word_suffix:
        return "gigatoken does not follow this tokenizer's settings for BPE"
    if any(each["type"] != "NFC" for each in normalizer.get("normalizers", [normalizer] if normalizer else [])):
        return "gigatoken lacks this tokenizer's normalizer"
    keeps_matches = ("Isolated", False), ("Removed", True)
    are_regexes = all(
        "Regex" in each.get("pattern", ()) and (each["behavior"], each["invert"]) in keeps_matches for each in splits
    )
    if not are_regexes or last["add_prefix_space"] or last["use_regex"] == bool(splits):
        return "gigatoken does not split words as this tokenizer does"
    return SWITCHED_OFF if os.environ.get(_SWITCH) else ""


def are_sampled(source: int, rows: Indices) -> Chosen:
    """Which rows of a source file both libraries encode.

    Every run of a job has the same sample, however it divides the work. So a rerun finds any difference again, and
    the shards that it keeps were written after the whole sample had passed.
    """
    by_chance: Chosen = hash_numbers(source, rows) % _SAMPLED_ONE_IN == 0
    return by_chance if source else by_chance | (rows < _SAMPLED_FIRST)


@functools.lru_cache(1)
def encoder_for(definition: str, core: Any) -> "FastEncoder | str":
    """This process's encoder, or why it has none. `core` is the same tokenizer in `tokenizers`."""
    try:
        encoder = FastEncoder(definition, core)
        return encoder if encoder.passes_probe() else "gigatoken gave other ids for a probe of hard texts"
    except ModuleNotFoundError as error:
        return f"{error.name} is not installed"
    except Exception as error:  # It has no exceptions of its own.
        return f"gigatoken cannot load this tokenizer ({str(error).splitlines()[0]:.100})"


class FastEncoder:
    def __init__(self, definition: str, core: Any) -> None:
        parsed = msgspec.json.decode(definition, type=_Definition)
        self._definition, self._core = definition, core
        keep_freed_memory()  # Or else the pages of each result would count as growth of the cache.
        self._start_afresh()
        self._splitter, self._normalizes = parsed.pre_tokenizer, bool(parsed.normalizer)
        self._plain_tokens, others = _plain_and_other(parsed.added_tokens)
        self._other_tokens = "|".join("".join(rf"\x{{{ord(letter):x}}}" for letter in each) for each in others)
        self._characters = np.full(0x110000, _UNTRIED, np.uint8)
        self._characters[:128] = _ALIKE  # The probe covers these.
        framed = core.encode("a")  # gigatoken leaves out the tokens that are put around each text.
        own = [place for place, text in enumerate(framed.sequence_ids) if text is not None]
        self._before, self._after = framed.ids[: own[0]], framed.ids[own[-1] + 1 :]

    def passes_probe(self) -> bool:
        choose = random.Random(0).choices
        hard = ["", *(_NEIGHBOURS.format(chr(code)) for code in range(128)), "ab" * 1000, "-" * 999, " " * 999 + "a"]
        hard += [f"{each}a{each} {each}{each}  \n{each}'s" for each in self._plain_tokens]
        texts = arrays.from_texts(hard + ["".join(choose(_HARD_PIECES, k=1 + n % 30)) for n in range(200)])
        texts = texts.filter(arrays.from_numpy(self.can_take(texts)))
        return self._first_difference(texts, self._framed(self._bare(texts))) is None

    def can_take(self, texts: pa.Array) -> Chosen:
        taken = np.ones(len(texts), np.bool_)
        if self._other_tokens:
            taken &= ~arrays.to_numpy(pc.match_substring_regex(texts, self._other_tokens))
        foreign = np.flatnonzero(~arrays.to_numpy(pc.string_is_ascii(texts)))
        if not len(foreign):
            return taken
        texts = texts.take(arrays.from_numpy(foreign))
        codes = np.frombuffer(str(arrays.value_bytes(texts), "utf-8").encode("utf-32-le"), "<u4")
        known = self._characters.take(codes)
        if (known == _UNTRIED).any():
            self._try_characters(np.unique(codes[known == _UNTRIED]).tolist())
            known = self._characters.take(codes)
        ends = np.cumsum(arrays.to_numpy(pc.utf8_length(texts)))
        taken[foreign[ends.searchsorted(np.flatnonzero(known == _UNLIKE), side="right")]] = False
        if self._normalizes:  # Text that is normal for Python's version of Unicode is normal for any other.
            taken[foreign] &= [unicodedata.is_normalized("NFC", each) for each in texts.to_pylist()]
        return taken

    def encode(self, texts: pa.Array, sampled: Chosen) -> TokenLists:
        """For texts that it `can_take`."""
        sizes, parts = np.diff(arrays.value_offsets(texts)), []
        for part in arrays.slices_by_size(sizes, _STEP_BYTES):
            parts.append(bare := self._bare(texts[part]))
            if self._library.decode(bare.ids.view(np.uint32)) != bytes(arrays.value_bytes(texts[part])):
                raise IdsDiffer("gigatoken gave ids that do not spell their text")
        lists = self._framed(TokenLists.joined(parts))
        compared = np.flatnonzero(sampled)
        text = self._first_difference(texts.take(arrays.from_numpy(compared)), lists.take(compared))
        if text is not None:
            raise IdsDiffer(f"gigatoken gave other ids than transformers for the text {text!r:.60}")
        return lists

    def _bare(self, texts: pa.Array) -> TokenLists:
        if self._cache_bytes > _CACHE_BYTES:
            self._start_afresh()
        # The cache does not tell its size, so it is taken to be what the process grows by while gigatoken runs.
        before, lists = _resident_bytes(), _encoded(self._library, texts)
        self._cache_bytes += _resident_bytes() - before if before else _CACHE_PER_BYTE * texts.nbytes
        return lists

    def _framed(self, lists: TokenLists) -> TokenLists:
        for token in reversed(self._before):
            lists = lists.with_id(token, at_end=False)
        for token in self._after:
            lists = lists.with_id(token, at_end=True)
        return lists

    def _first_difference(self, texts: pa.Array, lists: TokenLists) -> str | None:
        pairs = zip(texts.to_pylist(), lists, strict=True)
        return next((text for text, ids in pairs if self._core.encode_batch_fast([text])[0].ids != ids.tolist()), None)

    def _start_afresh(self) -> None:
        """Its cache of words has no limit, and cannot be emptied in any other way."""
        import gigatoken

        self._library: Any = None
        self._library = gigatoken.Tokenizer.from_json(self._definition)
        _encoded(self._library, arrays.from_texts(["a"]))  # This makes the cache.
        self._cache_bytes = 0

    def _try_characters(self, codes: list[int]) -> None:
        are_alike = _comparer_of_splits(json.dumps(self._splitter))
        for code in codes:
            is_unknown = self._normalizes and unicodedata.category(chr(code)) == "Cn"
            self._characters[code] = _ALIKE if not is_unknown and are_alike(_NEIGHBOURS.format(chr(code))) else _UNLIKE


def _resident_bytes() -> int:
    """This process's memory, or 0 where the system does not tell it."""
    with contextlib.suppress(OSError), open("/proc/self/statm") as numbers:
        return int(numbers.read().split()[1]) * mmap.PAGESIZE
    return 0


def _plain_and_other(tokens: list[dict[str, Any]]) -> tuple[list[str], list[str]]:
    """The added tokens that are simply matched in the text, all in one pass, and the texts of the others."""
    plain, others = [], []
    for token in tokens:
        text, normal = token["content"], unicodedata.normalize("NFC", token["content"])
        has_rules = token["lstrip"] or token["rstrip"] or token["single_word"] or text != normal
        if has_rules or token["normalized"] != tokens[0]["normalized"]:
            others += [text, normal]
        else:
            plain.append(text)
    return plain, others


def _encoded(library: Any, texts: pa.Array) -> TokenLists:
    import awkward

    sizes, data = np.diff(arrays.value_offsets(texts)), np.frombuffer(arrays.value_bytes(texts), np.uint8)
    made = library.encode_batch(awkward.unflatten(data, sizes), parallel=False).layout.to_ListOffsetArray64(True)
    return TokenLists(np.diff(made.offsets.data), made.content.data.view(np.int32))


@functools.lru_cache(1)
def _comparer_of_splits(splitter: str) -> Callable[[str], bool]:
    """Tells whether the two libraries split a text into the same words.

    gigatoken shows only ids, and a real vocabulary hides most splits. In this one, each neighbour merges with any byte
    of another character unless a split parts them.
    """
    import gigatoken
    import tokenizers

    as_bytes = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    neighbours = sorted(set(as_bytes.pre_tokenize_str(_NEIGHBOURS.format(""))[0][0]))
    alphabet = sorted(as_bytes.alphabet())
    merges = sorted({pair for one in neighbours for other in alphabet for pair in ((one, other), (other, one))})
    vocabulary = {token: number for number, token in enumerate([*alphabet, *map("".join, merges)])}
    model = {"type": "BPE", "vocab": vocabulary, "merges": merges}
    definition = json.dumps({"model": model, "pre_tokenizer": json.loads(splitter)})
    slow, fast = tokenizers.Tokenizer.from_str(definition), gigatoken.Tokenizer.from_json(definition)
    return lambda text: bool(slow.encode(text).ids == fast.encode(text).tolist())
