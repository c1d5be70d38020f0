"""Seeded random arguments to the native module. A panic would be a RuntimeError, and fail."""

import contextlib
import random
import threading

import ml_dtypes
import numpy as np
import pytest

from tallyboard import _native, histc, histogram
from tallyboard._histogram.value import core_of

from support.events import read_values

CODES = ["f2", "f4", "f8", "i2", "i4", "i8", "u2", "u4", "u8"]
DTYPES = [np.dtype(order + code) for order in "<>" for code in CODES]
DTYPES += map(np.dtype, ["i1", "u1", "?", ml_dtypes.bfloat16, ml_dtypes.float8_e5m2])
MAGNITUDES = [0.0, 5e-324, 1e-310, 1e-45, 1e-12, 1.0, 1 + 2e-16, 1e20, 3.4e38, 3.5e38, 1.79e308]
FINITE = [sign * magnitude for magnitude in MAGNITUDES for sign in (1, -1)]
SPECIAL = [*FINITE, np.inf, -np.inf, np.nan]
FLOAT32_MAX = float(np.finfo(np.float32).max)

# Casting random bits warns of overflow and of signalling NaN.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def random_array(rng):
    """Any rank, alignment and byte order, with strides that may be zero, negative or overlap."""
    dtype, numbers = rng.choice(DTYPES), np.random.default_rng(rng.getrandbits(32))
    shape = [rng.choice([1, 2, 3, 5, 8, 17]) for _ in range(rng.randrange(4))]
    if rng.random() < 0.5:
        shape = [*shape[:1], rng.choice([0, 15, 16, 63, 65, 1023, 1025, 4097])]
    unit = rng.choice([1, dtype.itemsize, dtype.itemsize])
    strides = [unit * rng.choice([0, 1, 1, 1, -1, 2, -3, 17, *shape]) for _ in shape]
    reaches = [stride * max(length - 1, 0) for stride, length in zip(strides, shape, strict=True)]
    offset = rng.choice([0, 0, 1, 3]) - sum(reach for reach in reaches if reach < 0)
    size = offset + sum(reach for reach in reaches if reach > 0) + dtype.itemsize
    count = size // dtype.itemsize + 1
    memory = rng.choice(
        [
            lambda: numbers.bytes(size),
            lambda: numbers.normal(0, 10, count).astype(dtype).tobytes(),
            lambda: numbers.choice(rng.sample(SPECIAL, 3), count).astype(dtype).tobytes(),
        ]
    )()
    return np.ndarray(shape, dtype, memory, offset, strides)


def random_edges(rng, finite):
    choices = [*FINITE, np.inf, -np.inf, *finite[:20]]
    if rng.random() < 0.3:
        return np.linspace(-rng.uniform(0, 30), rng.uniform(0, 30), rng.randrange(2, 200))
    return np.sort(rng.choices(choices, k=rng.randrange(2, 12)))


def assert_drawable(record):
    """What TensorBoard needs of a histogram's record."""
    limits, counts = np.array(record.bucket_limit), list(record.bucket)
    assert len(limits) == len(counts)
    assert -FLOAT32_MAX <= record.min <= record.max <= FLOAT32_MAX
    assert np.isfinite(limits[:-1]).all()
    assert (limits[:-1] <= limits[1:]).all()
    assert counts[0] == 0 < min(counts[1], counts[-1])


@pytest.mark.filterwarnings("ignore::tallyboard.TallyboardWarning")
def test_any_array_and_rule_agree_with_numpy(writer, tmp_path, kernel):
    rng = random.Random(kernel)
    for case in range(600):
        array = random_array(rng)
        if not array.size:
            with pytest.raises(ValueError, match="no element"):
                histogram(array)
            continue
        flat = array.astype(np.float64).ravel()
        finite = flat[np.isfinite(flat)]
        bins = rng.choice(["tensorflow", rng.choice([1, 2, 7, 100]), random_edges(rng, finite)])
        result = None
        try:
            result = histogram(array, bins)
        except ValueError as error:
            refusal = str(error)
        if result is None:
            assert "too narrow" in refusal, case
            continue
        expected = (finite.size, np.isnan(flat).sum(), np.isinf(flat).sum())
        assert (result.num, result.nan_count, result.inf_count) == expected, case
        if finite.size:
            assert (result.min, result.max) == (finite.min(), finite.max()), case
        edges = np.frombuffer(core_of(result).edges)
        counted = finite.clip(edges[0], edges[-1]) if isinstance(bins, str) else finite
        assert np.array_equal(
            np.frombuffer(core_of(result).counts, np.int64), np.histogram(counted, edges)[0]
        ), case
        writer.add_histogram("x", result, case, max_bins=rng.choice([1, 3, 10]))
    records = [value.histo for _, value in read_values(tmp_path)]
    assert len(records) > 250
    for record in records:
        assert_drawable(record)


