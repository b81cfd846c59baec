"""The flags that several commands share, and how flags become the library's arguments."""

import contextlib
import json
from typing import Annotated, Any

import typer

from shardtool.core.errors import UsageError

Nodes = Annotated[int | None, typer.Option(metavar="N", help="Machines that will train.")]
RanksPerNode = Annotated[
    str | None, typer.Option(metavar="R", help="Processes on each, or a list such as 8,8,4. Default: 1.")
]
WorldSize = Annotated[int | None, typer.Option(metavar="W", help="Processes in all. Alone, it means one node.")]
Jobs = Annotated[int | None, typer.Option(metavar="J", help="Worker processes. Default: one for each core.")]
Memory = Annotated[
    str | None,
    typer.Option(metavar="SIZE", help="For all workers together; with Ray, for each. Default: fits the machine."),
]
Counts = Annotated[
    list[str] | None,
    typer.Option(metavar="FILE", help="The tars' published counts, or none. Default: those beside them. Repeatable."),
]
Engine = Annotated[str, typer.Option(metavar="local|ray", help="Where the work runs.")]
Node = Annotated[str | None, typer.Option(metavar="I|staged", help="This machine's node. Default: ask the launcher.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]
StorageOption = Annotated[
    list[str] | None, typer.Option(metavar="KEY=VALUE", help="An fsspec option, such as anon=true. Repeatable.")
]
CsvOption = Annotated[
    list[str] | None, typer.Option(metavar="KEY=VALUE", help="Settle how CSV is read, as in delimiter=tab. Repeatable.")
]
ReadAs = Annotated[
    str | None, typer.Option(metavar="KIND", help="Settle how files are read: lines, csv, rows, files or pairs.")
]
Embed = Annotated[
    list[str] | None, typer.Option(metavar="COL", help="Put the files that this column names into it. Repeatable.")
]
Accept = Annotated[
    list[str] | None, typer.Option(metavar="CODE", help="Go on despite the doubt that has this code. Repeatable.")
]
Classes = Annotated[
    str | None, typer.Option(metavar="FROM", help="Number classes as this dataset or file of names does.")
]

_ALWAYS_TEXT = ("key", "secret", "password", "username", "account_key", "account_name", "sas_token")


def arguments_of(context: typer.Context) -> tuple[list[str], dict[str, Any]]:
    """What the library's function takes: the locations, and a keyword for each flag that has a value."""
    given = {name: value for name, value in context.params.items() if value not in (None, ()) and name != "json"}
    keywords = {name: list(value) if isinstance(value, tuple) else value for name, value in given.items()}
    if "storage_option" in keywords:
        keywords["storage_options"] = storage_options(keywords.pop("storage_option"))
    if "csv_option" in keywords:
        keywords["csv_options"] = _pairs("--csv-option", keywords.pop("csv_option"))
    locations = keywords.pop("locations", [])
    return [locations] if isinstance(locations, str) else locations, keywords


def _pairs(flag: str, given: list[str]) -> dict[str, str]:
    if any("=" not in each[1:] for each in given):
        raise UsageError(f"{flag} takes KEY=VALUE.")  # The value is not shown, since it may be a secret.
    return dict(each.split("=", 1) for each in given)


def storage_options(given: list[str]) -> dict[str, Any]:
    """Values are read as JSON where they can be, and `a.b=c` nests."""
    options: dict[str, Any] = {}
    for key, text in _pairs("--storage-option", given).items():
        *parents, name = key.split(".")
        value: Any = text
        if name not in _ALWAYS_TEXT and "headers" not in parents:
            with contextlib.suppress(ValueError):
                value = json.loads(text.lower() if text in ("True", "False") else text)
        level = options
        for parent in parents:
            if not isinstance(level := level.setdefault(parent, {}), dict):
                raise UsageError(f"--storage-option {parent} is given both as a value and as a group. Give one.")
        level[name] = value
    return options
