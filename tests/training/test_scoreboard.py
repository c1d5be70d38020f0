"""The small part of the scoreboard. `make scoreboard` runs all of it."""

from collections import Counter

import pytest

from tallyboard.training._checks import names

from scoreboard import parts
from scoreboard.cases import outcome


@pytest.mark.slow
@pytest.mark.parametrize(
    "case", [case for case in parts.cases(parts.PLAIN) if case.small], ids=lambda case: case.name
)
def test_case(case):
    assert outcome(case) is None


def test_the_scoreboard_has_each_mistake_in_two_programs():
    cases = [case for case in parts.cases(parts.PLAIN) if case.row == "Mistakes"]
    programs = Counter(case.name.partition(":")[0] for case in cases)
    assert programs.keys() == names.MISTAKES - names.MISTAKE_NOTES
    assert min(programs.values()) >= 2
