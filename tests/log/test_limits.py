"""Counts past 32 bits, and refusals that allocate nothing."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

from tallyboard import SummaryWriter, _native, histc, histogram

from support.events import only_value, read_values
from support.processes import isolated
from support.scarcity import memory_cap
from support.steps import log_steps, read_steps

MOST_BINS = 4_194_304
MOST_RECORD_BYTES = 1 << 30
MOST_PIXELS = 1 << 28
CAP = 64 << 20


@pytest.mark.parametrize("bins", ["tensorflow", 2, [0, 2, 4]])
@pytest.mark.parametrize("dtype", ["float32", "uint8"])
def test_a_broadcast_array_of_more_than_2_to_the_32(writer, tmp_path, dtype, bins):
    rows = 2**40 + 1
    writer.add_histogram("x", np.broadcast_to(np.array([1, 3, 3], dtype), (rows, 3)), bins=bins)
    record = only_value(tmp_path).histo
    assert [count for count in record.bucket if count] == [rows, 2 * rows]
    assert (record.num, record.sum, record.sum_squares) == (3 * rows, 7 * rows, 19 * rows)


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "threads"), [("float32", 1), ("uint8", 2)])
def test_reading_more_than_2_to_the_32_values_into_one_bucket(configure, dtype, threads):
    configure(_native.runtime()[0], threads)
    side = 2**16 + 1
    stored = np.ones(2 * side - 1, dtype)
    stored[-1] = 3  # Only the last of the overlapping rows reaches it.
    result = histogram(as_strided(stored, (side, side), stored.strides * 2))
    assert [count for count in result.bucket_counts if count] == [side**2 - 1, 1]
    assert (result.num, result.sum) == (side**2, side**2 + 2)


def test_counts_add_up_exactly_and_never_wrap():
    part = histc(np.broadcast_to(np.uint8(1), 2**62 - 1), 1)
    assert (part + part).bucket_counts == [2**63 - 2]
    with pytest.raises(ValueError, match=r"at most 2\^63 - 1"):
        part + part + part


@isolated
def test_too_many_bins_are_refused_under_a_memory_cap(tmp_path):
    writer, outlier = SummaryWriter(tmp_path), np.append(np.linspace(0, 1, 1000), 1e15)
    endless = np.broadcast_to(0.0, 10**10)
    with memory_cap(CAP):
        for bins in (MOST_BINS + 1, 10**10, 10**100, range(10**10), endless, "fd"):
            with pytest.raises(ValueError, match=f"'big'.*{MOST_BINS}"):
                writer.add_histogram("big", outlier, bins=bins)
        with pytest.raises(ValueError, match=str(MOST_BINS)):
            histc(outlier, MOST_BINS + 1)
        with pytest.raises(ValueError, match=f"'big'.*{MOST_BINS}"):
            writer.add_histogram_raw("big", 0, 1, 1, 1, 1, endless, endless)
        log_steps(writer, [0])
    assert len(read_values(tmp_path)) == 1


def test_the_most_bins_are_written(writer, tmp_path):
    writer.add_histogram("x", np.array([0.0, 1.0]), bins=MOST_BINS)
    [path] = tmp_path.iterdir()
    assert 16 * MOST_BINS < path.stat().st_size < 16 * MOST_BINS + 1000


@isolated
def test_the_most_bins_without_the_memory_for_them_is_an_exception(tmp_path):
    writer, failures = SummaryWriter(tmp_path), 0
    edges = np.arange(MOST_BINS + 1.0)
    for megabytes in range(16, 240, 32):
        for arguments in (
            {"bins": MOST_BINS},
            {"bins": MOST_BINS, "max_bins": MOST_BINS // 2},
            {"bins": edges},
        ):
            try:
                with memory_cap(megabytes << 20):
                    writer.add_histogram("big", np.array([0.0, 1.0]), **arguments)
            except MemoryError:
                failures += 1
    assert 0 < failures < 21


@isolated
def test_too_large_an_encoded_event_is_refused_under_a_memory_cap(tmp_path):
    writer, encoded = SummaryWriter(tmp_path), bytes(MOST_RECORD_BYTES + 1)
    with writer.batch(), memory_cap(CAP):
        log_steps(writer, [0])
        with pytest.raises(ValueError, match=f"limit of {MOST_RECORD_BYTES}"):
            writer.file_writer.event_writer.log.native.event(encoded)
        with pytest.raises(MemoryError):
            writer.file_writer.event_writer.log.native.event(bytes(CAP * 3 // 4))
        log_steps(writer, [1])
    assert read_steps(tmp_path) == [0, 1]


@isolated
def test_too_large_a_text_is_refused_under_a_memory_cap(tmp_path):
    writer, text = SummaryWriter(tmp_path), "a" * (MOST_RECORD_BYTES + 1)
    with memory_cap(CAP):
        with pytest.raises(ValueError, match=f"'big'.*limit of {MOST_RECORD_BYTES}"):
            writer.add_text("big", text)
        log_steps(writer, [0])
    assert len(read_values(tmp_path)) == 1


@isolated
def test_too_large_an_image_is_refused_under_a_memory_cap(tmp_path):
    writer = SummaryWriter(tmp_path)
    with memory_cap(CAP):
        for dtype in ("uint8", "float64"):
            pixel = np.ones((), dtype)
            with pytest.raises(ValueError, match=f"'big'.*{MOST_PIXELS}"):
                writer.add_image("big", np.broadcast_to(pixel, (3, 16_385, 16_384)))
            with pytest.raises(ValueError, match=f"'big'.*{MOST_PIXELS}"):
                writer.add_images("big", np.broadcast_to(pixel, (10**6, 3, 32, 32)))
        writer.add_image("small", np.ones((3, 2, 2)))
    assert len(read_values(tmp_path)) == 1
