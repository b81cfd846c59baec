"""Costly tests try a sample of their cases in `make test`. The others are marked `thorough`, for `make test-rest`."""

import pytest
from hypothesis import settings

USUAL_EXAMPLES = 25  # of a property test, in `make test-rest`


def sampled(names, cases, *, one_in, always=(), **options):
    """Like `pytest.mark.parametrize`, but only one case in `one_in`, and those in `always`, are in `make test`."""
    has_one_name = isinstance(names, str) and "," not in names
    marked = [
        pytest.param(
            *([case] if has_one_name else case),
            marks=pytest.mark.thorough if number % one_in and case not in always else (),
        )
        for number, case in enumerate(cases)
    ]
    return pytest.mark.parametrize(names, marked, **options)


def examples(count):
    """Settings for a property test that has `count` examples in `make test-rest`, and in proportion otherwise."""
    return settings(max_examples=count * settings().max_examples // USUAL_EXAMPLES)
