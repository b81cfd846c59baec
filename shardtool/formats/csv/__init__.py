"""CSV and TSV. A first reading of every cell settles the dialect and the types, and later ones apply them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

import pyarrow as pa

from shardtool.core import arrays
from shardtool.core.errors import BadInput
from shardtool.documents.dataset import CsvDialect
from shardtool.formats.base import Description, Findings, Problem, Seekable, Write
from shardtool.formats.csv import types
from shardtool.formats.csv.cells import CsvFile
from shardtool.formats.csv.guessing import FirstReading
from shardtool.formats.media import notice_paths
from shardtool.formats.opening import OpenFile
from shardtool.formats.tables import reading
from shardtool.formats.tables.records import START_BYTES, staged_overhead

_SURVIVING = b"surviving"  # field metadata, until all files' schemas are settled together
_SPELLINGS = b"spellings"  # likewise
_SPELLINGS_COMPARED = 64  # of each file with the others


def _known_dialect(source: OpenFile) -> CsvDialect | None:
    """The one that an index or a manifest holds, or that this command's survey decided."""
    file = source.file
    if file.shard and not file.shard.dialect:
        from shardtool.legacy.csv_dialects import guessed

        return guessed(source.stream, file.name, source.reading.csv_options, file.shard.rows)
    return file.shard.dialect if file.shard else source.reading.dialects.get(file.name)


def _column_name(names: list[str], number: int) -> str:
    name = names[number] or f"column_{number}"
    while not names[number] and name in names:
        name += "_"
    return name


class _Column:
    """What one file's cells allow."""

    def __init__(self, options: Mapping[str, str]) -> None:
        self._options = options
        self.surviving = types.ALL
        self.could_be_thousands = True
        self.values = self.nulls = self.text_bytes = 0
        self.near_miss = types.NearMiss()
        self.spellings = types.Spellings()

    def add(self, cells: pa.Array) -> None:
        values = types.values(types.respelled(cells, self._options) if self.surviving else cells)
        self.surviving = types.surviving(values, self.surviving)
        if self.could_be_thousands and "int" not in self.surviving:
            self.could_be_thousands = bool(self.surviving) and types.could_be_thousands(values)
        self.near_miss.add(values, are_typed=bool(self.surviving))
        if "float" in self.surviving and "int" not in self.surviving and "decimal" not in self._options:
            self.spellings.add(values)
        self.values += len(values)
        self.nulls += cells.null_count
        self.text_bytes += len(arrays.value_bytes(cells))

    @property
    def needs_comma(self) -> bool:
        return types.COMMA in self.surviving and "float" not in self.surviving

    @property
    def needs_point(self) -> bool:
        return "float" in self.surviving and types.COMMA not in self.surviving


def _decimal_mark(source: OpenFile, delimiter: str, columns: dict[str, _Column], findings: Findings) -> str:
    if given := source.reading.csv_options.get("decimal"):
        return given
    if mark := {",": ".", ".": ","}.get(source.reading.csv_options.get("thousands", "")):
        return mark
    commas = [name for name, column in columns.items() if column.needs_comma]
    points = [name for name, column in columns.items() if column.needs_point]
    if not commas:
        if delimiter == ";" and points and all(columns[name].could_be_thousands for name in points):
            raise BadInput(
                f"{source.file.name}: the points in the column {points[0]!r} could separate thousands. Pass "
                "--csv-option decimal=. if they are decimal points, thousands=. if they are not, or decimal=, to keep "
                "them as text."
            )
        return "."
    advice = (
        f"The column {commas[0]!r} has commas in its numbers. Pass --csv-option decimal=, if they are decimal "
        "commas, thousands=, if they separate thousands, or decimal=. to keep them as text."
    )
    unsure = all(columns[name].could_be_thousands for name in commas)
    if delimiter == ";" and not points and not unsure:
        return ","
    if delimiter == "," and (points or unsure):
        findings.doubt(source.file, advice, "keep them as text too")
        return "."
    raise BadInput(f"{source.file.name}: {advice}")


