"""The checks by themselves, on snapshots that are written out by hand."""

import ast
import math
from pathlib import Path

import pytest

import tallyboard
from tallyboard import _native
from tallyboard._snapshot.rows import Key, Row, Size
from tallyboard._snapshot.snapshot import Snapshot
from tallyboard.training._checks.blame import Recording
from tallyboard.training._checks.divergence import Divergence

NAN = math.nan


def row(size=1.0, **fields):
    """The row of 100 values of this magnitude."""
    finite = (math.inf, -math.inf, 0, 0, 0, 100) if math.isnan(size) else None
    return Row(stats=_native.Statistics(*finite or (-size, size, 100, 0, 100 * size**2)), **fields)


def snapshot(step, metrics=None, **kinds):
    rows = {Key(kind, name): each for kind, named in kinds.items() for name, each in named.items()}
    return Snapshot(step, rows, metrics or {})


def recorded(step, outputs=(), gradients=(), rate=0.1):
    rows = {Key("activations", *key): Row(size=Size(10 * x, x, 100)) for key, x in outputs}
    rows |= {Key("gradients", name): Row(size=Size(norm)) for name, norm in gradients}
    return Snapshot(step, rows, learning_rates={0: rate})


def blamed(*last_steps):
    calm = {"outputs": [("a", 1), ("b", 1), (("a", 2), 1)], "gradients": [("b.w", 1), ("a.w", 1)]}
    steps = [calm] * 8 + [calm | each for each in last_steps]
    recording = Recording([recorded(n, **each) for n, each in enumerate(steps)], len(steps) - 1)
    return recording.culprit and (*recording.culprit.series, recording.culprit.step)


@pytest.mark.parametrize(
    ("last_steps", "expected"),
    [
        ([{}], None),
        ([{"outputs": [("a", 2.9), ("b", 2.9)]}], None),
        ([{"outputs": [("a", 1), ("b", 3.1)]}], ("rms", "b", 8)),
        ([{"outputs": [("a", 6), ("b", 1000)]}], ("largest", "a", 8)),
        ([{"outputs": [("a", 1), ("b", 6)]}, {"outputs": [("a", NAN)]}], ("largest", "b", 8)),
        ([{"outputs": [("b", 6)]}, {}], ("largest", "b", 8)),
        ([{"outputs": [("b", 6)]}, {}, {}], None),
        ([{"outputs": [("b", 6)]}, {}, {"outputs": [("a", 6)]}], ("largest", "a", 10)),
        ([{"outputs": [("a", 1), ("b", 9), (("a", 2), 9)]}], ("largest", "b", 8)),
        ([{"outputs": [("a", 9), ("b", 9), (("a", 2), 9)]}], ("largest", "a", 8)),
        ([{"gradients": [("b.w", 20), ("a.w", 90)]}], ("gradient_norm", "a.w", 8)),
        ([{"gradients": [("b.w", NAN), ("a.w", NAN)]}], ("gradient_norm", "b.w", 8)),
        ([{"outputs": [("a", 6)], "gradients": [("b.w", NAN)]}], ("largest", "a", 8)),
    ],
)
def test_blame(last_steps, expected):
    assert blamed(*last_steps) == expected


def test_a_layer_that_often_has_huge_values_is_not_blamed_for_them():
    def culprit(a, b):
        steps = [[("a", 20 if n % 3 == 0 else 1), ("b", 1)] for n in range(20)] + [
            [("a", a), ("b", b)]
        ]
        found = Recording([recorded(n, each) for n, each in enumerate(steps)], 20).culprit
        return found and found.series.name

    assert [culprit(20, 1), culprit(20, 9), culprit(50, 9)] == [None, "b", "a"]


def test_an_adapter_that_grows_from_zero_is_not_blamed():
    steps = [[(("lora",), 1e-4 * n**2), ("a", 1), ("b", 9 if n == 8 else 1)] for n in range(9)]
    culprit = Recording([recorded(n, each) for n, each in enumerate(steps)], 8).culprit
    assert (culprit.series.name, culprit.step) == ("b", 8)


