"""What a Monitor adds to a training step, beside the same logging through torch's writer."""

import random
import statistics
import time
from contextlib import ExitStack

import pytest
import torch

from tallyboard.training import Monitor

from harness.scale import scaled
from harness.training import EVERY_STEP, RARELY, Training, with_monitor
from harness.writers import OURS, open_writer

ROUNDS, WARM_UP = scaled(40, 1), scaled(3, 0)
FLOOR = 15
IDLE_LIMIT = 5e-6
NOT_HISTOGRAMS = (
    *("learning_rates", "batch_size", "speed", "memory"),
    *("weight_statistics", "gradient_norms", "update_ratios", "overview"),
)


def with_torch_writer(training, closing):
    """The same tensors as the Monitor's, in as many bins over their range."""
    writer = closing.enter_context(open_writer("torch"))

    def log(tag, values):
        writer.add_histogram(tag, values, training.steps, bins=128)

    def hook(name):
        return lambda _, __, out: log(name, out[0] if isinstance(out, tuple) else out)

    for name, module in training.model.named_modules():
        if list(module.parameters(recurse=False)) or not list(module.children()):
            module.register_forward_hook(hook(f"activations/{name}"))

    def step():
        writer.add_scalar("loss", training.step().item(), training.steps)
        for name, parameter in training.model.named_parameters():
            log(f"weights/{name}", parameter)
            log(f"gradients/{name}", parameter.grad)
        writer.flush()

    return step


def interleaved(variants, rounds=ROUNDS):
    """Seconds of each variant in each round. Taking turns spreads slow spells over all of them."""
    seconds = {name: [] for name in variants}
    for turn in range(-WARM_UP, rounds):
        # In a fixed order, one variant would always follow torch's busy threads.
        for name in random.Random(turn).sample(list(variants), len(variants)):
            started = time.perf_counter()
            variants[name]()
            if turn >= 0:
                seconds[name].append(time.perf_counter() - started)
    return seconds


def report(note, title, seconds):
    """Notes a table, and returns the seconds that each variant adds to a step with no logging."""
    plain = seconds["no logging"]
    added = {
        name: statistics.median(a - b for a, b in zip(times, plain, strict=True))
        for name, times in seconds.items()
    }
    note(f"\n| {title} | Step | Added |\n|---|---|---|")
    for name, times in seconds.items():
        more = f"{added[name] * 1e3:.1f} ms, {added[name] / statistics.median(plain):.1%}"
        note(f"| {name} | {statistics.median(times) * 1e3:.1f} ms | {more} |")
    return added


def test_step_with_all_histograms(tmp_path, note):
    with ExitStack() as closing:
        variants = {
            "no logging": Training().step,
            OURS: with_monitor(
                Training(), tmp_path / "histograms", closing, skip=NOT_HISTOGRAMS, **EVERY_STEP
            ),
            "torch": with_torch_writer(Training(), closing),
            f"{OURS}, all statistics too": with_monitor(
                Training(), tmp_path / "statistics", closing, skip=["overview"], **EVERY_STEP
            ),
            f"{OURS}, and the overview": with_monitor(
                Training(), tmp_path / "all", closing, **EVERY_STEP
            ),
        }
        seconds = interleaved(variants)
    size = sum(parameter.numel() for parameter in Training().model.parameters())
    added = report(note, f"Transformer of {size / 1e6:.1f}M parameters", seconds)
    missed = "" if added[OURS] * FLOOR <= added["torch"] else ", missed"
    note(
        f"\nAdded time: 1/{added['torch'] / added[OURS]:.1f} of torch's (target 1/{FLOOR}{missed})"
    )


def test_flight_recorder(tmp_path, note):
    with ExitStack() as closing:
        recorded = with_monitor(Training(), tmp_path, closing, flight_recorder=100, **RARELY)
        seconds = interleaved({"no logging": Training().step, "recorded": recorded}, 4 * ROUNDS)
    report(note, "Flight recorder (target 3%)", seconds)


def test_fingerprints_at_every_step(tmp_path, note):
    with ExitStack() as closing:
        variants = {"no logging": Training().step}
        for name, gradients in {"fingerprints": None, "with activation_gradients": True}.items():
            options = {"fingerprint_interval": 1, "activation_gradients": gradients}
            variants[name] = with_monitor(
                Training(), tmp_path / name, closing, summary_interval=None, **options
            )
        seconds = interleaved(variants, 2 * ROUNDS)
    report(note, "Fingerprints (target 10%)", seconds)


@pytest.mark.timeout(1200)
def test_compiled_step_that_is_not_due(tmp_path, note):
    backend, variants = scaled("inductor", "eager"), {}
    with ExitStack() as closing:
        # The variants share their code, so the graph with no taps would otherwise serve them all.
        closing.enter_context(torch._dynamo.config.patch(skip_nnmodule_hook_guards=False))
        variants["no logging"] = Training(backend).step
        for name, gradients in {"activations": False, "and their gradients": True}.items():
            options = {"inside_compiled": True, "activation_gradients": gradients, **RARELY}
            variants[name] = with_monitor(Training(backend), tmp_path / name, closing, **options)
        seconds = interleaved(variants, 3 * ROUNDS)
    report(note, f"Idle taps under {backend}", seconds)


@pytest.mark.parametrize("kind", ["floats", "tensors"])
def test_step_that_is_not_due(tmp_path, measure, note, kind):
    race, calls, training = f"Monitor, a step that is not due, three {kind}", 10_000, Training()
    loss = training.step()
    metrics = dict.fromkeys(["loss", "accuracy", "aux"], loss if kind == "tensors" else loss.item())
    with Monitor(tmp_path, training.model, training.optimizer, **RARELY) as monitor:
        training.step()
        monitor.on_batch_end(0, metrics)

        def work():
            for step in range(training.steps, training.steps + calls):
                monitor.on_batch_end(step, metrics)
            training.steps += calls

        measure(race, OURS, work, calls)

    def lines(seconds):
        taken = seconds[race][OURS]
        missed = "" if taken < IDLE_LIMIT else ", missed"
        return [f"{race}: {taken * 1e6:.2f} µs (target {IDLE_LIMIT * 1e6:g} µs{missed})"]

    note(lines)
