"""Runs the main job on an installed tallyboard and reads it back. Needs no test dependencies."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import tallyboard

package = Path(tallyboard.__file__).parent
assert "site-packages" in package.parts, f"{package} is not an installed copy"
assert (package / "py.typed").exists()
assert (package / "_native.pyi").exists()
assets = Path("_analysis", "report", "assets")
for asset in (Path(__file__).parents[1] / "python" / "tallyboard" / assets).iterdir():
    assert (package / assets / asset.name).exists(), f"{asset.name} is not installed"

values = np.random.default_rng(0).normal(size=2_000_000).astype(np.float32)
with tempfile.TemporaryDirectory() as directory:
    with tallyboard.SummaryWriter(directory) as writer:
        writer.add_scalar("loss", 0.5, 1)
        writer.add_histogram("weights", values, 1)
        writer.add_image("picture", np.zeros((3, 4, 5)), 1)
    run = EventAccumulator(directory).Reload()

assert [(point.step, point.value) for point in run.Scalars("loss")] == [(1, 0.5)]
assert [(image.height, image.width) for image in run.Images("picture")] == [(4, 5)]
record = run.Histograms("weights")[0].histogram_value
counts, _ = np.histogram(values.astype(np.float64), record.bucket_limit)
assert record.bucket == [0, *counts]
assert counts.sum() == record.num == values.size

command = shutil.which("tallyboard", path=Path(sys.executable).parent) or "tallyboard"
subprocess.run([command, "info"], check=True)
