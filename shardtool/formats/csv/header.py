"""Telling whether the first row of a CSV file is column names or data, by comparing it with the rows below."""

import itertools
import re
from collections.abc import Sequence
from enum import Enum, auto


class FirstRow(Enum):
    NAMES = auto()
    DOUBTFUL = auto()
    DATA = auto()


_PLAIN_NUMBER = re.compile(r"-?\d+([.,]\d+)?")
_NUMBER = re.compile(r"[-+$€£]?(\d[\d,.]*|\.\d+)(e[-+]?\d+)?%?", re.IGNORECASE)
_MISSING = ("", "NA", "N/A", "NaN", "nan", "null", "NULL", "None", "\\N")
# Nobody names a column in the form that its values have, if the form is one of these.
_FORMS = [
    re.compile(pattern, re.IGNORECASE | re.DOTALL)
    for pattern in (
        r"[a-z][a-z0-9+]*://.+|www\.\S+",
        r".+\.(jpe?g|png|gif|webp|bmp|tiff?|wav|flac|mp3|ogg|opus|m4a|mp4|avi|mkv|mov|webm|npy|npz|pdf|dcm)",
        r"[^\s@]+@[^\s@.]+\.[^\s@]+",
        r"(\d{4}-\d\d-\d\d|\d{1,4}[/.]\d\d?[/.]\d{2,4})([ T]\d\d?:\d\d.*)?|\d\d?:\d\d(:\d\d([.,]\d+)?)?",
        r"(?=.*[a-f])[0-9a-f]{16,}|[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}",
        r"true|false",
        r'\[\s*[-\d"\'\[{].*[,\s].*\]|\{\s*["\'].*\}',
    )
]
_COMMENTS = ("# ", "```")
_NAME = re.compile(r"[^\W\d][\w ()-]{0,60}")
_USUAL_NAME = re.compile(r"(?i)id|name|text|label|title|url|date|sentence|caption|question|answer|path|file_?name")
_DIGITS = re.compile(r"\d+")
_PATH = re.compile(r"\S*[/\\]\S+\.\w{1,5}|\S*(/[^\s/]+){2,}")
_SENTENCE_END = re.compile(r".*[.!?\u3002\uff01\uff1f]", re.DOTALL)
_LONGEST_FORM = 500  # characters. Cutting longer cells keeps the patterns quick.
_SENTENCE_WORDS = 4
_FEW_LABELS = 20


def judge_first_row(rows: Sequence[list[str]]) -> FirstRow:
    first = rows[0]
    if first == [str(number) for number in range(len(first))]:
        return FirstRow.NAMES  # pandas' default names
    if _numbers_head_all_numbers(rows):
        return FirstRow.DATA
    below = [row for row in rows[1:] if len(row) == len(first) and not repeats_header(row, first)]
    has_form_of_data = resembles_data = has_name = False
    for number, (top, *cells) in enumerate(zip(first, *below, strict=True)):
        top = _shortened(top)
        if has_name and not any(form.fullmatch(top) for form in _FORMS):
            continue  # This column cannot change the verdict.
        values = [cell for cell in map(_shortened, cells) if cell not in _MISSING]
        # An empty first name counts as a name, since pandas writes it above its index.
        if not values or (top in _MISSING and (top or number)):
            continue
        form = next((form for form in (*_FORMS, _NUMBER) if _nearly_all_match(form, values)), None)
        if form is None:
            resembles_data |= _resembles(top, values)
        elif not form.fullmatch(top):
            has_name = True
        elif form is _NUMBER:
            resembles_data = True  # but years are common as names
        else:
            has_form_of_data = True
    if has_form_of_data:
        return FirstRow.DOUBTFUL if has_name else FirstRow.DATA
    return FirstRow.DOUBTFUL if resembles_data and not has_name else FirstRow.NAMES


def likelier_header(rows: Sequence[list[str]]) -> int:
    """The number of a later row that looks more like the header than the first one does, or else 0."""
    first = rows[0]
    if len(first) == 1:
        number = next((number for number, row in enumerate(rows) if not row[0].startswith(_COMMENTS)), 0)
    else:
        # A spreadsheet's row of group titles leaves gaps above the names.
        number = int(len(rows) > 2 and len(rows[1]) == len(first) and any(first) and not all(first[1:]))
    if not number and len(rows) > 2 and len(rows[1]) == len(first):
        usual = [sum(bool(_USUAL_NAME.fullmatch(cell)) for cell in row) for row in rows[:3]]
        number = int(2 * usual[1] >= len(first) and not usual[0] and not usual[2])
    are_names = all(_NAME.fullmatch(cell) for cell in rows[number])
    return number if are_names else 0


def _numbers_head_all_numbers(rows: Sequence[list[str]]) -> bool:
    """Every column of numbers begins with a number too. Years as column names are the usual false alarm."""
    columns = itertools.zip_longest(*rows, fillvalue="")
    tops = [column[0] for column in columns if len(column) > 1 and all(map(_PLAIN_NUMBER.fullmatch, column[1:]))]
    return bool(tops) and all(map(_PLAIN_NUMBER.fullmatch, tops))


def repeats_header(row: Sequence[str], header: list[str]) -> bool:
    """Files joined by `cat` have one at each seam. With one column, the name may just as well be a value."""
    return len(row) > 1 and [row[0].lstrip("\ufeff").strip('"'), *row[1:]] == header


def _shortened(cell: str) -> str:
    half = _LONGEST_FORM // 2
    return (cell if len(cell) <= _LONGEST_FORM else cell[:half] + cell[-half:]).strip()


def _nearly_all_match(form: re.Pattern[str], values: list[str]) -> bool:
    misses = (value for value in values if not form.fullmatch(value))
    return next(itertools.islice(misses, len(values) // 10, None), None) is None


def _resembles(top: str, values: list[str]) -> bool:
    """Whether the top cell is one of the column's labels, or is a numbered id, a path or a sentence like the rest."""
    if top in values and (values.count(top) > 1 or len(set(values)) <= _FEW_LABELS):
        return True
    if _DIGITS.search(top) and all(_DIGITS.sub("0", value) == _DIGITS.sub("0", top) for value in values):
        return True
    if any(form.fullmatch(top) and _nearly_all_match(form, values) for form in (_PATH, _SENTENCE_END)):
        return True
    if len(top.split()) < _SENTENCE_WORDS:
        return False
    return 2 * sum(len(value.split()) >= _SENTENCE_WORDS for value in values) > len(values)
