"""--align-by: parties that reshard apart get the same keys in the same batches."""

import gzip
import random

import pyarrow as pa
import pyarrow.csv
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardtool
from tests.support.cluster import Cluster, epoch_of
from tests.support.command_line import invoke
from tests.support.data import FORMATS, contents, flat, read_shards, write_table, write_tar
from tests.support.guarantees import batch_sizes, check_reading, fresh_folder, node_lists, seeds, spread
from tests.support.workers import reshard_with_workers

NAMES = st.text("abcXYZ019_-é中", min_size=1, max_size=8).map("k{}".format)


def write_party(folder, keys, format, files=1, column="key", width=1):
    """Returns the options that align it."""
    for part in range(files):
        own, path = keys[part::files], folder / f"part-{part}.{format}"
        if format == "tar":
            write_tar(path, [(f"{key}.txt", str(key).ljust(width).encode()) for key in own])
            continue
        table = pa.table({f"{column}_note": [f"about {key}".ljust(width) for key in own], column: own})
        if format == "csv":
            folder.mkdir(exist_ok=True)
            pyarrow.csv.write_csv(table, path)
        else:
            write_table(path, table)
    return {"align_by": "__key__" if format == "tar" else column}


def keys_in(dataset, column="key"):
    return [str(sample[column]) for sample in flat(read_shards(dataset))]


@given(
    st.lists(NAMES, min_size=27, max_size=60, unique=True)
    | st.lists(st.integers(-99, 2**62), min_size=27, unique=True),
    st.lists(st.sampled_from([*FORMATS, "csv"]), min_size=2, max_size=2),
    node_lists,
    batch_sizes,
    seeds,
    st.booleans(),
)
@pytest.mark.slow
def test_two_parties_get_the_same_keys_in_the_same_batches(keys, formats, ranks, batch_size, seed, other_topology):
    agreed = keys[:-8]
    holdings = [
        (keys[:-4], "customer", 1, 1),
        (random.Random(seed).sample(agreed + keys[-4:], len(keys) - 4), "id", 3, 2),
    ]
    seen, digests = [], []
    with fresh_folder() as folder:
        (folder / "keys.txt").write_text("".join(f"{key}\n" for key in agreed), "utf-8")
        for format, (own, column, files, shards) in zip(formats, holdings, strict=True):
            home = folder / column
            home.mkdir()
            options = write_party(home / "raw", own, format, files, column)
            topology = {"world_size": 5} if other_topology else {"ranks_per_node": ranks}
            options |= {"shards": shards * topology.get("world_size", sum(ranks)), "only_keys": folder / "keys.txt"}
            made = shardtool.reshard(home / "raw", home / "even", seed=seed, **topology, **options)
            assert spread(map(len, read_shards(made.dataset))) <= 1
            planned = shardtool.plan(made.dataset, output=home / "plan.json", ranks_per_node=ranks, seed=seed)

            def key_of(sample, name=options["align_by"]):
                return str(sample[name])

            assert spread(map(len, check_reading(planned, home, batch_size, list(map(str, agreed)), key_of))) <= 1
            cluster = Cluster(planned.manifest if other_topology else made.manifest, home)
            readers = cluster.readers(batch_size, remainder="pad") + cluster.readers(batch_size + 1)
            seen.append([[list(map(key_of, b)) for b in epoch_of(r, epoch)] for r in readers for epoch in (0, 5)])
            digests.append(made.key_digest)
    assert seen[0] == seen[1]
    assert digests[0] == digests[1] is not None


@pytest.mark.parametrize("format", FORMATS)
def test_memory_and_jobs_change_no_byte(tmp_path, format):
    options = write_party(tmp_path / "raw", list(range(1500)), format, files=3, width=300) | {"nodes": 3}
    reshard_with_workers(tmp_path / "raw", tmp_path / "ample", **options)
    tight = shardtool.reshard(tmp_path / "raw", tmp_path / "tight", memory="100kB", **options)
    assert contents(tmp_path / "tight") == contents(tmp_path / "ample")
    assert tight.rounds > 1 or format == "tar"  # whose samples stay in their files


def test_the_digest_changes_with_the_keys_the_seed_and_the_ranks(tmp_path):
    def aligned(name, keys, **options):
        made = shardtool.reshard(
            [{"key": key} for key in keys], tmp_path / name, align_by="key", **{"nodes": 2, **options}
        )
        return keys_in(made.dataset), made.key_digest

    order, digest = aligned("first", range(50))
    other_order, other_digest = aligned("seed", range(50), seed=1)
    assert list(map(str, range(50))) != order != other_order and digest != other_digest
    assert aligned("as-text", map(str, reversed(range(50)))) == (order, digest)
    assert aligned("as-floats", map(float, range(50)))[1] == digest
    assert aligned("other-ranks", range(50), nodes=3)[1] != digest
    assert aligned("one-changed", range(1, 51))[1] != digest
    assert digest in invoke("inspect", tmp_path / "first").stdout


