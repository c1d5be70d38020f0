"""The scoreboard of `tallyboard diff`, on a small transformer that needs no download."""

import pytest

from scoreboard.comparing import cases
from scoreboard.comparing.scoring import verdict_on

# These start a compiler or other processes.
SLOW = {"compiled", "fsdp2"}


def required(subject):
    for case in cases.cases_of(subject):
        if case.group in cases.REQUIRED:
            is_slow = SLOW.intersection(case.b)
            yield pytest.param(case, id=str(case), marks=[pytest.mark.slow] if is_slow else [])


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("runs")


@pytest.mark.parametrize("case", [*required("small-transformer")])
def test_verdict(case, cache):
    result = verdict_on(case, cache)
    assert case.is_right(result), result
