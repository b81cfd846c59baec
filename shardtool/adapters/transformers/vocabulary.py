"""Whether tokenized samples were made for the tokenizer and the model that they are to train."""

import contextlib
from collections.abc import Iterator
from typing import Any

from shardtool.core import urls
from shardtool.core.errors import Error, UsageError
from shardtool.core.samples import INPUT_IDS
from shardtool.documents.index import Meaning, vocabulary_hash
from shardtool.reader.reader import Reader
from shardtool.sources.meaning import index_in, meaning_of
from shardtool.storage import Storage

_MOST_ADDED = 300  # With more added tokens, any tokenizer passes, since each costs a hash of the whole vocabulary.


def embedded_ids(model: Any) -> int | None:
    """The count of token ids, or None for a model that takes other media too, whose ids may exceed its embeddings."""
    with contextlib.suppress(NotImplementedError):
        count = getattr(model.get_input_embeddings(), "num_embeddings", None)
        if count and model.config.get_text_config() is model.config:
            return int(max(count, getattr(model.config, "vocab_size", None) or 0))  # The embedding may be one part.
    return None


def check_tokenizer(reader: Reader, tokenizer: Any) -> None:
    if reader.transform is not None or not hasattr(tokenizer, "get_vocab"):  # A transform may give other ids.
        return
    for vocabulary, name in {each.vocabulary: each.tokenizer for each in _meanings(reader)}.items():
        if vocabulary and not _may_have_grown_from(vocabulary, tokenizer):
            raise UsageError(
                f"The data was tokenized with {name}, but processing_class has another vocabulary, so the ids would "
                "stand for other tokens. Pass that tokenizer if it is the model's, or else run `reshard` with the "
                "model's as --tokenizer."
            )


def _meanings(reader: Reader) -> Iterator[Meaning]:
    """Only an index names the tokenizer. Training must not depend on it, so it counts only if it is at hand."""
    for dataset in reader.manifest.datasets:
        root = dataset.named_from(reader._url)
        if urls.is_local(root) and INPUT_IDS in (dataset.columns or [INPUT_IDS]):
            with contextlib.suppress(Error, OSError):
                index = index_in(root, Storage())
                if index and dataset.shards[0].hash in {shard.hash for shard in index.dataset.shards}:
                    yield meaning_of(index)


def _may_have_grown_from(vocabulary: str, tokenizer: Any) -> bool:
    """Tokens that are added get the next ids, and so leave the meaning of all others as it was."""
    tokens = sorted(tokenizer.get_vocab().items())
    size = max(number for _, number in tokens) + 1
    ends = range(size, min(size, tokenizer.vocab_size) - 1, -1)
    hashes = (vocabulary_hash(each for each in tokens if each[1] < end) for end in ends)
    return len(ends) > _MOST_ADDED or vocabulary in hashes
