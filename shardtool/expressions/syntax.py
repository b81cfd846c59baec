"""Checking that some SQL is one expression that depends on one sample alone, and finding the names in it."""

import functools
import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from shardtool.core.errors import UsageError
from shardtool.core.samples import DATASET, parse_json
from shardtool.expressions.database import Database, Rejected

Path = tuple[str, ...]  # a column, and then keys within it
Node = dict[str, Any]  # of DuckDB's syntax tree

_FUNCTIONS = "SELECT DISTINCT function_name, function_type, stability, macro_definition FROM duckdb_functions()"
_CLOCK = re.compile(r"now|today|(get_)?current_(local)?(date|time|timestamp)|transaction_timestamp|localtime(stamp)?")
_SURROUNDINGS = re.compile(r"current_\w+|get(env|variable)|version|txid_current|in_search_path|json_serialize_plan")
_OF_OTHER_SAMPLES = (
    "looks at other samples, but an expression sees one at a time. Work the figure out first and write it in, or add "
    "it as a column with `shardtool annotate`."
)
_OF_THE_CLOCK = "would give another result on each run. Write the time out, as in DATE '2025-01-31'."
_OF_CHANCE = (
    "would give another result on each run. For a repeatable tenth of the samples, write hash(COLUMN) % 10 = 0 with a "
    "column that tells them apart, or hash(__file__, __row__)."
)
QUOTING = "Text takes single quotes, and in a shell the whole takes double ones: \"lang = 'en'\"."


@dataclass(frozen=True)
class Expression:
    flag: str  # for messages, such as "--where"
    sql: str
    kind: Literal["condition", "number", "value"]


@dataclass
class Syntax:
    """What an expression refers to."""

    expression: Expression
    paths: dict[Path, None] = field(default_factory=dict)  # in the order of their first use
    functions: set[str] = field(default_factory=set)
    dataset_names: set[str] = field(default_factory=set)  # the texts that `__dataset__` is compared with
    has_subquery: bool = False  # DuckDB makes one of `= ANY(list)`.


def written(path: Path) -> str:
    """As SQL spells it."""
    return ".".join(name if re.fullmatch(r"[^\W\d]\w*", name) else '"' + name.replace('"', '""') + '"' for name in path)


class Function(NamedTuple):
    kinds: set[str]  # of its overloads, such as "aggregate" or "VOLATILE"
    definitions: list[str]  # if it is a macro


@functools.cache
def _functions() -> dict[str, Function]:
    found: dict[str, Function] = defaultdict(lambda: Function(set(), []))
    for name, kind, stability, definition in map(dict.values, Database().run(_FUNCTIONS).to_pylist()):
        found[name].kinds.update((kind, stability))
        found[name].definitions.extend([definition] if kind == "macro" else [])
    return found


