"""The fuzzers run outside the tests, so this keeps their targets in step with the code."""

import random

import pytest

from fuzz import (
    csv_cells,
    documents,
    json_splitter,
    mds_folder,
    megatron_index,
    npy_arrays,
    tar_scan,
    text_lines,
    zip_members,
)

TABLES = [csv_cells, text_lines, npy_arrays, megatron_index, mds_folder]


@pytest.mark.parametrize(
    "target", [tar_scan, json_splitter, documents, zip_members, *TABLES], ids=lambda module: module.__name__
)
def test_each_seed_passes_whole_and_cut(target):
    for seed in target.seeds():
        for stop in (len(seed), *range(0, len(seed), 97)):
            target.check(seed[:stop])


def test_documents_with_one_value_changed():
    for number, seed in enumerate(documents.seeds()):
        for change in range(100):
            documents.check(documents.mutate(seed, 100 * number + change))


@pytest.mark.parametrize("target", TABLES, ids=lambda module: module.__name__)
def test_tables_with_one_byte_changed(target):
    chance, seeds = random.Random(0), list(target.seeds())
    for _ in range(100):
        data = bytearray(chance.choice(seeds))
        data[chance.randrange(len(data))] = chance.choice([0, 1, 255, chance.randrange(256)])
        target.check(bytes(data))


def test_mds_indexes_with_one_value_changed():
    for number, seed in enumerate(mds_folder.seeds()):
        for change in range(25):
            mds_folder.check(mds_folder.mutate(seed, 3 * (100 * number + change)))
