"""Evaluating the user's SQL for every sample of some datasets. Start at `query.py`.

syntax     checks that the text is one pure expression, and finds the names in it
columns    finds those names in a dataset, and reads them from its `files`, with `fields` for tars and JSONL
binding    gives an expression its types in one dataset, and runs it in `database`
"""

from shardtool.expressions.columns import Queried, read_columns
from shardtool.expressions.query import Query, Result, narrowed
from shardtool.expressions.syntax import Expression

__all__ = ["Expression", "Queried", "Query", "Result", "narrowed", "read_columns"]
