"""Checking `--csv-option`. Every command does that, so it stands apart from the CSV parser, which imports pyarrow."""

import codecs
import re
from collections.abc import Mapping
from typing import Any

from shardtool.core.errors import UsageError

# For each option, a pattern of its values and what to call them.
_OPTIONS = {
    "delimiter": (r'[^"\r\n]', "one character, or tab"),
    "encoding": (".+", "an encoding such as cp1252"),
    "skip_rows": (r"\d{1,9}", "a number of lines"),
    "header": ("true|false", "true or false"),
    "decimal": ("[.,]", "a point or a comma"),
    "thousands": ("[,. ']", "a comma, a point, an apostrophe or space"),
    "null": ("(?s).*", "the text of a missing number"),
    "quote": ("none|[\"']", "a quotation mark, or none"),
    "escape": (r"\\", "backslash"),
    "blank_lines": ("null|skip", "null or skip"),
    "totals": ("skip|keep", "skip or keep"),
}
_SPELLED = {
    "tab": "\t",
    "\\t": "\t",
    "space": " ",
    "comma": ",",
    "semicolon": ";",
    "pipe": "|",
    "backslash": "\\",
    "apostrophe": "'",
}


def check_options(given: Mapping[str, Any] | None) -> dict[str, str]:
    options = {key.replace("-", "_"): str(value) for key, value in (given or {}).items()}
    for key, value in options.items():
        if key not in _OPTIONS:
            raise UsageError(f"There is no --csv-option {key}. Choose from {', '.join(_OPTIONS)}.")
        value = options[key] = _SPELLED.get(value, value.lower() if key == "header" else value)
        pattern, wanted = _OPTIONS[key]
        if not re.fullmatch(pattern, value) or (key == "encoding" and not _is_encoding(value)):
            raise UsageError(f"--csv-option {key} must be {wanted}, not {value!r}.")
    for first, second in ("delimiter", "quote"), ("decimal", "thousands"):
        if first in options and options[first] == options.get(second):
            raise UsageError(f"--csv-option {first} and {second} are both {options[first]!r}. Change one.")
    return options


def _is_encoding(name: str) -> bool:
    try:
        return codecs.lookup(name)._is_text_encoding
    except (LookupError, ValueError):
        return False
