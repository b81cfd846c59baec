"""The fuzzers run outside the tests, so this keeps their targets in step with the code."""

import pytest

from fuzz import documents, json_splitter, tar_scan


@pytest.mark.parametrize("target", [tar_scan, json_splitter, documents], ids=lambda module: module.__name__)
def test_each_seed_passes_whole_and_cut(target):
    for seed in target.seeds():
        for stop in (len(seed), *range(0, len(seed), 97)):
            target.check(seed[:stop])


def test_documents_with_one_value_changed():
    for number, seed in enumerate(documents.seeds()):
        for change in range(100):
            documents.check(documents.mutate(seed, 100 * number + change))
