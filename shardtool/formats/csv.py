"""CSV and TSV. Types are settled in a first pass over every cell, and applied in a second."""

import codecs
import csv
import io
import itertools
from collections.abc import Iterable, Iterator

import pyarrow as pa

from shardtool.core import arrays, limits
from shardtool.core.errors import BadInput, Unreadable
from shardtool.formats.base import Description, Findings, Seekable, Write, batched
from shardtool.formats.opening import OpenFile
from shardtool.formats.parsing import csv_types
from shardtool.formats.parsing.csv_dialect import Dialect, detect
from shardtool.formats.parsing.text import encoding_of
from shardtool.formats.tables import reading
from shardtool.formats.tables.records import START_BYTES, staged_overhead

_HEAD_BYTES = 2**20
_SURVIVING = b"surviving"  # field metadata, until all files' schemas are settled together


def _encoding(source: OpenFile, head: bytes) -> str:
    found = encoding_of(head)
    return source.reading.csv_options.get("encoding", found) if found == "utf-8" else found


def _lines(source: OpenFile, encoding: str) -> Iterator[str]:
    text = io.TextIOWrapper(source.stream(), encoding, newline="")
    for line in iter(lambda: text.readline(limits.TEXT_RECORD_BYTES), ""):
        if len(line) == limits.TEXT_RECORD_BYTES:
            raise Unreadable(source.file.name, f"a line is over the limit of {limits.TEXT_RECORD_BYTES:,} characters")
        yield line


def _text_batches(source: OpenFile, findings: Findings) -> Iterator[tuple[Dialect, list[pa.Array]]]:
    csv.field_size_limit(max(csv.field_size_limit(), limits.TEXT_RECORD_BYTES))
    head = source.stream().read(_HEAD_BYTES)
    encoding = _encoding(source, head)
    try:
        text = codecs.getincrementaldecoder(encoding)().decode(head)
        if "\0" in text:
            raise Unreadable(source.file.name, "it is not text, since it holds zero bytes")
        dialect = detect(text, len(head) < _HEAD_BYTES, source.file.name, source.reading.csv_options)
        rows = _rows(source, dialect, _lines(source, encoding), findings)
        yield dialect, [pa.array([], pa.string())] * len(dialect.names)
        for batch in batched(rows, lambda row: sum(map(len, row)) + 16 * len(row)):
            source.streamed()
            yield dialect, [pa.array(cells, pa.string()) for cells in zip(*batch, strict=True)]
    except UnicodeError as error:
        near = error.object[max(0, error.start - 15) : error.end + 10] if isinstance(error, UnicodeDecodeError) else b""
        raise BadInput(
            f"{source.file.name} is not valid {encoding}, near {near!r}. Name its encoding: for a file from Excel "
            "on Windows, that is usually --csv-option encoding=cp1252."
        ) from None
    except csv.Error as error:
        raise Unreadable(source.file.name, str(error)) from None


def _rows(source: OpenFile, dialect: Dialect, lines: Iterator[str], findings: Findings) -> Iterator[list[str]]:
    reader = dialect.syntax.reader(itertools.islice(lines, dialect.skip_lines, None), strict=True)
    width, line = len(dialect.names), dialect.skip_lines + 1
    # One column's name may also be one of its values.
    later_names = dialect.names[1:] if dialect.has_header and any(dialect.names[1:]) else None
    try:
        for number, row in enumerate(reader):
            if number == 0 and dialect.has_header:
                pass
            elif not row or (width > 1 and not row[0].strip() and not "".join(row).strip()):
                findings.ignore("empty rows")
            elif row[1:] == later_names and row[0].lstrip("\ufeff").strip('"') == dialect.names[0]:
                findings.ignore("repeated header rows")  # files joined by `cat`
            elif len(row) == width:
                yield row
            else:
                option = f"--csv-option delimiter={dialect.syntax.delimiter!r}"
                findings.bad_sample(source.file, f"line {line}", f"it has {len(row)} cells, not {width}, with {option}")
            line = dialect.skip_lines + reader.line_num + 1
    except csv.Error as error:
        raise Unreadable(
            source.file.name,
            f"the quoting of line {line} is broken ({error}); pass --csv-option quote=none if its quotation marks are "
            "only text, or --csv-option escape=backslash if Spark wrote it",
        ) from None


def _name(dialect: Dialect, number: int) -> str:
    name = dialect.names[number] or f"column_{number}"
    while not dialect.names[number] and name in dialect.names:
        name += "_"
    return name


