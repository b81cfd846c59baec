"""The ways in which people spell a split in the name of a folder or a file."""

import re
from collections import Counter
from collections.abc import Sequence

from shardtool.core import urls
from shardtool.sources.listing import natural_key

# A word begins and ends at anything but a letter, or where the case changes, as in `cifarTrainSet`.
_WORD = re.compile(
    r"(?:(?<![A-Za-z])|(?<=[a-z])(?=[A-Z]))"
    r"(?i:(trainval|train|test|val|dev|eval|holdout|heldout|unlabell?ed|unsupervised)"
    r"(?:(?<=train)ing|(?<=test)ing|(?<=val)id(?:ation)?|(?<=eval)uation)?(?:set|data|split)?)"
    r"(?:(?![A-Za-z])|(?<=[a-z])(?=[A-Z]))"
)
# The words that follow, as in `test_matched-00000`, up to the first that numbers the file.
_QUALIFIERS = re.compile(r"(?:[-_]?(?!(?i:part|shard|chunk)(?![a-z]))[A-Za-z]+(?=[-_.]|$))*")
_HIVE_KEY = re.compile(r"^(?i:split|set|subset|partition)=")
_HUB_NAME = re.compile(r"([\w.]+)-\d{5}-of-\d{5}")
_NUMBERED = re.compile(r"(.*?)[-_ ]?(?!(?:19|20)\d\d$)(?<!\d)\d+")  # A year does not count as a number.


def split_word(name: str) -> str:
    """Such as "train" for `train_sft`, `TrainSet` and `split=training`. Empty if the name has none."""
    match = _WORD.search(name) if "=" not in name or _HIVE_KEY.match(name) else None
    return match[1].lower() if match else ""


def is_plain_split(name: str) -> bool:
    """Whether a folder's name can only mean a split. That holds for `val2017`, but not for `test_tube`."""
    return bool(_WORD.fullmatch(of_folder(name).rstrip("0123456789").rstrip("-_ .")))


def without_word(name: str) -> str:
    return _WORD.sub("", name, count=1)


def of_folder(name: str) -> str:
    return _HIVE_KEY.sub("", name)


def of_file(name: str, *, with_qualifiers: bool) -> str:
    """Such as `test_sft` for `chat-test_sft-00001.parquet`. Empty if the name has no such word."""
    if not (match := _WORD.search(name)):
        return ""
    qualifiers = _QUALIFIERS.match(name, match.end()) if with_qualifiers else None
    return match[0] + (qualifiers[0] if qualifiers else "")


def by_hub_convention(name: str) -> str:
    """The Hub names the files of any split as in `extra-00000-of-00002.parquet`."""
    return match[1] if (match := _HUB_NAME.match(name)) else ""


def without_number(name: str) -> str:
    return re.split(r"[-_]?\d|\.", name)[0]


def dataset_names(spelled: set[str]) -> dict[str, str]:
    """The split of each spelling. `train_0` and `train_1` are both `train`, but `train2014` keeps its name."""
    pieces = {name: match[1] for name in spelled if (match := _NUMBERED.fullmatch(name)) and is_plain_split(name)}
    counts = Counter(pieces.values())
    return {name: pieces[name] if counts[pieces.get(name, "")] > 1 else name for name in spelled}


def split_named_by(location: str) -> str:
    """Such as "test" for `d/test`, `d/test/*.tar` and `d/c4-test.json`. Empty if its last names tell none."""
    name, above = urls.name(location), urls.name(urls.parent(location))
    if "." not in name and "*" not in name:
        return split_word(name) if is_plain_split(name) else ""
    # People keep their projects in a folder named dev.
    return split_word(name) or (split_word(above) if is_plain_split(above) and above != "dev" else "")


def different_splits(roots: Sequence[str]) -> list[str]:
    """The names of the splits that these folders or files are, if they are of more than one. Otherwise nothing.

    So `x/train` with `x/test` gives both names, as does `data.jsonl` beside `test.jsonl`. `a/train` with `b/train`, or
    with `wiki`, gives none.
    """
    found: dict[str, str] = {}
    for root in roots:
        name, above = urls.name(root), urls.name(urls.parent(root))
        # Folders that are further up, such as /dev, say nothing of the data.
        found[root] = above if is_plain_split(above) and not split_word(name) else name
    names = {split_word(name): name for name in found.values() if split_word(name)}
    if len(names) == 1 and "train" not in names:
        folders = {urls.parent(root) for root, name in found.items() if split_word(name)}
        names = {split_word(name): name for root, name in found.items() if urls.parent(root) in folders}
    return list(names.values()) if len(names) > 1 else []


def training_first(name: str) -> tuple[bool, list[object]]:
    return split_word(name) != "train", natural_key(name)
