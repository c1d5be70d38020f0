"""For the few tests of a decision that tallyboard takes by the real clock."""

import functools
from contextlib import suppress

import pytest

ATTEMPTS = 8


def retried(test):
    """Passes if one attempt does. Each attempt has an empty `tmp_path` of its own.

    Use it only where the test needs a call to be quick. A busy machine can hold up some attempts,
    whereas a fault fails them all.
    """

    def attempt(number, arguments):
        if "tmp_path" in arguments:
            (directory := arguments["tmp_path"] / f"attempt{number}").mkdir()
            arguments = {**arguments, "tmp_path": directory}
        test(**arguments)

    @functools.wraps(test)
    def until_it_passes(**arguments):
        for number in range(1, ATTEMPTS):
            with suppress(Exception, pytest.fail.Exception):
                attempt(number, arguments)
                return
        attempt(ATTEMPTS, arguments)

    return until_it_passes
