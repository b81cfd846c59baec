"""What a sample is, for those who store it and those who read it."""

import json
from collections.abc import Callable
from typing import Any

import msgspec

Sample = dict[str, Any]
Transform = Callable[[Any], Any]
Column = Any
Columns = dict[str, Column]
Batch = list[Any] | Columns

# The fields that shardtool adds.
KEY = "__key__"
DATASET = "__dataset__"
INDEX = "__index__"
PADDING = "__padding__"
FILE, ROW, TOKENS = "__file__", "__row__", "__tokens__"

# The columns that --tokenizer and --pack write.
INPUT_IDS, LOSS_MASK, SEQ_LENGTHS = "input_ids", "loss_mask", "seq_lengths"
# What other tools write beside token ids.
LABELS, ATTENTION_MASK, COMPLETION_MASK = "labels", "attention_mask", "completion_mask"
LOSS_MASKS = (LOSS_MASK, COMPLETION_MASK, "assistant_masks", "assistant_mask", "label_mask")  # true on what is trained
MASKS = (*LOSS_MASKS, ATTENTION_MASK)
IGNORED = -100  # the label that the loss leaves out

_decode = msgspec.json.Decoder().decode


def decode_name(name: bytes) -> str:
    """A tar member's name, which may hold any bytes."""
    return name.decode("utf-8", "surrogateescape")


def parse_json(record: bytes) -> Any:
    try:
        return _decode(record)
    except msgspec.DecodeError:
        # Python's own json writes NaN, Infinity and lone surrogates, so files hold them.
        return json.loads(record.decode())


def printable(name: str) -> str:
    """A name with its undecodable bytes escaped, so that it can be shown, or stored as UTF-8."""
    return name.encode(errors="backslashreplace").decode()
