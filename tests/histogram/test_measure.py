"""The core's `measure`, `distances` and `sizes_of`, against numpy and against `reduce`."""

import itertools
import math
import random

import ml_dtypes
import numpy as np
import pytest
import torch

from tallyboard import _native
from tallyboard._input.arrays import borrow

DTYPES = ["f2", "f4", ">f4", "f8", ml_dtypes.bfloat16, ml_dtypes.float8_e5m2]
RULES = [_native.Bins.tensorflow(), _native.Bins.histc(128, 0, 0), _native.Bins.histc(9, -1, 2)]
FIELDS = "min", "max", "num", "sum", "sum_squares", "nan_count", "inf_count"
# Each limit of float16 with its neighbour, and for a largest value of 7e4 those of float8.
SPECIAL = [0, -0.0, 2.0**-25, 2.0**-24, 65504, 65519.996, 65520, -7e4, 7e4 / 458752, 7e4 / 7.5e9]
SPOILING = [np.nan, np.inf, -np.inf]

# Casts overflow, and infinities are subtracted.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def random_array(rng, shape, dtype):
    """Values of many sizes in a permuted view, which may be reversed, strided or broadcast."""
    numbers = np.random.default_rng(rng.getrandbits(32))
    order = rng.sample(range(len(shape)), len(shape))
    steps = [rng.choice([1, 1, 1, 1, -1, 2, 0]) for _ in shape]
    stored = [shape[axis] * abs(steps[axis]) or 1 for axis in order]
    values = np.array(numbers.normal(size=stored) * np.exp(numbers.normal(-5, 4, stored)))
    for special in rng.sample(SPECIAL + SPOILING, rng.choice([0, 2, 8])):
        values.flat[numbers.integers(values.size, size=2)] = special
    values = values.astype(dtype).transpose(np.argsort(order))
    if shape and rng.random() < 0.5:
        values[..., :: rng.choice([2, 7])] = 0
    return np.broadcast_to(values[(*(slice(None, None, step or 1) for step in steps), ...)], shape)


def random_shape(rng):
    return [rng.choice([1, 2, 3, 8, 17, 40]) for _ in range(rng.randrange(1, 4))]


def fields(stats):
    return [getattr(stats, name) for name in FIELDS]


def expected_magnitudes(values):
    sizes = np.abs(values.astype(np.float64))
    largest = sizes[np.isfinite(sizes)].max(initial=0)
    limits = np.inf, 0, 2.0**-25, math.nextafter(65520, 0), largest / 458752, largest / 7516192768
    return [int((sizes <= limit).sum()) for limit in limits]


def expected_peaks(values, axis):
    sizes = np.moveaxis(np.abs(values.astype(np.float64)), axis, 0)
    return sizes.reshape(len(sizes), -1).max(1)