class Parser:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._bare_select = self._tree("1")["statements"][0]["node"]

    def parse(self, expression: Expression) -> Syntax:
        flag, sql = expression.flag, expression.sql
        if not isinstance(sql, str) or not sql.strip() or re.search("[\0\ud800-\udfff]", sql):
            raise UsageError(f'{flag} takes an SQL expression, such as "score > 0.5", not {sql!r:.60}.')
        tree = self._tree(sql)
        if tree["error"]:
            raise UsageError(
                f"{flag} is not valid SQL: {Rejected(tree['error_message'])} {QUOTING} A column that is named like a "
                'word of SQL takes double quotes: "group".'
            )
        select = tree["statements"][0]["node"]
        items = select.get("select_list", [])
        is_bare = select == self._bare_select | {"select_list": items}
        has_semicolon = ";" in sql and self._tree(f"({sql}\n)")["error"]  # In a text or a comment it does no harm.
        if has_semicolon or len(tree["statements"]) > 1 or not is_bare or len(items) != 1 or items[0].get("alias"):
            raise UsageError(
                f"{flag} takes exactly one expression, as would follow WHERE, but {sql!r:.80} has more. Join "
                f"conditions with AND or OR. {QUOTING}"
            )
        syntax = Syntax(expression)
        for node, variables in self._checked(items[0], syntax):
            path = _path_of(node)
            if path and path[0].lower() not in variables:
                syntax.paths[path] = None
            if node["class"] == "COMPARISON" or node["type"] in ("COMPARE_IN", "COMPARE_NOT_IN"):
                syntax.dataset_names.update(_dataset_names(node.get("children") or [node["left"], node["right"]]))
        return syntax

    def terms(self, condition: Expression) -> list[Syntax]:
        """The parts that a condition joins by AND, each of which a sample must meet."""
        self.parse(condition)
        tree = self._tree(condition.sql, is_whole=True)
        found, waiting = [], (items := tree["statements"][0]["node"]["select_list"]).copy()
        while waiting:
            items[0] = node = waiting.pop()
            if node["type"] == "CONJUNCTION_AND":
                waiting += node["children"]
            else:
                sql = self._called("json_deserialize_sql", json.dumps(tree)).removeprefix("SELECT ")
                found.append(self.parse(Expression(condition.flag, sql, condition.kind)))
        return found

    def _called(self, function: str, text: str, options: str = "") -> str:
        quoted = text.replace("'", "''")
        return str(self._database.run(f"SELECT {function}('{quoted}'{options})")[0][0].as_py())

    def _tree(self, sql: str, *, is_whole: bool = False) -> Node:
        text = self._called("json_serialize_sql", f"SELECT {sql}", "" if is_whole else ", skip_empty := true")
        try:
            tree: Node = parse_json(text.encode())
        except RecursionError:
            return {"error": True, "error_message": "it is nested too deeply"}
        return tree

    def _checked(self, root: Node, syntax: Syntax, macro: str = "") -> Iterator[tuple[Node, frozenset[str]]]:
        """Each node, with the variables of the lambdas around it. `macro` is the one that `root` defines."""
        waiting: list[tuple[Any, frozenset[str], bool]] = [(root, frozenset(), False)]
        while waiting:
            node, variables, in_subquery = waiting.pop()
            kind = node.get("class") if isinstance(node, dict) else None
            if fault := isinstance(node, dict) and self._fault(node, in_subquery, bool(macro)):
                subject = f"{macro}()" if macro else fault[0]
                raise UsageError(f"{syntax.expression.flag} cannot use {subject}, which {fault[1]}")
            if kind == "FUNCTION" and (name := node["function_name"].lower()) not in syntax.functions:
                syntax.functions.add(name)
                for definition in _functions()[name].definitions:
                    for statement in self._tree(definition).get("statements", []):
                        list(self._checked(statement["node"], syntax, macro or name))
            # The arrow also picks a key from JSON, and then a constant follows it.
            if kind == "LAMBDA" and (node["expr"]["class"] != "CONSTANT" or "KEYWORD" in node.get("syntax_type", "")):
                named = (_path_of(each) for each, _ in self._checked(node["lhs"], syntax, macro))
                variables |= {path[0].lower() for path in named if path}
            syntax.has_subquery |= kind == "SUBQUERY"
            if kind:
                yield node, variables
            if kind != "CONSTANT":
                inner = reversed(node.values() if isinstance(node, dict) else node)
                context = variables, in_subquery or kind == "SUBQUERY"
                waiting += [(each, *context) for each in inner if isinstance(each, dict | list)]

    def _fault(self, node: Node, in_subquery: bool, in_macro: bool) -> tuple[str, str] | None:
        """What cannot be used, and why."""
        kind, name = node.get("class"), node.get("function_name", "").lower()
        if "from_table" in node and node["from_table"]["type"] != "EMPTY" and not in_macro:
            return "FROM", "reads other data. Write the values out, or join them with `shardtool annotate --join`."
        if kind in ("STAR", "POSITIONAL_REFERENCE", "PARAMETER"):
            return "*, COLUMNS, # or a parameter", "names no column. Write each name or value out."
        if kind == "COLUMN_REF" and in_macro and _CLOCK.fullmatch(node["column_names"][0]):
            return name, _OF_THE_CLOCK
        if kind == "WINDOW":
            return f"{name}() OVER", _OF_OTHER_SAMPLES
        if kind != "FUNCTION":
            return None
        kinds, arguments = _functions()[name].kinds, _arguments(node)
        if "aggregate" in kinds and "scalar" not in kinds and not (in_macro and in_subquery):
            return f"{name.removesuffix('_star')}()", _OF_OTHER_SAMPLES
        if name in ("unnest", "unlist") and not in_subquery:
            return f"{name}()", "makes several rows of one sample. Use list_contains() or another function of lists."
        if _CLOCK.fullmatch(name) or (name == "age" and len(arguments) == 1):
            return f"{name}()", _OF_THE_CLOCK
        if _SURROUNDINGS.fullmatch(name):
            return f"{name}()", "depends on where it runs. Write the value out."
        return (f"{name}()", _OF_CHANCE) if "VOLATILE" in kinds and name != "error" else None


def advice_on_name(path: Path) -> str:
    """For a name that no sample has. SQL writes some functions of the clock like columns."""
    return f"As a function, {path[0]} {_OF_THE_CLOCK}" if _CLOCK.fullmatch(path[0].lower()) else QUOTING


def _path_of(node: Node) -> Path:
    if node["class"] != "FUNCTION":
        return tuple(node.get("column_names", ()))
    # In `lang.lower()`, the column stands where the function's schema would.
    before = node.get("qualified_name", {}).get("path", [])[:-1] or [node.get("catalog"), node.get("schema")]
    path = tuple(filter(None, before))
    return () if path in (("main",), ("system", "main")) else path


def _arguments(call: Node) -> list[Node]:
    """DuckDB 1 and 2 describe them differently."""
    return call.get("children") or [each["expression"] for each in call.get("arguments", [])]


def _dataset_names(sides: Sequence[Node]) -> Iterator[str]:
    """The texts that a comparison sets against `__dataset__`. Tuples and the like go item by item."""
    sides = [side["child"] if side["class"] == "CAST" else side for side in sides]
    if all(side.get("function_name") in ("row", "list_value", "struct_pack") for side in sides):
        for items in zip(*map(_arguments, sides), strict=False):
            yield from _dataset_names(items)
    elif any(side.get("column_names") == [DATASET] for side in sides):
        yield from filter(None, map(_text_of, sides))


def _text_of(node: Node) -> str | None:
    """The value of a text constant, which DuckDB 1 and 2 describe differently."""
    if node.get("literal", {}).get("kind") == "STRING":
        return str(node["literal"].get("text", ""))
    value = node.get("value", {}).get("value")
    return value if isinstance(value, str) else None
