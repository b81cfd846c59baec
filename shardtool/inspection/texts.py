"""Turning a dataset's tokens back into text."""

import itertools
from collections.abc import Callable, Sequence

from shardtool.core.errors import BadInput, Error
from shardtool.core.samples import INPUT_IDS, LOSS_MASK, SEQ_LENGTHS, Sample
from shardtool.documents.dataset import Dataset
from shardtool.inspection.results import Origin
from shardtool.sources.meaning import meaning_of, own_index
from shardtool.storage import Storage

Decode = Callable[[list[int]], str]

_LONGEST = 10_000  # characters of one document


def decoder_of(dataset: Dataset, root: str, storage: Storage) -> Decode | None:
    """None unless the dataset's index names a tokenizer."""
    index = own_index(dataset, root, storage)
    if index is None or not (meaning := meaning_of(index)).tokenizer:
        return None
    from shardtool.operations.tokenizer import Tokenizer

    try:
        tokenizer = Tokenizer.load(meaning.tokenizer)
    except Error as error:
        raise BadInput(f"Its tokenizer {meaning.tokenizer} cannot be loaded here: {error.fault}") from None
    if meaning.vocabulary != tokenizer.vocabulary and meaning.tokenizer_hash != tokenizer.identity:
        raise BadInput(f"The tokenizer {meaning.tokenizer} is no longer the one that its tokens were made with.")
    return tokenizer.decode


def texts_of(sample: Sample, decode: Decode | None) -> list[str]:
    """One for each document."""
    if decode is None or not isinstance(sample.get(INPUT_IDS), list):
        return []
    texts = (decode(sample[INPUT_IDS][part]) for part in _documents(sample))
    return [text if len(text) <= _LONGEST else f"{text[:_LONGEST]}... ({len(text):,} characters)" for text in texts]


def with_only(pack: Sample, origins: Sequence[Origin] | None) -> Sample:
    """A pack with just those of its documents. Any other sample stays as it is."""
    documents = [each.document for each in origins or () if each.document is not None]
    if not documents or len(documents) == len(pack.get(SEQ_LENGTHS, documents)):
        return pack
    parts = _documents(pack)
    names = pack.keys() & {INPUT_IDS, LOSS_MASK}
    tokens = {name: [item for number in documents for item in pack[name][parts[number]]] for name in names}
    return pack | tokens | {SEQ_LENGTHS: [pack[SEQ_LENGTHS][number] for number in documents]}


def _documents(sample: Sample) -> list[slice]:
    bounds = itertools.accumulate(sample.get(SEQ_LENGTHS) or [len(sample[INPUT_IDS])], initial=0)
    return list(itertools.starmap(slice, itertools.pairwise(bounds)))