def expected_channels(values, axis):
    peaks = expected_peaks(values, axis)
    ranked = np.sort(peaks)[::-1]  # numpy sorts NaN last.
    rank = min(max(len(peaks) // 10, 1), len(peaks) - 1)
    return np.count_nonzero(peaks), ranked[0], ranked[rank], peaks.argmax()


def check(values, axes, rules):
    array = borrow(values)
    magnitudes = expected_magnitudes(values)
    for axis, rule in zip(axes, itertools.cycle(rules)):
        with_bins, without = _native.measure([(array, rule, True, axis), (array, None, True, axis)])
        reduced = _native.reduce(array, rule)
        assert with_bins.histogram.edges == reduced.edges
        assert with_bins.histogram.counts == reduced.counts
        assert fields(with_bins.stats) == fields(with_bins.histogram.stats) == fields(reduced.stats)
        assert fields(without.stats) == fields(_native.reduce(array, RULES[1]).stats)
        assert with_bins.magnitudes == without.magnitudes == magnitudes
        for measured in (with_bins, without):
            np.testing.assert_equal(measured.channels, expected_channels(values, axis))
            peaks = np.broadcast_to(np.frombuffer(measured.peaks, "f4"), values.shape[axis])
            np.testing.assert_equal(peaks, expected_peaks(values, axis).astype("f4"))


def test_any_layout_and_type(kernel):
    rng = random.Random(0)
    for _ in range(300):
        values = random_array(rng, random_shape(rng), rng.choice(DTYPES))
        check(values, [rng.randrange(-values.ndim, values.ndim)], [rng.choice(RULES)])


@pytest.mark.parametrize("dtype", ["f4", "f8", "f2"])
def test_arrays_that_threads_share(configure, dtype):
    configure(_native.runtime()[0], 3)
    rng = random.Random(1)
    for shape in [(5, 301, 777), (3, 50_021, 7)]:
        check(random_array(rng, shape, dtype), range(3), RULES)


def test_rows_that_overlap_have_equal_strides():
    values = np.random.default_rng(0).normal(size=200)
    check(np.lib.stride_tricks.sliding_window_view(values, 30), [0, 1], RULES)


def test_a_broadcast_axis_takes_no_memory():
    values = np.broadcast_to(np.float32([[0], [-3]]), (2, 1 << 40))
    (measured,) = _native.measure([(borrow(values), None, True, 1)])
    assert measured.channels == (1 << 40, 3, 3, 0)
    assert measured.magnitudes == [2 << 40, 1 << 40, 1 << 40, 2 << 40, 1 << 40, 1 << 40]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_tensor_keeps_its_axes(dtype):
    images = torch.randn(2, 12, 5, 7, generator=torch.Generator().manual_seed(0)).to(dtype)
    for tensor in (images, images.contiguous(memory_format=torch.channels_last)):
        found = _native.measure([(borrow(tensor), None, False, axis) for axis in range(-4, 4)])
        expected = [expected_channels(tensor.float().numpy(), axis) for axis in range(-4, 4)]
        assert [each.channels for each in found] == expected


def test_only_what_is_asked_for_and_refusals_in_their_places():
    row, empty = borrow(np.float64([1, 1 + 2e-16])), borrow(np.empty((0, 3), "f4"))
    plain, no_axis, narrow, of_nothing, of_scalar = _native.measure(
        [
            (row, None, False, None),
            (row, None, False, -2),
            (row, _native.Bins.equal(50), True, 0),
            (empty, RULES[1], True, 1),
            (borrow(torch.tensor(1.0)), None, False, 0),
        ]
    )
    assert (plain.stats.num, plain.histogram, plain.magnitudes, plain.channels) == (2, *[None] * 3)
    assert [type(each) for each in (no_axis, narrow, of_scalar)] == [ValueError] * 3
    assert "no axis -2" in str(no_axis)
    assert (of_nothing.stats.num, of_nothing.magnitudes, of_nothing.channels) == (0, [0] * 6, None)


def expected_distance(one, other):
    wide = "f4" if one.dtype.name == "float32" else "f8"
    difference = (one.astype(wide) - other.astype(wide)).astype("f8")
    return np.sqrt(np.square(difference).sum()), np.count_nonzero(difference)


def test_distances_between_any_layouts(kernel):
    rng, pairs = random.Random(2), []
    for shape in [*(random_shape(rng) for _ in range(400)), [], [5, 301, 777], [3, 70_001]]:
        dtype = rng.choice(DTYPES)
        one = random_array(rng, shape, dtype)
        other = rng.choice(
            [random_array(rng, shape, dtype), (one.astype("f8") * 0.9).astype(dtype)]
        )
        pairs.append(rng.sample([one, np.asarray(other)], 2))
    found = _native.distances([tuple(map(borrow, pair)) for pair in pairs])
    expected = [expected_distance(*pair) for pair in pairs]
    np.testing.assert_allclose(found, expected, rtol=1e-13)
    assert {"nan", "inf"} < {str(norm) for norm, _ in found}


def test_distances_of_empty_and_unlike_arrays():
    pairs = [(np.ones((0, 2)),) * 2, (np.ones((2, 3)), np.ones(6)), (np.ones(2), np.ones(2, "f4"))]
    empty, shapes, dtypes = _native.distances([tuple(map(borrow, pair)) for pair in pairs])
    assert empty == (0, 0)
    assert repr(shapes) == "ValueError('the shapes [2, 3] and [6] differ')"
    assert repr(dtypes) == "ValueError('the two arrays have different dtypes')"


def test_sizes_of_many_arrays(kernel):
    rng = random.Random(3)
    shapes = [*(random_shape(rng) for _ in range(300)), [5, 301, 777]]
    all_values = [random_array(rng, shape, rng.choice(DTYPES)) for shape in shapes]
    all_values += [np.full(99, value, "f4") for value in (0, 1e-30, 1e30)]
    all_values.append(np.float32([0] * 40 + [np.nan] + [0] * 40))
    wide = [values.astype("f8") for values in all_values]
    expected = [(np.abs(each).max(), np.sqrt(np.square(each).sum()), each.size) for each in wide]
    found = _native.sizes_of([borrow(values) for values in all_values])
    np.testing.assert_allclose(found, expected, rtol=1e-5)
    np.testing.assert_equal(found, [_native.size_of(borrow(values)) for values in all_values])


def test_results_are_the_same_for_any_number_of_threads(configure):
    values = np.random.default_rng(0).standard_normal((2, 2_100_000), np.float32)
    pairs = [tuple(map(borrow, values[:, :size])) for size in (70_000, 600_000, None, *[9000] * 40)]

    def results(threads):
        configure(_native.runtime()[0], threads)
        found = _native.measure([(one, rule, True, 0) for one, _ in pairs for rule in RULES])
        rows = [(fields(m.stats), m.histogram.counts, m.magnitudes, m.channels) for m in found]
        return rows, _native.distances(pairs), _native.sizes_of([one for one, _ in pairs])

    assert results(1) == results(2) == results(5)
