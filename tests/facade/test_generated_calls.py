"""Generated calls, on our writers and on the originals.

If the original logs a call, we log the same, or the difference is a documented departure. If both
raise, the type is the same. `WIDE=1 pytest tests/facade/test_generated_calls.py` makes over
40,000 calls, and takes about a quarter of an hour.
"""

import logging
import os
import pickle
import shutil
from itertools import chain
from pathlib import Path

import numpy as np
import pytest

from support import arguments, departures
from support.originals import (
    BOTH,
    TORCH,
    X,
    assert_same_directories,
    built_in_type,
    has_records,
    name_of,
    outcome,
)

pytestmark = pytest.mark.filterwarnings("ignore")
WIDE = bool(os.environ.get("WIDE"))


def difference(flavour, root, case):
    """How we break one of the two rules, or None."""
    shutil.rmtree(root, ignore_errors=True)
    theirs = outcome(flavour.theirs, root / "theirs", case)
    ours = outcome(flavour.ours, root / "ours", case)
    found = None
    if ours is not None and has_records(root / "ours"):
        return f"wrote something, and raised {ours!r}"
    if theirs is not None:
        if ours is not None and not isinstance(ours, built_in_type(theirs)):
            found = f"raised {ours!r}, not {theirs!r}"
    elif ours is not None:
        found = f"raised {ours!r}"
    elif has_records(root / "theirs"):
        try:
            assert_same_directories(root / "ours", root / "theirs")
        except Exception as error:  # Also for a file of the original's that cannot be parsed.
            found = f"logged something else: {error!r}"
    return None if found and departures.departure(flavour, case, theirs is None) else found


@pytest.mark.timeout(3600 if WIDE else 300)
@pytest.mark.parametrize("flavour", BOTH, ids=name_of)
def test_generated_calls(flavour, tmp_path, caplog):
    caplog.set_level(logging.CRITICAL)
    kind = flavour.theirs.SummaryWriter
    cases = arguments.random_cases(kind, seed=0, count=6000 if WIDE else 220)
    cases = list(chain(arguments.every_simple_case(kind) if WIDE else [], cases))
    found = [(case, difference(flavour, tmp_path / "case", case)) for case in cases]
    print(len(cases), "calls")
    lines = [f"{case}: {what[:200]}" for case, what in found if what]
    assert not lines, "\n".join(lines)


@pytest.mark.parametrize("flavour", BOTH, ids=name_of)
def test_every_method_is_generated_and_its_good_call_is_logged_alike(flavour, tmp_path):
    kind = flavour.theirs.SummaryWriter
    good = {id(case.arguments): case for case in arguments.places(kind)}.values()
    # These two take only a path, and an integer there would be opened as a file descriptor.
    methods = {case.method for case in good} | {"add_onnx_graph", "add_openvino_graph"}
    assert {name for name in dir(kind) if name.startswith("add_")} <= methods
    for number, case in enumerate(good):
        ours, theirs = (tmp_path / f"{side}{number}" for side in ("ours", "theirs"))
        assert outcome(flavour.theirs, theirs, case) is outcome(flavour.ours, ours, case) is None
        assert has_records(theirs)
        assert_same_directories(ours, theirs)


def test_each_departure_is_documented():
    page = (Path(__file__).parents[2] / "docs/reference/compatibility.md").read_text()
    rows = [*departures.WHERE_THE_ORIGINAL_LOGS, *departures.WHERE_BOTH_RAISE]
    assert [row for row in rows if f"\n| {row}" not in page] == []


@pytest.mark.parametrize(
    ("flavour", "method", "value"),
    [
        (X, "add_histogram", [{"a": 1}]),
        (X, "add_histogram", [1.0, None]),
        (X, "add_histogram", ["text"]),
        (X, "add_histogram", [[]]),
        (TORCH, "add_scalar", ["text"]),
    ],
    ids=lambda value: getattr(value, "name", str(value)),
)
def test_what_ray_and_composer_catch(flavour, tmp_path, method, value):
    def log(writer):
        getattr(writer, method)("my_tag", value)

    ours = outcome(flavour.ours, tmp_path / "ours", log)
    assert type(ours) is built_in_type(outcome(flavour.theirs, tmp_path / "theirs", log))
    assert str(ours).startswith("'my_tag': ")


def test_a_fault_in_a_list_has_its_own_type_and_that_of_torchs_writer(writer):
    with pytest.raises(ValueError, match=r"^'x': the input has no element") as caught:
        writer.add_histogram("x", [])
    for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):
        assert isinstance(error, NotImplementedError)
        assert isinstance(error, ValueError)
        assert error.args == caught.value.args
    with pytest.raises(ValueError, match="no element") as caught:
        writer.add_histogram("x", np.ones(0))
    assert caught.type is ValueError
