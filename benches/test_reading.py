"""Reading logs back, beside other readers. Every reader keeps all points and checks checksums."""

import re
import shutil
import statistics
import subprocess
import sys
import time

import numpy as np
import pytest
import tensorboard_data_server
from tbparse import SummaryReader
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tallyboard import SummaryWriter, reader

from harness.scale import TINY, scaled
from harness.turns import in_turns

COUNTS = {"scalars": scaled(500_000, 200), "histograms": scaled(5_000, 10)}
TAGS = {"scalars": 20, "histograms": 10}
TARGETS = {
    ("scalars", "EventAccumulator"): 150,
    ("scalars", "data server"): 5,
    ("histograms", "EventAccumulator"): 50,
}
MEMORY = """
import re, sys
from pathlib import Path
from tallyboard import reader
from tallyboard._cli.main import main

def kilobytes(field):
    return int(re.search(field + r":\\s*(\\d+)", Path("/proc/self/status").read_text())[1])

Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
before = kilobytes("VmRSS")
reader.scalars(sys.argv[2]) if sys.argv[1] == "scalars" else main()
print((kilobytes("VmHWM") - before) * 1024)
"""


def write_log(directory, kind, count):
    values = np.random.default_rng(0).normal(size=100_000).astype(np.float32)
    tags = [f"train/metric_{number}" for number in range(TAGS[kind])]
    with SummaryWriter(directory) as writer:
        add = writer.add_scalar if kind == "scalars" else writer.add_histogram
        for step in range(count // len(tags)):
            with writer.batch():
                for tag in tags:
                    add(tag, 1 / (step + 1) if kind == "scalars" else values, step)
    return directory


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    """Gives the directory of a log of some kind and length."""
    top = tmp_path_factory.mktemp("logs")

    def log(kind, count):
        directory = top / f"{kind}-{count}"
        return directory if directory.exists() else write_log(directory, kind, count)

    yield log
    shutil.rmtree(top)


def timed(count_points, count):
    started = time.perf_counter()
    assert count_points() == count
    return time.perf_counter() - started


def accumulate(directory, kind):
    loaded = EventAccumulator(str(directory), {kind: 0}).Reload()
    points_of = loaded.Scalars if kind == "scalars" else loaded.Histograms
    return sum(len(points_of(tag)) for tag in loaded.Tags()[kind])


def parse(directory, kind):
    return len(getattr(SummaryReader(str(directory), event_types={kind}), kind))


def data_server_seconds(directory, kind):
    """The time that the server itself gives for loading. Its start and any query are left out."""
    command = [tensorboard_data_server.server_binary(), f"--logdir={directory}", "--checksum", "-v"]
    command += [f"--samples-per-plugin={kind}=all", "--reload=once", "--die-after-stdin"]
    command += ["--host=127.0.0.1", "--port=0"]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(command, text=True, **pipes) as server:
        line = next(line for line in server.stderr if "Finished load cycle" in line)
    number, prefix = re.search(r"\(([\d.]+)(.?)s\)", line).groups()
    return float(number) * {"": 1, "m": 1e-3, "µ": 1e-6}[prefix]


@pytest.mark.parametrize("kind", COUNTS)
def test_beside_other_readers(logs, note, kind):
    directory = logs(kind, count := COUNTS[kind])
    ours, server = [], []
    for _ in range(scaled(7, 1)):
        for _ in range(3):
            ours.append(timed(lambda: len(getattr(reader, kind)(directory)["step"]), count))
        server.append(data_server_seconds(directory, kind))
    peers = {
        "data server": statistics.median(server),
        "EventAccumulator": timed(lambda: accumulate(directory, kind), count),
        "tbparse": timed(lambda: parse(directory, kind), count),
    }
    seconds, size = statistics.median(ours), sum(f.stat().st_size for f in directory.iterdir())
    note(f"Reading {count:,} {kind}, {size / 1e6:.0f} MB: tallyboard {seconds * 1e3:.1f} ms")
    for name, theirs in peers.items():
        ratio, target = theirs / seconds, TARGETS.get((kind, name))
        goal = f" (target {target}x{'' if ratio >= target else ', missed'})" if target else ""
        note(f"  {name}: {theirs:.3g} s, {ratio:.1f}x{goal}")


def test_time_is_linear(logs, note):
    directories = {n: logs("scalars", n) for n in (COUNTS["scalars"], 10 * COUNTS["scalars"])}
    reads = {n: lambda at=at: reader.scalars(at) for n, at in directories.items()}
    for count, seconds in in_turns(reads, scaled(7, 1)).items():
        note(f"Reading {count:,} scalars: {statistics.median(seconds) / count * 1e9:.0f} ns each")


def test_merging_two_workers(logs, note, tmp_path):
    count = COUNTS["scalars"]
    with SummaryWriter(tmp_path) as first, SummaryWriter(tmp_path) as second:
        for step in range(count // 2):
            first.add_scalar("train/metric_0", 1, step)
            second.add_scalar("train/metric_0", 2, step)
    directories = {"one file": logs("scalars", count), "two files in turns": tmp_path}
    reads = {name: lambda at=at: reader.scalars(at) for name, at in directories.items()}
    for name, seconds in in_turns(reads, scaled(7, 1)).items():
        note(f"Reading {count:,} scalars, {name}: {statistics.median(seconds) * 1e3:.0f} ms")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("work", ["scalars", "ls", "check", "rewrite"])
def test_extra_peak_memory(logs, note, tmp_path, work):
    used = []
    for count in (COUNTS["scalars"], 10 * COUNTS["scalars"]):
        command = [sys.executable, "-c", MEMORY, work, logs("scalars", count)]
        command += [tmp_path / "copy"] * (work == "rewrite")
        started = time.perf_counter()
        used.append(int(subprocess.check_output(command).split()[-1]))
        seconds = time.perf_counter() - started
        shutil.rmtree(tmp_path / "copy", ignore_errors=True)
        memory = f"{used[-1] / 1e6:.1f} MB, {used[-1] / count:.1f} bytes a point"
        note(f"Extra peak memory, {work}, {count:,} scalars: {memory}; process {seconds:.2f} s")
        assert TINY or used[-1] <= 48 * count
    assert work == "scalars" or used[1] <= used[0] + 1e6
