"""Checking `--csv-option`. Every command does that, so it stands apart from the CSV parser, which imports pyarrow."""

import codecs
from collections.abc import Mapping
from typing import Any

from shardtool.core.errors import UsageError

OPTIONS = (
    "delimiter",
    "encoding",
    "skip_rows",
    "header",
    "decimal",
    "thousands",
    "null",
    "quote",
    "escape",
    "blank_lines",
    "totals",
)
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
        if key not in OPTIONS:
            raise UsageError(f"There is no --csv-option {key}. Choose from {', '.join(OPTIONS)}.")
        value = options[key] = _SPELLED.get(value, value.lower() if key == "header" else value)
        valid, wanted = {
            "delimiter": (len(value) == 1 and value not in '"\r\n', "one character, or tab"),
            "encoding": (key == "encoding" and _is_encoding(value), "an encoding such as cp1252"),
            "skip_rows": (value.isdecimal() and len(value) < 10, "a number of lines"),
            "header": (value in ("true", "false"), "true or false"),
            "decimal": (value in (".", ","), "a point or a comma"),
            "thousands": (value in (",", ".", " ", "'"), "a comma, a point, an apostrophe or space"),
            "null": (True, "the text of a missing number"),
            "totals": (value in ("skip", "keep"), "skip or keep"),
            "quote": (value in ("none", '"', "'"), "a quotation mark, or none"),
            "escape": (value == "\\", "backslash"),
            "blank_lines": (value in ("null", "skip"), "null or skip"),
        }[key]
        if not valid:
            raise UsageError(f"--csv-option {key} must be {wanted}, not {value!r}.")
    if "quote" in options and options["quote"] == options.get("delimiter"):
        raise UsageError(f"--csv-option delimiter and quote are both {options['quote']!r}. Change one.")
    if "thousands" in options and options["thousands"] == options.get("decimal"):
        raise UsageError(f"--csv-option decimal and thousands are both {options['decimal']!r}. Change one.")
    return options


def _is_encoding(name: str) -> bool:
    try:
        return codecs.lookup(name)._is_text_encoding
    except (LookupError, ValueError):
        return False