@pytest.mark.parametrize("kind", ["large_string", "binary", "dictionary", "uint8", "jsonl"])
def test_a_key_is_its_text_whatever_its_type(tmp_path, kind):
    texts = pa.array(map(str, range(40)))
    typed = texts.dictionary_encode() if kind == "dictionary" else texts.cast("int64" if kind == "jsonl" else kind)
    sources = [
        write_table(tmp_path / "plain.parquet", {"key": texts, "n": range(40)}),
        write_table(tmp_path / f"typed.{'jsonl' if kind == 'jsonl' else 'arrow'}", {"key": typed, "n": range(40)}),
    ]
    first, second = (shardtool.reshard(each, f"{each}-even", nodes=2, align_by="key").dataset for each in sources)
    assert keys_in(first, "n") == keys_in(second, "n")


def test_a_csv_key_keeps_its_leading_zeros(tmp_path):
    keys = [f"{n:04d}" for n in range(30)]
    (tmp_path / "a.csv").write_text("key,n\n" + "".join(f"{key},1\n" for key in keys))
    first = shardtool.reshard(tmp_path / "a.csv", tmp_path / "a", nodes=2, align_by="key")
    second = shardtool.reshard([{"key": key} for key in keys], tmp_path / "b", nodes=2, align_by="key")
    assert keys_in(first.dataset) == keys_in(second.dataset)


@pytest.mark.parametrize(
    "data",
    [
        b"a b\nc\n\xc3\xa9",
        b"\xef\xbb\xbfa b\r\nc\r\n\r\n\xc3\xa9\r\nc\r\n",
        "a b\r\nc\r\né\r\n".encode("utf-16"),
        gzip.compress("é\nc\na b\n".encode(), mtime=0),
    ],
    ids=["plain", "spreadsheet", "utf-16", "gzip"],
)
def test_the_key_file_may_come_from_any_tool(tmp_path, data):
    (tmp_path / "keys.txt").write_bytes(data)
    options = write_party(tmp_path / "raw", ["a", "a b", "b", "c", "é"], "parquet")
    made = shardtool.reshard(tmp_path / "raw", tmp_path / "even", nodes=1, only_keys=tmp_path / "keys.txt", **options)
    assert sorted(keys_in(made.dataset)) == ["a b", "c", "é"]


def refusal(tmp_path, **options):
    with pytest.raises(shardtool.Error) as caught:
        shardtool.reshard(tmp_path / "raw", tmp_path / "even", nodes=1, **options)
    assert not contents(tmp_path / "even")
    return str(caught.value)


@pytest.mark.parametrize(
    ("lines", "words"),
    [
        ("a\nx\nb\n", ["1 of the keys in", "keys.txt", "missing", "such as 'x'."]),
        ("w\nx\ny\nz\n", ["4 of the keys in", "such as 'w', 'x', 'y'."]),
        ("", ["keys.txt has no keys"]),
        ("\n\n", ["keys.txt has no keys"]),
        (None, ["keys.txt"]),
    ],
)
def test_agreed_keys_must_all_be_there(tmp_path, lines, words):
    if lines is not None:
        (tmp_path / "keys.txt").write_text(lines)
    options = write_party(tmp_path / "raw", ["a", "b", "c"], "jsonl")
    message = refusal(tmp_path, only_keys=tmp_path / "keys.txt", **options)
    assert all(word in message for word in words), message


@pytest.mark.parametrize("format", FORMATS)
def test_a_duplicate_key_is_refused_with_both_places(tmp_path, format):
    message = refusal(tmp_path, **write_party(tmp_path / "raw", ["a", "b", "c", "d", "e", "c"], format, files=2))
    assert "'c' is a duplicate" in message
    assert f"part-0.{format} (sample 1) and " in message and f"part-1.{format} (sample 2)" in message


def test_a_duplicate_does_not_hide_a_missing_key_or_overflow_memory(tmp_path):
    (tmp_path / "keys.txt").write_text("a\nb\n")
    options = write_party(tmp_path / "raw", ["a"] * 2000, "parquet", width=300)
    assert "'a' is a duplicate" in refusal(tmp_path, only_keys=tmp_path / "keys.txt", memory="100kB", **options)


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("a.parquet", ["a", None], "'key' is null or missing in sample 1"),
        ("a.jsonl", ["a", "b", None], "'key' is null or missing in sample 2"),
        ("a.arrow", [1.0, float("nan")], "'key' is null or missing in sample 1"),
        ("a.parquet", [[1], [2]], "cannot serve as keys"),
        ("a.jsonl", [{"a": 1}, {"a": 2}], "cannot serve as keys"),
    ],
)
def test_a_sample_without_a_usable_key_is_refused(tmp_path, name, values, message):
    write_table(tmp_path / "raw" / name, {"key": values})
    found = refusal(tmp_path, align_by="key")
    assert message in found and name in found


