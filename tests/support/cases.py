"""How many cases a test tries. `make test` runs each test on a fixed sample of them, and `make test-all` on all."""

import os

from hypothesis import settings

ALL_CASES = os.environ.get("SHARDTOOL_TEST_CASES") == "all"
USUAL_EXAMPLES = 25  # of a property test, with all cases


def by_depth(*, quick, full):
    return full if ALL_CASES else quick


def sampled(cases, *, one_in):
    return list(cases)[:: by_depth(quick=one_in, full=1)]


def examples(count):
    """Settings for a property test that has `count` examples with all cases, and in proportion otherwise."""
    return settings(max_examples=count * settings().max_examples // USUAL_EXAMPLES)