def test_any_histc_range_counts_a_value_once_at_most(kernel):
    rng = random.Random(kernel)
    for case in range(600):
        array, bins = random_array(rng), rng.choice([1, 2, 3, 100, 5000])
        low, high = rng.choices(SPECIAL, k=2) if rng.random() < 0.7 else (0, 0)
        if not -np.inf < low <= high < np.inf:
            with pytest.raises(ValueError, match="finite and ascending"):
                histc(array, bins, low, high)
            continue
        result = histc(array, bins, low, high)
        flat, edges = array.astype(np.float64), np.frombuffer(core_of(result).edges)
        inside = np.count_nonzero((edges[0] <= flat) & (flat <= edges[-1]))
        assert sum(result.bucket_counts) == inside, case
        assert inside == result.num or low < high, case


def test_arguments_that_the_python_side_would_never_pass():
    rng, log, results = random.Random(0), _native.EventLog(None, "host", "", None), 0
    names = [dtype.name for dtype in DTYPES] + ["", bytes(1024), bytes(7)]
    sizes = [0, 1, 2, 3, 2**31, 2**63 - 1, 2**63, 2**64 - 1]

    def doubles(count):
        values = rng.choices(SPECIAL, k=count)
        return np.array(sorted(values) if rng.random() < 0.8 else values).tobytes()

    def reduced():
        source = np.atleast_1d(random_array(rng))
        source = source.view(f"u{source.itemsize}")
        array = _native.Array.of_buffer(source, rng.choice(names), rng.random() < 0.5)
        rule = rng.choice(
            [
                _native.Bins.tensorflow,
                lambda: _native.Bins.equal(rng.choice(sizes)),
                lambda: _native.Bins.histc(rng.choice(sizes), *rng.choices(SPECIAL, k=2)),
                lambda: _native.Bins.edges(doubles(rng.randrange(5)) + bytes(rng.choice([0, 3]))),
            ]
        )()
        if rng.random() < 0.5:
            rule = rule.over(*sorted(rng.choices(SPECIAL, k=2)))
        return _native.reduce(array, rule)

    def assembled():
        buckets, count = rng.randrange(4), lambda: rng.choice(sizes[: rng.choice([4, 8])])
        counts = np.array([count() for _ in range(buckets)], np.uint64).tobytes()
        low, high, total, squares = rng.choices(SPECIAL, k=4)
        stats = _native.Statistics(low, high, count(), total, squares, count(), count())
        return _native.Histogram(doubles(buckets + rng.choice([0, 1, 1])), counts, stats)

    for _ in range(3000):
        with contextlib.suppress(ValueError, TypeError):
            result = rng.choice([reduced, assembled])()
            log.histogram("x", result, 0, None)
            log.histogram("x", result.merged(result).coarsened(rng.choice(sizes)), 0, None)
            results += 1
    assert results > 150


@pytest.mark.parametrize("dtype", ["f4", "f8", "f2", ">f4", "i8", "u1", ml_dtypes.bfloat16])
def test_another_thread_overwrites_the_array(kernel, dtype):
    size, numbers, stop = (1 << 20) + 3, np.random.default_rng(0), threading.Event()
    tame = numbers.normal(0, 10, size).astype(dtype)
    versions = [tame, np.frombuffer(numbers.bytes(tame.nbytes), dtype), np.zeros_like(tame)]
    array, passes = tame.copy(), 0

    def overwrite():
        nonlocal passes
        while not stop.is_set():
            np.copyto(array, versions[passes % 3])
            passes += 1

    rules = [
        lambda: histogram(array),
        lambda: histogram(array[::-1], [-np.inf, -1, 0, 5, np.inf]),
        lambda: histogram(array, 1000),
        lambda: histogram(array, np.linspace(-3, 3, 50)),
        lambda: histc(array, 1000),
        lambda: histc(array, 10, -1, 1),
    ]
    (thread := threading.Thread(target=overwrite)).start()
    try:
        for rule in rules * 2:
            before, result = passes, None
            # Until the scheduler has let both threads run.
            while result is None or passes == before:
                assert thread.is_alive()
                result = rule()
                assert sum(result.bucket_counts) <= size
                assert result.num + result.nan_count + result.inf_count == size
    finally:
        stop.set()
        thread.join()
