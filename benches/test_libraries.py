"""Counting alone, on one thread, beside the libraries that do nothing else.

tallyboard also finds the range and both sums. The libraries only count.
"""

import statistics

import boost_histogram
import fast_histogram
import ihist
import numpy as np
import pytest
import torch

import tallyboard

from harness import data
from harness.scale import scaled
from harness.turns import in_turns
from harness.writers import OURS, settings

ROUNDS = scaled(9, 1)


def with_boost(values, axis):
    storage = boost_histogram.storage.Int64()
    return boost_histogram.Histogram(axis, storage=storage).fill(values).values()


def of_floats():
    tensor = data.normal()
    values, axis = tensor.numpy(), boost_histogram.axis.Regular(1000, -6, 6)
    return {
        OURS: lambda: tallyboard.histc(values, 1000, -6, 6),
        "fast-histogram": lambda: fast_histogram.histogram1d(values, 1000, (-6, 6)),
        "boost-histogram": lambda: with_boost(values, axis),
        "torch.histc": lambda: torch.histc(tensor, 1000, -6, 6).numpy(),
    }


def of_integers(dtype, bits):
    bins = 1 << bits
    values = ((data.normal().numpy() / 12 + 0.5) * bins).clip(0, bins - 1).astype(dtype)
    axis = boost_histogram.axis.Integer(0, bins)
    return {
        OURS: lambda: tallyboard.histc(values, bins, 0, bins),
        "ihist": lambda: ihist.histogram(values, bits=bits, parallel=False),
        "boost-histogram": lambda: with_boost(values, axis),
    }


RACES = {
    "float32 in 1,000 bins": of_floats,
    "uint8 in 256 bins": lambda: of_integers(np.uint8, 8),
    "uint16 in 4,096 bins": lambda: of_integers(np.uint16, 12),
}


@pytest.fixture
def one_thread():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    with settings(threads=1):
        yield
    torch.set_num_threads(before)


@pytest.mark.usefixtures("one_thread")
def test_counting_alone(note):
    note("\n| 16M values, one thread | tallyboard | Libraries | Ratio |\n|---|---|---|---|")
    for race, make in RACES.items():
        contenders = make()
        counts = np.array(contenders[OURS]().bucket_counts)
        for name in contenders.keys() - {OURS}:
            # A value at an edge may go to either side.
            assert np.abs(contenders[name]() - counts).sum() <= data.LARGE / 1000, name
        seconds = in_turns(contenders, ROUNDS)
        millis = {name: statistics.median(times) * 1e3 for name, times in seconds.items()}
        ours, ranked = millis.pop(OURS), sorted(millis, key=millis.get)
        peers = ", ".join(f"{name} {millis[name]:.3g} ms" for name in ranked)
        note(f"| {race} | {ours:.3g} ms | {peers} | {millis[ranked[0]] / ours:.1f}x |")
