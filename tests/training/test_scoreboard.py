"""The small part of the scoreboard. `make scoreboard` runs all of it."""

import pytest

from scoreboard import parts
from scoreboard.cases import outcome


@pytest.mark.slow
@pytest.mark.parametrize(
    "case", [case for case in parts.cases(parts.PLAIN) if case.small], ids=lambda case: case.name
)
def test_case(case):
    assert outcome(case) is None
