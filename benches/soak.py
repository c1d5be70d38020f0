"""Logs 10M scalars and 100k histograms, and shows that memory, threads and descriptors stay flat.

Prints Markdown, and fails if one of them grows or the files lack a record.
"""

import argparse
import struct
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

from tallyboard import SummaryWriter

SCALARS_PER_STEP = 100
SAMPLES = 5
ALLOWED_GROWTH_MB = 1


def log_steps(writer, steps, small, large):
    """A step is 100 scalars and a histogram, by every route that holds something."""
    tags = [f"scalar/{index}" for index in range(48)]
    for step in steps:
        for tag in tags:
            writer.add_scalar(tag, 0.5, step)
        with writer.batch():
            for tag in tags:
                writer.add_scalar(f"batched/{tag}", 0.5, step)
        writer.add_scalars("series", {"a": 1.0, "b": 2.0, "c": 3.0}, step)
        writer.add_scalar(f"new tag {step}", 0.5, step)
        # The large array is counted on several threads.
        writer.add_histogram("weights", small if step % 100 else large, step)
        if step % 5000 == 0:
            writer.close()


def count_records(directory):
    """The records of all event files, less each file's first."""
    records = 0
    for path in Path(directory).rglob("*tfevents*"):
        with path.open("rb") as file:
            while header := file.read(12):
                file.seek(struct.unpack_from("<Q", header)[0] + 4, 1)
                records += 1
            records -= 1
    return records


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100_000, help="about 15 kB of disk each")
    steps = parser.parse_args().steps
    large = np.random.default_rng(0).standard_normal(1 << 21, np.float32)
    process, samples, started = psutil.Process(), [], time.perf_counter()
    print("| Scalars | Histograms | Seconds | Resident MB | Threads | Descriptors |")
    print("|--:|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as directory, SummaryWriter(directory) as writer:
        for sample in range(SAMPLES):
            end = steps * (sample + 1) // SAMPLES
            log_steps(writer, range(steps * sample // SAMPLES, end), large[:10_000], large)
            megabytes = process.memory_info().rss / 1e6
            threads, descriptors = process.num_threads(), process.num_fds()
            samples.append((megabytes, threads, descriptors))
            cells = [f"{end * SCALARS_PER_STEP:,}", f"{end:,}"]
            cells += [f"{time.perf_counter() - started:.0f}", f"{megabytes:.1f}"]
            print("|", " | ".join(map(str, [*cells, threads, descriptors])), "|", flush=True)
        records, expected = count_records(directory), steps * (SCALARS_PER_STEP + 1)
    print(f"\nThe files hold {records:,} of {expected:,} records.")
    if records != expected:
        sys.exit("records are missing or repeated")
    if (np.max(samples, axis=0) - samples[0] > [ALLOWED_GROWTH_MB, 0, 0]).any():
        sys.exit("memory, threads or descriptors grew")


if __name__ == "__main__":
    main()
