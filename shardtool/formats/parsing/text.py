"""Text encodings that a file's first bytes reveal."""

import codecs

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)


def encoding_of(head: bytes) -> str:
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows in the zero beside each ASCII character.
    even, odd = head[0:8:2], head[1:8:2]
    if len(head) >= 4 and all(even) and not any(odd):
        return "utf-16-le"
    if len(head) >= 4 and all(odd) and not any(even):
        return "utf-16-be"
    return "utf-8"
