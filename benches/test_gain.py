"""This build's gain over another, in turns.

BASELINE_NATIVE names the other build's native module, inside its package:

    BASELINE_NATIVE=../old/python/tallyboard/_native.abi3.so make bench ARGS="-k test_gain"
"""

import importlib
import itertools
import os
import statistics
import sys
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

import tallyboard

from harness import data
from harness.scale import TINY, scaled
from harness.training import EVERY_STEP, RARELY, Training, with_monitor
from harness.turns import in_turns
from harness.writers import settings

# At the tiny size, the build may stand in for the baseline.
BASELINE = os.environ.get("BASELINE_NATIVE", tallyboard._native.__file__ if TINY else None)
pytestmark = pytest.mark.skipif(not BASELINE, reason="BASELINE_NATIVE is not set")

UNEVEN = np.linspace(-2, 2, 100) ** 3
RULES = {
    "default edges": lambda package, values: package.histogram(values),
    "128 fitted bins": lambda package, values: package.histc(values, 128),
}
KINDS = {
    "normal": lambda values: values,
    "heavy-tailed": lambda values: values * (1.5 * values.flip(0)).exp(),
    "constant": torch.ones_like,
    "narrow": lambda values: 1 + values / 100,
    "sorted": lambda values: values.sort().values,
    "very wide": lambda values: values * (8 * values.flip(0)).exp(),
    "half zeros": torch.relu,
}


@contextmanager
def importing_baseline():
    """In this block, `tallyboard` names the other package."""
    others = {name: m for name, m in sys.modules.items() if name.partition(".")[0] != "tallyboard"}
    with (
        mock.patch.dict(sys.modules, others, clear=True),
        mock.patch.object(sys, "path", [str(Path(BASELINE).parents[1]), *sys.path]),
    ):
        yield


@pytest.fixture(scope="module")
def baseline():
    """The other package, imported beside this one."""
    with importing_baseline():
        package = importlib.import_module("tallyboard")
    assert Path(package._native.__file__).samefile(BASELINE)
    return package


@pytest.fixture
def compare(baseline, note):
    """Starts a table, and gives the function that adds a row to it."""
    kernel = tallyboard._native.runtime()[0]
    note(f"\n| One thread, {kernel}, best ns a value | Baseline | This build | Gain |")
    note("|---|---|---|---|")

    def compare(label, reduce, tensors):
        def run(package):
            return [reduce(package, values) for values in tensors]

        for ours, theirs in zip(run(tallyboard), run(baseline), strict=True):
            assert ours.bucket_limits == theirs.bucket_limits
            assert ours.bucket_counts == theirs.bucket_counts
        contenders = {package: partial(run, package) for package in (baseline, tallyboard)}
        size = sum(values.numel() for values in tensors)
        seconds = in_turns(contenders, scaled(15 if size > 1 << 20 else 500, 1))
        before, after = (min(times) * 1e9 / size for times in seconds.values())
        note(f"| {label} | {before:.2f} | {after:.2f} | {before / after:.2f}x |")

    with settings(threads=1):
        baseline._native.configure(kernel, 1)
        yield compare


def test_kinds_of_data(compare):
    for kind, make in KINDS.items():
        values = make(data.normal())
        for rule, reduce in RULES.items():
            compare(f"{kind}, float32, {rule}", reduce, [values])
        for dtype in ("bfloat16", "float16", "float64"):
            converted = values.to(getattr(torch, dtype))
            compare(f"{kind}, {dtype}, default edges", RULES["default edges"], [converted])


def test_rules(compare):
    def binned(bins):
        return lambda package, values: package.histogram(values, bins)

    compare("100 uneven edges", binned(UNEVEN), [data.normal()])
    for name in ("scott", "doane", "fd", "auto"):
        compare(f'"{name}", 4M values', binned(name), [data.normal()[: 1 << 22]])


def test_short_arrays(compare):
    for size in (16, 1024, 4096, 65_536, 262_144):
        for kind in ("normal", "constant"):
            values = KINDS[kind](data.normal()[:size])
            for rule, reduce in RULES.items():
                compare(f"{size:,} {kind} values, {rule}", reduce, [values])


@data.REAL
def test_real_tensors(compare):
    for kind, tensors in data.distilgpt2().items():
        for rule, reduce in RULES.items():
            compare(f"distilgpt2's {kind}, {rule}", reduce, tensors)


def test_layers_on_all_threads(baseline, note, tmp_path):
    packages, square = (baseline, tallyboard), torch.ones(512, 512)
    baseline._native.configure(*tallyboard._native.runtime())
    note("\n| All threads, median ms | Baseline | This build | Gain |\n|---|---|---|---|")

    def compare(label, work, rounds, before=lambda _: None):
        contenders = {package: partial(work, package) for package in packages}
        seconds = in_turns(contenders, scaled(rounds, 1), before)
        old, new = (statistics.median(times) * 1e3 for times in seconds.values())
        note(f"| {label} | {old:.3g} | {new:.3g} | {old / new:.2f}x |")

    for size, (rule, reduce) in itertools.product((65_536, 600_000, 1 << 21), RULES.items()):
        work = partial(reduce, values=data.normal()[:size])
        compare(f"{size:,} values after a matmul, {rule}", work, 201, lambda _: square @ square)

    def log_model(package):
        for tag, values in data.gpt2_shaped().items():
            writers[package].add_histogram(tag, values)

    with ExitStack() as closing:
        writers = {
            package: closing.enter_context(package.SummaryWriter(tmp_path / str(number)))
            for number, package in enumerate(packages)
        }
        compare("GPT-2-shaped model, a call for each tensor", log_model, 21)
        compare("The same after a matmul", log_model, 21, lambda _: square @ square)


@pytest.mark.parametrize(
    ("label", "options", "rounds"),
    [
        ("Histograms, statistics and the overview", EVERY_STEP, 80),
        ("The flight recorder", {"flight_recorder": 100, **RARELY}, 160),
    ],
    ids=["everything", "recorder"],
)
def test_time_that_the_monitor_adds(note, tmp_path, label, options, rounds):
    with ExitStack() as closing:
        steps = {"plain": Training().step}
        steps["new"] = with_monitor(Training(), tmp_path / "new", closing, **options)
        steps["new"]()  # Libraries that are first imported in the block below would be lost.
        with importing_baseline():
            kind = importlib.import_module("tallyboard.training").Monitor
            steps["old"] = with_monitor(Training(), tmp_path / "old", closing, kind, **options)
        seconds = in_turns(steps, scaled(rounds, 1))
    step = statistics.median(plain := seconds["plain"])
    old, new = (statistics.median(np.subtract(seconds[name], plain)) for name in ("old", "new"))
    note(
        f"\n{label}: {new * 1e3:.1f} ms ({new / step:.1%}) added to a step of {step * 1e3:.0f} ms; "
        f"the baseline adds {old * 1e3:.1f} ms ({old / step:.1%})"
    )