class _Column:
    """What one file's cells allow."""

    def __init__(self) -> None:
        self.surviving = csv_types.ALL
        self.could_be_thousands = True
        self.values = self.text_bytes = 0
        self.near_miss = csv_types.NearMiss()

    def add(self, cells: pa.Array) -> None:
        values = csv_types.values(cells)
        self.surviving = csv_types.surviving(values, self.surviving)
        self.could_be_thousands &= bool(self.surviving) and csv_types.could_be_thousands(values)
        self.near_miss.add(values, are_typed=bool(self.surviving))
        self.values += len(values)
        self.text_bytes += len(arrays.value_bytes(cells))

    @property
    def needs_comma(self) -> bool:
        return csv_types.COMMA in self.surviving and "float" not in self.surviving

    @property
    def needs_point(self) -> bool:
        return "float" in self.surviving and csv_types.COMMA not in self.surviving


def _decimal_mark(source: OpenFile, dialect: Dialect, columns: dict[str, _Column], findings: Findings) -> str:
    if given := source.reading.csv_options.get("decimal"):
        return given
    commas = [name for name, column in columns.items() if column.needs_comma]
    points = [name for name, column in columns.items() if column.needs_point]
    if not commas:
        if dialect.syntax.delimiter == ";" and points and all(columns[name].could_be_thousands for name in points):
            raise BadInput(
                f"{source.file.name}: the points in the column {points[0]!r} could separate thousands. Pass "
                "--csv-option decimal=. if they are decimal points, or decimal=, to keep them as text."
            )
        return "."
    advice = (
        f"The column {commas[0]!r} has commas in its numbers. Pass --csv-option decimal=, if they are decimal "
        "commas, or decimal=. to keep them as text."
    )
    unsure = all(columns[name].could_be_thousands for name in commas)
    if dialect.syntax.delimiter == ";" and not points and not unsure:
        return ","
    if dialect.syntax.delimiter == "," and (points or unsure):
        findings.warn(source.file, advice, "reshard keeps the column as text.")
        return "."
    raise BadInput(f"{source.file.name}: {advice}")


def describe(source: OpenFile, findings: Findings) -> Description:
    columns: dict[str, _Column] = {}
    rows = 0
    for dialect, batch in _text_batches(source, findings):
        for number, cells in enumerate(batch):
            columns.setdefault(_name(dialect, number), _Column()).add(cells)
        rows += len(batch[0]) if batch else 0
    as_float = "float" if _decimal_mark(source, dialect, columns, findings) == "." else csv_types.COMMA
    fields, total, is_indexed = [], 0, False
    for given, (name, column) in zip(dialect.names, columns.items(), strict=True):
        if not given and not column.text_bytes:
            continue  # a spreadsheet's unused column
        surviving = (column.surviving - {"float", csv_types.COMMA}) | (
            {"float"} if as_float in column.surviving else set()
        )
        if cell := column.near_miss.example:
            message = f"The column {name!r} is mostly numbers, but a cell such as {cell!r:.40} is not a plain one."
            findings.warn(source.file, message, "reshard keeps the column as text.")
        fields.append(pa.field(name, pa.string(), metadata={_SURVIVING: ",".join(sorted(surviving))}))
        size = 8 * rows if surviving and column.values else column.text_bytes + 4 * rows
        findings.count_field(name, column.values if surviving else rows, size)
        total += size
        is_indexed |= not surviving or column.values < rows  # text or nulls make records differ in size
    schema = reading.schema_with_constants(source.file, pa.schema(fields))
    return Description(rows, total + staged_overhead(schema) + (START_BYTES * rows if is_indexed else 0), schema)


def settle(schemas: Iterable[pa.Schema]) -> list[pa.Schema]:
    """Give each column the narrowest type that it survives in every file."""
    schemas = list(schemas)
    surviving: dict[str, set[str]] = {}
    for field in itertools.chain.from_iterable(schemas):
        if field.metadata:
            allowed = set(field.metadata[_SURVIVING].decode().split(","))
            surviving[field.name] = surviving.get(field.name, allowed) & allowed

    def typed(field: pa.Field) -> pa.Field:
        if not field.metadata:
            return field
        kinds = [kind for name, kind in csv_types.TYPES.items() if name in surviving[field.name]]
        # Only a column without values survives every type.
        return pa.field(field.name, kinds[0] if 0 < len(kinds) < len(csv_types.TYPES) else pa.string())

    return [pa.schema(map(typed, schema)) for schema in schemas]


def batches(source: OpenFile, findings: Findings) -> Iterator[pa.RecordBatch]:
    assert source.reading.schema is not None
    kinds = {field.name: field.type for field in source.reading.schema}
    for dialect, batch in _text_batches(source, findings):
        named = {_name(dialect, number): cells for number, cells in enumerate(batch)}
        columns = {name: csv_types.convert(cells, kinds[name]) for name, cells in named.items() if name in kinds}
        if batch and len(batch[0]):
            yield reading.with_constants(source.file, arrays.record_batch(columns))


def make_seekable(source: OpenFile, write: Write) -> Seekable:
    return reading.write_staged(source, batches(source, Findings()), write)