def test_the_explanation_has_the_values_and_the_learning_rate():
    steps = [recorded(n, [("a", 9 if n > 5 else 1)], rate=1 if n > 4 else 0.1) for n in range(8)]
    assert Recording(steps, 7).explanation() == (
        "The first layer to go wrong was 'a', at step 6: its largest output magnitude in steps 3 "
        "to 7 was 1, 1, 1, 9, 9. The learning rate rose from 0.1 to 1 at step 5."
    )


def subjects(*steps):
    """What is named for each pair of a snapshot and the step that was reported before it."""
    divergence, found = Divergence(raises=False, has_layers=True, has_recorder=False), []
    for each, previous_step in steps:
        divergence.examine_training(each, previous_step)
        found += [finding.subject for finding in divergence.take_findings()]
    return found


def forward(step, a, b, weights=NAN, loss=NAN, is_trained=True):
    outputs = {"a": row(a, is_trained=is_trained), "b": row(b, is_trained=True)}
    metrics = {} if loss is None else {"loss": loss}
    return snapshot(step, metrics, activations=outputs, weights={"a.w": row(weights)})


def backward(step, b, a, loss):
    return snapshot(step, {"loss": loss}, gradients={"b.w": row(b), "a.w": row(a)})


CLEAN = forward(0, 1, 1, weights=1, loss=1.0), None


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ([(forward(0, NAN, NAN), None)], ["activations/a"]),
        ([CLEAN, (forward(1, NAN, NAN), 0)], ["activations/a"]),
        ([CLEAN, (forward(9, NAN, NAN), 8)], ["loss"]),
        ([CLEAN, (forward(9, NAN, NAN, loss=None), 8)], ["the model"]),
        ([CLEAN, (forward(9, NAN, NAN, weights=1), 8)], ["activations/a"]),
        ([CLEAN, (forward(9, 1, NAN), 8)], ["activations/b"]),
        ([CLEAN, (forward(9, 1, NAN, is_trained=False), 8)], ["loss"]),
        ([CLEAN, (snapshot(8, {"loss": NAN}), 7), (forward(9, 1, NAN), 8)], ["loss"]),
        ([(snapshot(8, {"nll": NAN}), 7), (forward(9, 1, NAN, loss=None), 8)], ["nll"]),
        (
            [CLEAN, (snapshot(8, {"precision": NAN}), 7), (forward(9, 1, NAN), 8)],
            ["precision", "activations/b"],
        ),
        ([CLEAN, (backward(9, NAN, NAN, 1.0), 8)], ["gradients/b.w"]),
        ([CLEAN, (backward(9, 1, NAN, 1.0), 8)], ["gradients/a.w"]),
        ([CLEAN, (backward(1, NAN, NAN, NAN), 0), (backward(2, NAN, NAN, NAN), 1)], ["loss"]),
    ],
)
def test_a_tensor_is_named_only_if_the_nan_began_there(steps, expected):
    assert subjects(*steps) == expected


@pytest.mark.parametrize(
    "folder", ["_snapshot", "training/_checks", "training/_loop", "training/_output"]
)
def test_plain_data_is_all_that_they_see(folder):
    """import-linter cannot see torch being fetched from `sys.modules`, or a tag being parsed."""
    trees = [
        ast.parse(p.read_text()) for p in Path(tallyboard.__file__).parent.glob(f"{folder}/*.py")
    ]
    nodes = [node for tree in trees for node in ast.walk(tree)]
    assert len(trees) > 1
    assert not [n for n in nodes if isinstance(n, ast.Attribute) and n.attr == "modules"]
    parsers = {"partition", "rpartition", "split", "rsplit", "startswith", "removeprefix"}
    used = [n.value for n in nodes if isinstance(n, ast.Attribute) and n.attr in parsers]
    assert not [text for text in map(ast.unparse, used) if "tag" in text or "subject" in text]
