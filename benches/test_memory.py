"""Peak memory on top of the input, each writer in a fresh process. Needs Linux's /proc."""

import subprocess
import sys

import pytest

from harness.scale import scaled

SCRIPT = """
import re, sys, torch
from pathlib import Path
from harness.scale import scaled
from harness.writers import flush, open_writer

def kilobytes(field):
    return int(re.search(field + r":\\s*(\\d+)", Path("/proc/self/status").read_text())[1])

whole = torch.randn(scaled(10_000, 2), 20_000)
half = whole[: len(whole) // 2]
with open_writer(sys.argv[1]) as writer:
    for values in (half, half.T, whole[:, ::2]):
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        before = kilobytes("VmRSS")
        writer.add_histogram("weights", values)
        flush(writer)
        print((kilobytes("VmHWM") - before) * 1024 / 1e6)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("name", scaled(["tallyboard", "torch", "tensorboardX"], ["tallyboard"]))
def test_extra_peak_memory(note, request, name):
    output = subprocess.check_output([sys.executable, "-c", SCRIPT, name], cwd=request.path.parent)
    used = dict(
        zip(["contiguous", "transposed", "strided"], map(float, output.split()), strict=True)
    )
    figures = ", ".join(f"{layout} {size:.1f} MB" for layout, size in used.items())
    note(f"Extra peak memory, 100M float32, {name}: {figures}")
    assert name != "tallyboard" or max(used.values()) <= 16