def describe(source: OpenFile, findings: Findings) -> Description:
    dialect, options = _known_dialect(source), source.reading.csv_options
    file = CsvFile(source, dialect, findings) if dialect else FirstReading(source, findings)
    columns = {_column_name(file.names, number): _Column(options) for number in range(len(file.names))}
    rows = 0
    for batch in file.batches():
        if not rows:
            notice_paths(source, {name: cells[0].as_py() for name, cells in zip(columns, batch, strict=True)}, findings)
        for column, cells in zip(columns.values(), batch, strict=True):
            column.add(cells)
        rows += len(batch[0])
    as_float = "float" if _decimal_mark(source, file.dialect.delimiter, columns, findings) == "." else types.COMMA
    fields, total, is_indexed = [], 0, False
    for given, (name, column) in zip(file.names, columns.items(), strict=True):
        if not given and not column.text_bytes:
            continue  # a spreadsheet's unused column
        surviving = (column.surviving - {"float", types.COMMA}) | ({"float"} if as_float in column.surviving else set())
        if cell := column.near_miss.example:
            message = f"The column {name!r} is mostly numbers, but a cell such as {cell!r:.40} is not a plain one."
            if advice := column.near_miss.other_reading(options):
                findings.doubt(source.file, f"{message} {advice}", "keep the column as text", "oddity")
            else:
                findings.note(source.file, message, "reshard keeps every cell as it is written.")
        spellings = types.equal_as_floats(column.spellings.seen) or sorted(column.spellings.seen)
        metadata = {_SURVIVING: ",".join(sorted(surviving)), _SPELLINGS: " ".join(spellings[:_SPELLINGS_COMPARED])}
        fields.append(pa.field(name, pa.string(), metadata=metadata))
        size = 8 * rows if surviving and column.values else column.text_bytes + 4 * rows
        findings.count_field(name, column.values if surviving else rows - column.nulls, size)
        total += size
        is_indexed |= not surviving or column.values < rows  # text or nulls make records differ in size
    schema = reading.schema_with_constants(source.file, pa.schema(fields))
    total += staged_overhead(schema) + (START_BYTES * rows if is_indexed else 0)
    return Description(rows, total, schema, dialect=file.dialect)


def settle(schemas: Iterable[pa.Schema]) -> list[pa.Schema]:
    """Give each column the narrowest type that it survives in every file."""
    schemas = list(schemas)
    surviving, _ = _surviving(schemas)

    def typed(field: pa.Field) -> pa.Field:
        if not field.metadata:
            return field
        kinds = [kind for name, kind in types.TYPES.items() if name in surviving[field.name]]
        # Only a column without values survives every type.
        return pa.field(field.name, kinds[0] if 0 < len(kinds) < len(types.TYPES) else pa.string())

    return [pa.schema(map(typed, schema)) for schema in schemas]


def as_described(settled: pa.Schema) -> pa.Schema:
    """Like the schema of a file that survives only these types. Settled with it, others get them or become text."""

    def described(field: pa.Field) -> pa.Field:
        names = ",".join(name for name, kind in types.TYPES.items() if kind == field.type)
        is_inferred = names or field.type == pa.string()
        return field.with_metadata({_SURVIVING: names, _SPELLINGS: ""}) if is_inferred else field

    return pa.schema(map(described, settled))


def code_problems(schemas: Mapping[str, pa.Schema]) -> Iterator[Problem]:
    """`schemas` are those that `describe` gave, by the names of their files."""
    for column, (place, (short, padded)) in _surviving(schemas.values())[1].items():
        message = (
            f"The column {column!r} has both {short} and {padded}, which would become one number. Pass --csv-option "
            "decimal=. if they are numbers."
        )
        yield Problem.doubt(list(schemas)[place], message, "keep them as text", "ambiguous")


def _surviving(schemas: Iterable[pa.Schema]) -> tuple[dict[str, set[str]], dict[str, tuple[int, list[str]]]]:
    """The types of each column, and for those that hold codes the number of a file and two such cells."""
    surviving: dict[str, set[str]] = {}
    spellings: dict[str, dict[str, int]] = defaultdict(dict)
    for place, schema in enumerate(schemas):
        for field in (field for field in schema if field.metadata):
            allowed = set(field.metadata[_SURVIVING].decode().split(","))
            surviving[field.name] = surviving.get(field.name, allowed) & allowed
            spellings[field.name] |= dict.fromkeys(field.metadata[_SPELLINGS].decode().split(), place)
    codes = {}
    for name, places in spellings.items():
        if "float" in surviving[name] and (cells := types.equal_as_floats(set(places))):
            surviving[name], codes[name] = set(), (places[cells[1]], cells)
    return surviving, codes


def batches(source: OpenFile, findings: Findings) -> Iterator[pa.RecordBatch]:
    assert source.reading.schema is not None
    kinds = {field.name: field.type for field in source.reading.schema}
    dialect = _known_dialect(source) or describe(source, Findings(tolerant=True)).dialect
    assert dialect
    file, options = CsvFile(source, dialect, findings), source.reading.csv_options
    names = [_column_name(file.names, number) for number in range(len(file.names))]
    for batch in file.batches():
        named = zip(names, batch, strict=True)
        columns = {name: types.convert(cells, kinds[name], options) for name, cells in named if name in kinds}
        yield reading.with_constants(source.file, arrays.record_batch(columns))


def make_seekable(source: OpenFile, write: Write) -> Seekable:
    return reading.write_staged(source, batches(source, Findings()), write)
