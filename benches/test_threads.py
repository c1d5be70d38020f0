"""Histograms with and without threads, each call made once after other work."""

import statistics
import time

import pytest
import torch

import tallyboard
from tallyboard import _native

from harness import data
from harness.measures import measure_all
from harness.scale import scaled
from harness.turns import in_turns
from harness.writers import settings

SIZES = scaled([1 << power for power in range(16, 25, 2)], [1 << 10])
ROUNDS = scaled(31, 1)
SQUARE = torch.ones(512, 512)
BEFORE = {"a 20 ms pause": lambda: time.sleep(0.02), "a matmul": lambda: SQUARE @ SQUARE}
WORK = {
    "Default edges": (torch.float32, tallyboard.histogram),
    "128 fitted bins": (torch.float32, lambda values: tallyboard.histc(values, 128)),
    "The same with magnitudes and channels": (torch.float32, measure_all),
    "bfloat16": (torch.bfloat16, tallyboard.histogram),
}


def gain(reduce, values, before):
    kernel, threads = _native.runtime()
    counts = {"one": 1, "all": threads}

    def prepare(name):
        _native.configure(kernel, counts[name])
        before()

    with settings():
        seconds = in_turns(dict.fromkeys(counts, lambda: reduce(values)), ROUNDS, prepare)
    return statistics.median(seconds["one"]) / statistics.median(seconds["all"])


@pytest.mark.parametrize("before", BEFORE)
def test_gain_from_threads(note, before):
    sizes = " | ".join(f"{size:,}" for size in SIZES)
    note(f"\n| Gain from threads after {before} | {sizes} |\n|---|{'---|' * len(SIZES)}")
    for name, (dtype, reduce) in WORK.items():
        values = data.normal(dtype=dtype)
        gains = [gain(reduce, values[:size], BEFORE[before]) for size in SIZES]
        note(f"| {name} | " + " | ".join(f"{ratio:.2f}x" for ratio in gains) + " |")
