"""What crosses from a device to the host, and how often the host waits, on the stand-in device."""

import signal
import threading
import weakref

import pytest
import torch

import tallyboard
from tallyboard import _native
from tallyboard._histogram import bins, device, host, operations, staging
from tallyboard.training import Monitor

from support import stand_in
from support.events import read_scalars, read_values
from support.samples import BINS, TENSORS, assert_same, assert_same_statistics, pair
from support.stand_in import DEVICE, counting

pytestmark = pytest.mark.slow

BUFFER = 4096


def shrink():
    torch.manual_seed(0)
    staging.BUFFER_BYTES, operations.PIECE_ELEMENTS = BUFFER, 1000


def submitted(tensors, rule, on_device=False):
    reducer = device.backend(on_device)()
    reducer.submit({index: (tensor, rule) for index, tensor in enumerate(tensors)})
    return reducer


def assert_outcomes(reducer, tensors, rule):
    for outcome, tensor in zip(reducer.outcomes().values(), tensors, strict=True):
        assert_same(outcome, host.histogram(tensor, rule))


def to_device(tensors):
    return [tensor.to(DEVICE) for tensor in tensors]


@pytest.mark.parametrize("lacks", ["nothing", "pinned_memory", "float64"])
@stand_in.isolated
def test_every_sample_crosses_once_and_counts_as_on_the_host(lacks):
    shrink()
    setattr(stand_in.abilities, lacks, False)
    for name in TENSORS:
        parts = here if isinstance(here := TENSORS[name]("cpu"), list) else [here]
        if lacks == "float64" and parts[0].dtype is torch.float64:
            continue
        there, here = pair(name, DEVICE)
        size = sum(part.real.nbytes for part in parts)
        named = ["sqrt"] if name in ("normal", "list") else []
        for rule in (*map(bins.rule, BINS[::2]), _native.Bins.histc(7, 0, 0), *named):
            with counting() as seen:
                assert_same(device.histogram(there, rule), host.histogram(here, rule))
            assert seen.bytes in (size, size + 16), name  # Fitted bins send the range ahead.
        ours = device.histogram(there, bins.STATISTICS).stats
        is_narrow = getattr(here, "dtype", None) not in (torch.float64, torch.int64)
        assert_same_statistics(ours, host.histogram(here, bins.STATISTICS).stats, is_narrow)
        rule = bins.rule(7)
        assert_same(device.histogram(there, rule, on_device=True), host.histogram(here, rule))


@stand_in.isolated
def test_statistics_of_several_reducers_take_one_copy_and_little_memory():
    shrink()
    here = [torch.randn(size).bfloat16() + 100 for size in [20_000, 7, *[10] * 50]]
    there = to_device(here)
    with counting() as seen:
        reducers = [submitted(there, bins.STATISTICS) for _ in range(3)]
        assert (seen.waits, seen.copies) == (0, 0)
        assert seen.largest == 4 * operations.PIECE_ELEMENTS
        for tensor in there:
            tensor.zero_()
        for reducer in reducers:
            for outcome, tensor in zip(reducer.outcomes().values(), here, strict=True):
                expected = host.histogram(tensor, bins.DEFAULT).stats
                assert_same_statistics(outcome.stats, expected, float32_sums=True)
    assert (seen.waits, seen.copies, seen.bytes) == (1, 1, 3 * len(here) * 48)
    with counting() as seen:
        submitted(there[2:], bins.STATISTICS)
    assert seen.launches.total() <= 50 + 40


@stand_in.isolated
def test_counting_on_the_device_waits_once_also_for_fitted_bins():
    here = [torch.randn(size) for size in (5, 500)]
    there, rules = to_device(here), [*map(bins.rule, BINS)]
    with counting() as seen:
        reducers = [submitted(there, rule, on_device=True) for rule in rules]
        assert seen.waits == 0
        for reducer, rule in zip(reducers, rules, strict=True):
            assert_outcomes(reducer, here, rule)
    assert (seen.waits, seen.copies) == (1, 1)


@stand_in.isolated
def test_small_tensors_share_a_buffer_and_a_wait():
    shrink()
    here = [torch.randn(9).to(kind) for kind in [torch.float64, torch.int8, torch.bfloat16] * 8]
    with counting() as seen:
        reducers = [submitted(there := to_device([each]), bins.rule(5)) for each in here]
        there[0].zero_()
        gone = weakref.ref(there.pop())
        assert (seen.waits, gone()) == (0, None)
        for reducer, each in zip(reducers, here, strict=True):
            assert_outcomes(reducer, [each], bins.rule(5))
    assert (seen.waits, seen.bytes) == (1, sum(each.nbytes for each in here))
    assert seen.pinned_bytes <= BUFFER + 1


