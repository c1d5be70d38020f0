"""What the checks for mistakes add to a run of 1,000 steps with a Monitor's default options.

    python benches/checks.py [--baseline DIRECTORY]

The baseline is the tallyboard package in that directory, such as an installed release. Without
one, it is this package with the checks skipped. The two train in processes of their own and take
turns, so that both meet the same slow spells. Times are CPU times on one thread.

The whole runs differ by less than a machine's noise, so the Monitor's own time is measured too:
that of its calls, and what each step with its hooks takes beyond the median step.
"""

import argparse
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch import nn

TURN, WARM_UP = 10, 5
# A step is compared with the ordinary ones at most so far from it.
NEIGHBOURS = 20


def convolutional():
    def block(channels, more):
        return nn.Conv2d(channels, more, 3, 2), nn.BatchNorm2d(more), nn.ReLU()

    head = nn.Flatten(), nn.Dropout(0.1), nn.Linear(64 * 9, 10)
    model = nn.Sequential(*block(3, 16), *block(16, 32), *block(32, 64), *head)
    return model, lambda: (torch.randn(64, 3, 32, 32), torch.randint(10, (64,)))


def transformer():
    layer = nn.TransformerEncoderLayer(64, 4, 256, dropout=0, batch_first=True)
    model = nn.Sequential(
        nn.Embedding(256, 64), nn.TransformerEncoder(layer, 4), nn.Linear(64, 256)
    )
    return model, lambda: 2 * [torch.randint(256, (8, 32))]


def timed(work, *arguments):
    started = time.thread_time()
    result = work(*arguments)
    return result, time.thread_time() - started


def run(build, steps, options, take_turns):
    """The seconds of the whole run, and those of them that are the Monitor's."""
    from tallyboard.training import Monitor

    torch.manual_seed(0)
    model, batch = build()
    optimizer = torch.optim.AdamW(model.parameters())

    def step():
        inputs, targets = batch()
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(inputs).flatten(0, -2), targets.flatten())
        loss.backward()
        optimizer.step()
        return loss

    for _ in range(WARM_UP):
        step()
    training, hooked = [], []
    with tempfile.TemporaryDirectory() as directory:
        monitor, calls = timed(lambda: Monitor(directory, model, optimizer, **options))
        for number in range(steps):
            if number % TURN == TURN // 2:
                take_turns()
            hooked.append(bool(optimizer._optimizer_step_pre_hooks))
            loss, seconds = timed(step)
            training.append(seconds)
            calls += timed(monitor.on_batch_end, number, {"loss": loss})[1]
        calls += timed(monitor.close)[1]
    in_hooks = 0
    for number in filter(hooked.__getitem__, range(steps)):
        near = range(max(number - NEIGHBOURS, 0), min(number + NEIGHBOURS, steps))
        in_hooks += training[number] - statistics.median(training[n] for n in near if not hooked[n])
    return calls + sum(training), calls + in_hooks


def serve(connection, is_baseline, package):
    options = {}
    if is_baseline and package:
        sys.path.insert(0, package)
    elif is_baseline:
        from tallyboard.training._checks.names import MISTAKES

        options = {"skip": MISTAKES}
    torch.set_num_threads(1)

    def take_turns():
        connection.send(None)
        connection.recv()

    run(transformer, 20, options, lambda: None)  # Imports are no part of a run.
    while order := connection.recv():
        connection.send(run(*order, options, take_turns))


def race(connections, order):
    """The result of `run` in each process."""
    while True:
        results = [each.send(order) or each.recv() for each in connections]
        if None not in results:
            return results
        order = None


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--baseline", help="a directory that holds another tallyboard package")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if options.baseline and not Path(options.baseline, "tallyboard", "__init__.py").exists():
        parser.error(f"{options.baseline} holds no tallyboard package")
    # Whether glibc gives freed memory back is chance, and moves a run's time by several percent.
    os.environ.update(MALLOC_TRIM_THRESHOLD_=str(1 << 30), MALLOC_MMAP_THRESHOLD_=str(1 << 25))
    context, connections = multiprocessing.get_context("spawn"), []
    for is_baseline in (True, False):
        ours, theirs = context.Pipe()
        arguments = theirs, is_baseline, options.baseline
        context.Process(target=serve, args=arguments, daemon=True).start()
        connections.append(ours)
    print("| Model | Baseline's run | This run | Monitor's time in each | Added (target 1%) |")
    print("|---|---|---|---|---|")
    for build in (convolutional, transformer):
        rounds = [race(connections, (build, options.steps)) for _ in range(options.rounds)]
        (whole_before, before), (whole, own) = (
            map(statistics.median, zip(*side, strict=True)) for side in zip(*rounds, strict=True)
        )
        print(
            f"| {build.__name__} | {whole_before:.2f} s | {whole:.2f} s "
            f"| {before * 1e3:.0f} ms, {own * 1e3:.0f} ms | {(own - before) / whole_before:.2%} |",
            flush=True,
        )
    for connection in connections:
        connection.send(None)


if __name__ == "__main__":
    main()