@pytest.mark.parametrize(
    ("format", "options", "message"),
    [
        ("parquet", {"align_by": "id"}, "no column 'id'. Choose from: key_note, key"),
        ("tar", {"align_by": "key"}, "For a tar, the key is __key__"),
        ("parquet", {"align_by": "key", "group_by": "key"}, "Give one"),
        ("parquet", {"align_by": "key", "shuffle": False}, "Leave out --no-shuffle"),
        ("parquet", {"align_by": ""}, "--align-by takes the name of one column, not ''"),
        ("parquet", {"group_by": ["key", "key_note"]}, "--group-by takes the name of one column"),
        ("parquet", {"only_keys": "keys.txt"}, "--only-keys needs --align-by"),
        ("parquet", {"only_keys": "", "align_by": "id"}, "--only-keys must be a path or URL"),
    ],
)
def test_options_that_cannot_align_are_refused(tmp_path, format, options, message):
    write_party(tmp_path / "raw", ["a", "b"], format)
    assert message in refusal(tmp_path, **options)


class TestStayingInLine:
    @pytest.fixture
    def parties(self, tmp_path):
        options = {"nodes": 1, "align_by": "key", "seed": 7}
        return [
            shardtool.reshard([{"key": n, name: n} for n in range(200)], tmp_path / name, shards=shards, **options)
            for name, shards in (("bank", 4), ("shop", 10))
        ]

    def test_plan_inherits_the_seed_and_its_digest_tells_another_apart(self, parties, tmp_path):
        plans = [shardtool.plan(each.dataset, output=f"{each.dataset}.json", nodes=1) for each in parties]
        readers = [Cluster(each.manifest, tmp_path).readers(8)[0] for each in (parties[0], *plans)]
        first, *others = ([sample["key"] for sample in flat(each)] for each in readers)
        assert others == [first, first] and len({each.key_digest for each in readers}) == 1
        assert (
            {each.key_digest for each in (*parties, *plans, shardtool.inspect(plans[0].manifest))}
            == {shardtool.inspect(parties[1].dataset).key_digest}
            != {None}
        )
        reseeded = shardtool.plan(parties[0].dataset, output=tmp_path / "other.json", nodes=1, seed=0)
        assert reseeded.key_digest not in (None, plans[0].key_digest)
        assert Cluster(plans[0].manifest, tmp_path).readers(4)[0].key_digest != readers[0].key_digest

    @pytest.mark.parametrize("is_change", [False, True])
    def test_a_cache_keeps_them_in_line_whatever_their_shards(self, parties, tmp_path, is_change):
        def plan(party, **options):
            named = {"previous": party.manifest} if is_change else {"nodes": 1}
            datasets = [] if is_change else [party.dataset]
            return shardtool.plan(*datasets, output=f"{party.dataset}.json", cache="1MB", **named, **options)

        bank, shop = map(plan, parties)
        assert bank.key_digest == shop.key_digest is not None
        readers = [shardtool.Reader(each.manifest, local=tmp_path / "cache", batch_size=8) for each in (bank, shop)]
        for epoch in (0, 1):
            first, second = ([[sample["key"] for sample in batch] for batch in epoch_of(r, epoch)] for r in readers)
            assert first == second and sorted(flat(first)) == list(range(200))

    def test_its_shards_are_not_taken_for_plain_files(self, parties, tmp_path):
        with pytest.raises(shardtool.Error, match=f"Its samples are aligned.*Plan {parties[0].dataset} to keep"):
            shardtool.plan(tmp_path / "bank/shards", output=tmp_path / "plan.json", nodes=1)

    @pytest.mark.parametrize("remainder", ["even", "pad", "mask", "keep"])
    def test_a_transform_may_not_skip_samples(self, parties, tmp_path, remainder):
        cluster = Cluster(parties[0].manifest, tmp_path)
        options = {"remainder": remainder, "transform": lambda each: each if each["key"] != 3 else None}
        with pytest.raises(shardtool.Error, match=r"skipped row \d+ of .*aligned.*accept=\[.unaligned.\]"):
            list(cluster.readers(8, **options)[0])
        (alone,) = cluster.readers(8, accept=["unaligned"], **options)
        assert {sample["key"] for sample in flat(alone)} == set(range(200)) - {3}