@stand_in.isolated
def test_the_host_counts_one_buffer_while_the_others_fill():
    shrink()
    here, in_flight, reduce_all = torch.randn(20 * BUFFER // 4), [], _native.reduce_all

    def counts(jobs):
        in_flight.extend(
            stand_in.Stream.current.queued - stand_in.Stream.current.done for _ in jobs
        )
        return reduce_all(jobs)

    _native.reduce_all = counts
    with counting() as seen:
        for _ in range(2):
            reducer = submitted(there := to_device([here]), bins.rule(128))
            there[0].zero_()
            assert_outcomes(reducer, [here], bins.rule(128))
    assert in_flight == [*[staging.BUFFERS - 1] * 17, 2, 1, 0] * 2
    assert seen.pinned_bytes <= staging.BUFFERS * BUFFER + 1
    assert seen.bytes == 2 * (here.nbytes + 16)


@stand_in.isolated
def test_streams_inference_mode_and_dropped_reducers():
    shrink()
    here = [torch.randn(300) for _ in range(3)]
    with torch.inference_mode(), stand_in.Stream() as side:
        first = submitted(to_device(here[:1]), bins.DEFAULT)
        statistics = submitted(to_device(here[:1]), bins.STATISTICS)
    submitted(to_device(here[1:2]), bins.DEFAULT)
    assert_outcomes(submitted(to_device(here[2:]), bins.DEFAULT), here[2:], bins.DEFAULT)
    assert_outcomes(first, here[:1], bins.DEFAULT)
    assert statistics.outcomes()[0].stats.max == here[0].max()
    assert stand_in.Stream.current.followed == [side]


@stand_in.isolated
def test_threads_share_the_buffers():
    shrink()
    here, results = [torch.randn(3000) + index for index in range(4)], {}

    def count(index, there):
        results[index] = [device.histogram(there, bins.rule(9)) for _ in range(5)]

    threads = [threading.Thread(target=count, args=each) for each in enumerate(to_device(here))]
    for action in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            action(thread)
    for index, tensor in enumerate(here):
        for result in results[index]:
            assert_same(result, host.histogram(tensor, bins.rule(9)))


@stand_in.isolated
def test_a_signal_during_a_count_may_log_or_raise():
    shrink()
    here, reduce_all, logged = [torch.randn(3000)], _native.reduce_all, []

    def handler(*_):
        logged.append(device.histogram(here[0].to(DEVICE), bins.DEFAULT))
        raise KeyboardInterrupt

    signal.signal(signal.SIGUSR1, handler)
    earlier = submitted(to_device(here), bins.DEFAULT)
    _native.reduce_all = lambda jobs: signal.raise_signal(signal.SIGUSR1)
    with pytest.raises(KeyboardInterrupt):
        device.histogram(torch.ones(9000).to(DEVICE), bins.DEFAULT)
    _native.reduce_all = reduce_all
    assert_outcomes(earlier, here, bins.DEFAULT)
    assert_same(logged[0], host.histogram(here[0], bins.DEFAULT))


@stand_in.isolated
def test_a_device_without_spare_memory_leaves_the_work_to_the_host():
    shrink()
    there, here = pair("normal", DEVICE)
    stand_in.abilities.largest_allocation = 100
    for rule in (bins.STATISTICS, bins.rule(9)):
        for on_device in (False, True):
            assert_same(device.histogram(there, rule, on_device), host.histogram(here, rule))


@stand_in.isolated
def test_the_public_functions_cross_once(tmp_path):
    shrink()
    here = torch.arange(5000.0).bfloat16()

    def log(name, values):
        with tallyboard.SummaryWriter(tmp_path / name) as writer:
            writer.add_histogram("one", values, 0, bins=10)
            writer.add_histograms({"a": values, "b": values}, 0)
            written = read_values(tmp_path / name)
        return written, tallyboard.histogram(values, 10), tallyboard.histc(values)

    with counting() as seen:
        assert log("device", here.to(DEVICE)) == log("host", here)
    assert seen.bytes == 5 * here.nbytes + 3 * 16


@pytest.mark.parametrize("where", ["cpu", DEVICE])
@stand_in.isolated
def test_the_update_ratio_of_16_bit_weights_is_not_rounded_to_16_bits(tmp_path, where):
    shrink()
    model, before, after = torch.nn.Linear(100, 50, bias=False), 2**-10, -1.0
    model.bfloat16().to(where).weight.data.fill_(before)
    model.weight.grad = torch.ones_like(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    with Monitor(tmp_path, model, optimizer, skip=["batch_size"]) as monitor:
        optimizer.step()
        monitor.on_batch_end(0, {}, batch_size=1)
    assert model.weight.eq(after).all().item()
    assert read_scalars(tmp_path / "train", "update_ratio/weight") == [(0, before - after)]
