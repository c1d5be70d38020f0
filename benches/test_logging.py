"""Histograms and scalars beside the peers, from the Python call through flush."""

import os
import threading
from contextlib import contextmanager, nullcontext

import pytest
import torch

import tallyboard

from harness import data
from harness.scale import scaled
from harness.writers import OURS, WRITERS, flush, open_writer

# A queue's length is nothing to a call that takes a fifth of a second.
PLAIN_PEERS = ["torch", "tensorboardX"]


@pytest.fixture
def race(measure, row):
    """Times `calls` of `log(writer, step)` and one flush. `variant` names a way of ours."""

    def race(name, contender, log, calls=1, variant="", around=lambda _: nullcontext()):
        calls = scaled(calls, 1)
        with open_writer(contender) as writer:

            def work():
                with around(writer):
                    for step in range(calls):
                        log(writer, step)
                flush(writer)

            measure(name, contender + variant, work, calls)
        if contender == OURS:
            row(name, contender + variant)

    return race


def histogram_of(values):
    return lambda writer, step: writer.add_histogram("weights", values, step)


@pytest.mark.parametrize("contender", [OURS, *PLAIN_PEERS])
def test_large(race, contender):
    race("16M float32", contender, histogram_of(data.normal()))


@pytest.mark.parametrize("contender", [OURS, *PLAIN_PEERS])
def test_after_relu(race, contender):
    race("16M float32 after ReLU", contender, histogram_of(data.normal().relu()))


@pytest.mark.parametrize("contender", [OURS, "torch"])
def test_bfloat16(race, contender):
    race("16M bfloat16", contender, histogram_of(data.normal(dtype=torch.bfloat16)))


@pytest.mark.parametrize("contender", WRITERS)
def test_small(race, contender):
    race("768 values", contender, histogram_of(data.normal(768)), calls=200)


@pytest.mark.parametrize("contender", [OURS, *PLAIN_PEERS])
def test_histc_and_writing(race, contender):
    values = data.normal()

    def ours(writer, step):
        writer.add_histogram("weights", tallyboard.histc(values, 1000), step)

    def recipe(writer, step):
        low, high = (bound.item() for bound in values.aminmax())
        counts = torch.histc(values, 1000, low, high).tolist()
        limits = torch.linspace(low, high, 1001)[1:].tolist()
        sums = values.sum().item(), values.dot(values).item()
        writer.add_histogram_raw("weights", low, high, len(values), *sums, limits, counts, step)

    race("16M float32, histc and writing", contender, ours if contender == OURS else recipe)


@pytest.mark.parametrize("contender", [OURS, "add_histograms", *PLAIN_PEERS])
@pytest.mark.parametrize(
    ("name", "load"),
    [
        ("GPT-2-shaped model", data.gpt2_shaped),
        pytest.param("GPT-2's real weights", data.gpt2_weights, marks=data.REAL),
    ],
)
def test_whole_model(race, name, load, contender):
    model = load()

    def loop(writer, step):
        for tag, values in model.items():
            writer.add_histogram(tag, values, step)

    def at_once(writer, step):
        writer.add_histograms(model, step)

    if contender == "add_histograms":
        race(name, OURS, at_once, variant=", add_histograms")
    else:
        race(name, contender, loop)


def log_scalar(writer, step):
    writer.add_scalar("train/loss", 0.25, step)


@pytest.mark.parametrize("contender", WRITERS)
def test_scalar(race, contender):
    race("add_scalar", contender, log_scalar, calls=5000)


def test_bare_append(measure, note, tmp_path):
    """The least that a scalar can cost if it is to be with the OS when the call returns."""
    record, calls = bytes(50), 5000
    descriptor = os.open(tmp_path / "file", os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    def work():
        for _ in range(calls):
            os.write(descriptor, record)

    def all_contenders(seconds):
        times = (f"{name} {time * 1e6:.2f}" for name, time in seconds["add_scalar"].items())
        yield "add_scalar, in µs: " + "; ".join(times)

    measure("add_scalar", f"{OURS}'s floor, a bare os.write", work, calls)
    os.close(descriptor)
    note(all_contenders)


def test_scalar_in_a_batch(race):
    batch = tallyboard.SummaryWriter.batch
    race("add_scalar", OURS, log_scalar, calls=5000, variant=" in batch()", around=batch)


@contextmanager
def busy_thread():
    running = True

    def spin():
        while running:
            pass

    thread = threading.Thread(target=spin)
    thread.start()
    try:
        yield
    finally:
        running = False
        thread.join()


@pytest.mark.parametrize("contender", [OURS, *PLAIN_PEERS])
@pytest.mark.parametrize(
    ("name", "size", "calls"), [("16M float32", data.LARGE, 1), ("768 values", 768, 20)]
)
def test_histogram_beside_a_busy_thread(race, contender, name, size, calls):
    log = histogram_of(data.normal(size))
    with busy_thread():
        race(f"{name}, busy Python thread", contender, log, calls)


@pytest.mark.parametrize("contender", WRITERS)
def test_scalar_beside_a_busy_thread(race, contender):
    with busy_thread():
        race("add_scalar, busy Python thread", contender, log_scalar, calls=100)


@pytest.mark.parametrize("contender", [OURS, *PLAIN_PEERS])
def test_histogram_right_after_a_torch_operation(measure, row, contender):
    """torch's workers spin for a while after each operation, on the cores that we need."""
    name, values, matrix = "16M float32, right after a matmul", data.normal(), torch.ones(512, 512)
    with open_writer(contender) as writer:

        def work():
            writer.add_histogram("weights", values)
            flush(writer)

        def multiply():
            matrix @ matrix

        measure(name, contender, work, setup=multiply)
    if contender == OURS:
        row(name, OURS)
