"""A DuckDB that can reach nothing but the table that it is handed."""

import contextlib
import re
from typing import Any

import pyarrow as pa

_SETTINGS: dict[str, Any] = {
    "enable_external_access": False,
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
    "threads": 1,  # Each query runs in its caller's thread.
}


class Rejected(Exception):
    """DuckDB's complaint, as one sentence."""

    def __init__(self, message: str) -> None:
        cause = re.split(r"\n\s*(?:LINE \d+:|Candidate )", re.sub(r"^[\w ]+ Error: ", "", message))[0]
        super().__init__(" ".join(cause.split())[:400].rstrip(".?!") + ".")


class Database:
    def __init__(self) -> None:
        import duckdb

        self._failures = duckdb.Error, pa.ArrowException, OSError
        self._connection = duckdb.connect(config=_SETTINGS)
        with contextlib.suppress(duckdb.CatalogException):  # Older releases know only `x -> ...`, and newer refuse it.
            self._connection.execute("SET GLOBAL lambda_syntax = 'ENABLE_SINGLE_ARROW'")
        # The machine's zone and locale would otherwise decide which day a time falls on.
        self._connection.execute(
            "SET GLOBAL TimeZone = 'UTC'; SET GLOBAL Calendar = 'gregorian'; SET lock_configuration = true"
        )

    def run(self, statement: str, samples: pa.Table | None = None) -> pa.Table:
        """Any thread may call this."""
        try:
            with self._connection.cursor() as cursor:
                if samples is not None:
                    cursor.register("samples", samples)
                return cursor.sql(statement).to_arrow_table()
        except self._failures as error:
            raise Rejected(str(error)) from None
