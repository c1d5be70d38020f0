"""`tallyboard diff`: its time for long curves, and its memory for many fingerprinted steps."""

import statistics
import subprocess
import sys
import time

import numpy as np
import pytest
import torch

from tallyboard import SummaryWriter, reader
from tallyboard.training import Monitor

from harness.scale import TINY, scaled
from harness.turns import in_turns

POINTS, TAGS = scaled(1_000_000, 200), 20
MEMORY = """
import re, sys
from pathlib import Path
from tallyboard import reader

def kilobytes(field):
    return int(re.search(field + r":\\s*(\\d+)", Path("/proc/self/status").read_text())[1])

Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
before = kilobytes("VmRSS")
print(reader.diff(*sys.argv[1:]).verdict, (kilobytes("VmHWM") - before) * 1024)
"""


def write_curves(directory, factors):
    with SummaryWriter(directory) as writer:
        for step, factor in enumerate(factors.tolist()):
            with writer.batch():
                for number in range(TAGS):
                    writer.add_scalar(f"train/metric_{number}", factor / (step + 1 + number), step)
    return directory


def test_a_million_points(note, tmp_path):
    steps = np.arange(POINTS // TAGS)
    noise = 1 + 1e-6 * np.random.default_rng(0).normal(size=len(steps))
    factors = {"identical": steps * 0 + 1, "rounding": noise, "different": noise + (steps > 5)}
    logs = {verdict: write_curves(tmp_path / verdict, each) for verdict, each in factors.items()}

    def compare(verdict):
        assert reader.diff(logs["identical"], logs[verdict]).verdict == verdict

    work = {verdict: lambda verdict=verdict: compare(verdict) for verdict in logs}
    for verdict, seconds in in_turns(work, scaled(5, 1)).items():
        note(f"diff, {POINTS:,} points in each run, {verdict}: {statistics.median(seconds):.2f} s")
        assert TINY or statistics.median(seconds) < 1


def write_fingerprints(directory, steps, dtype):
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(16, 16) for _ in range(10))).to(dtype)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with Monitor(directory, model, optimizer, fingerprint_interval=1) as monitor:
        for step in range(steps):
            monitor.on_batch_start(step)
            inputs = torch.randn(8, 16).to(dtype)
            (loss := (model(inputs) - inputs).square().mean()).backward()
            optimizer.step()
            optimizer.zero_grad()
            monitor.on_batch_end(step, {"loss": loss})
    return directory


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_does_not_grow_with_fingerprinted_steps(note, tmp_path):
    used = []
    for steps in scaled((200, 2000), (2, 4)):
        dtypes = torch.float32, torch.float64
        logs = [write_fingerprints(tmp_path / f"{steps}-{each}", steps, each) for each in dtypes]
        started = time.perf_counter()
        verdict, peak = subprocess.check_output([sys.executable, "-c", MEMORY, *logs]).split()
        seconds = time.perf_counter() - started
        assert verdict == b"rounding"
        used.append(int(peak))
        note(
            f"diff, {steps:,} fingerprinted steps: {used[-1] / 1e6:.1f} MB; process {seconds:.2f} s"
        )
    assert used[1] <= used[0] + 1e6
