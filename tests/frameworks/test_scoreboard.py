"""The small cases of the scoreboard that need a framework."""

import pytest

from scoreboard import parts
from scoreboard.cases import outcome

pytestmark = pytest.mark.frameworks


@pytest.mark.parametrize("part", parts.WITH_FRAMEWORKS)
def test_part(part):
    outcomes = {case.name: outcome(case) for case in parts.cases([part]) if case.small}
    assert outcomes
    assert {name: wrong for name, wrong in outcomes.items() if wrong} == {}
