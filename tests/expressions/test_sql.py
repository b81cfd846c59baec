"""What an expression may be, and what it gives."""

import datetime
import os
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest

from shardtool.core.errors import BadInput, UsageError
from shardtool.expressions.database import Database, Rejected
from tests.expressions.queries import of_tables, query, values


@pytest.fixture(scope="module")
def web(tmp_path_factory):
    late = datetime.datetime(2024, 1, 1, 23, 30, tzinfo=datetime.timezone.utc)
    table = pa.table(
        {
            "id": [0, 1, 2, 3],
            "lang": pa.array(["en", "de", None, "en"]).dictionary_encode(),
            "score": [0.25, 0.75, None, float("nan")],
            "half": np.array([0, 0.5, 1, 2], np.float16),
            "tags": [["a"], ["b", "a"], [], None],
            "meta": [{"width": n, "size": {"x": 2 * n}} for n in range(4)],
            "text": ["1", "2", "three", '{"a": 4}'],
            "at": [late] * 4,
            "my column": [1, 0, 0, 0],
        }
    )
    return of_tables(tmp_path_factory.mktemp("sql") / "web", table[:2], table[2:])


@pytest.mark.parametrize(
    ("sql", "kept"),
    [
        ("lang = 'en' -- a comment", [0, 3]),
        ("NOT (LANG = 'en')", [1]),
        ("score > 0.5", [1]),
        ("isnan(score)", [3]),
        ("half >= 1", [2, 3]),
        ("'a' = ANY(tags)", [0, 1]),
        ("len([tag for tag in tags if tag > 'a' and id > 0]) > 0", [1]),
        ("array_to_string(tags, '') = 'ba' OR list_sum([id, 1]) = 4", [1, 3]),
        ("list_contains(list_transform(tags, tag -> tag || id), 'a1')", [1]),
        ("meta.width = 1 OR meta.size.x = 4", [1, 2]),
        ("lang.upper() = 'DE'", [1]),
        ("id = 3 AND CASE WHEN id = 3 THEN (text->'a')::INT = 4 END", [3]),
        ('"my column" = 1', [0]),
        ("__file__ = '1.parquet' AND __row__ = 0", [2]),
        ("text <> ';' AND text <> ')' AND day(\"at\") = 1", [0, 1, 2, 3]),
        ("true", [0, 1, 2, 3]),
    ],
)
def test_a_condition_selects_where_it_is_true(web, sql, kept):
    assert values(sql, web, kind="condition") == [n in kept for n in range(4)]


def test_a_number_is_a_float_with_nulls(web):
    assert values("CASE lang WHEN 'en' THEN 1.5 WHEN 'de' THEN 2 END", web, kind="number") == [1.5, 2.0, None, 1.5]
    with pytest.raises(UsageError, match="--flag must give a number for each sample"):
        query("text", web, kind="number")


@pytest.mark.parametrize(
    ("sql", "message"),
    [
        (" ", "takes an SQL expression"),
        ("id >", "is not valid SQL"),
        ("id > 1) OR (true", "is not valid SQL"),
        ("true; SELECT 1", "exactly one expression"),
        ("true;", "exactly one expression"),
        ("true, false", "exactly one expression"),
        ("true FROM samples", "exactly one expression"),
        ("true UNION SELECT true", "exactly one expression"),
        ("lang en", "exactly one expression"),
        ("score", "must be true or false .* Compare it"),
        ("lang = en", "names en, which no sample has. Choose from: .*lang, meta, score.* single quotes"),
        ('lang = "en"', "single quotes"),
        ("meta.height > 1", r"Choose from: meta.size, meta.width\."),
        ("__tokens__ > 1", "Only tokenized samples"),
        ("text > 1.5", "cannot be evaluated for web: Cannot compare .* Here text is string"),
        ("lenght(text) > 1", "lenght does not exist"),
        ("score > avg(score)", r"avg\(\), which looks at other samples"),
        ("score > geomean(score)", r"geomean\(\), which looks at other samples"),
        ("row_number() OVER () < 3", "looks at other samples"),
        ("id IN (SELECT id FROM samples)", "FROM, which reads other data"),
        ("id IN (SELECT id FROM 'ids.csv')", "annotate --join"),
        ("unnest(tags) = 'a'", "several rows of one sample"),
        ("COLUMNS('id') > 1", "names no column"),
        ("random() < 0.1", r"another result on each run.*hash\(COLUMN\)"),
        ('"at" < now()', "another result on each run"),
        ('"at" < current_date', "another result on each run"),
        ('age("at") > INTERVAL 1 DAY', "another result on each run"),
        ("current_setting('threads') = 1", "depends on where it runs"),
        ("__dataset__ = 'code'", "no dataset named 'code'.* 0 or 'web'"),
    ],
)
def test_what_is_no_pure_condition_is_refused_before_any_reading(web, sql, message):
    with pytest.raises(UsageError, match=f"^--flag.*{message}"):
        query(sql, web, kind="condition")


def test_the_database_itself_opens_no_file(tmp_path):
    (tmp_path / "own.txt").write_text("words")
    with pytest.raises(Rejected, match="disabled"):
        Database().run(f"SELECT * FROM read_text('{tmp_path}/own.txt')")


def test_a_cast_that_fails_names_the_shard(web):
    with pytest.raises(BadInput, match=r"--flag failed on a sample of .*/1.parquet: .*three.*TRY_CAST"):
        values("text::INT", web)
    with pytest.raises(UsageError, match=r"Cannot compare.*TRY_CAST"):
        values("text > 0.5", web)


@pytest.mark.slow
def test_a_list_of_100_000_values_keeps_the_rows_in_order(tmp_path):
    ids = np.random.default_rng(0).permutation(300_000)
    source = of_tables(tmp_path / "ids", *(pa.table({"id": part}) for part in np.split(ids, 3)))
    listed = ", ".join(map(str, range(0, 300_000, 3)))
    assert values(f"id IN ({listed})", source, kind="condition") == (ids % 3 == 0).tolist()


def test_duckdb_loads_only_for_an_expression_and_ignores_the_machines_zone():
    program = """if True:
        import sys, shardtool.expressions, shardtool.planning, shardtool.inspection.command
        assert "duckdb" not in sys.modules
        print(shardtool.expressions.database.Database().run("SELECT day(TIMESTAMPTZ '2024-01-01 23:30:00Z')")[0][0])
    """
    environment = os.environ | {"TZ": "Asia/Tokyo"}
    assert subprocess.check_output([sys.executable, "-c", program], env=environment, text=True) == "1\n"
