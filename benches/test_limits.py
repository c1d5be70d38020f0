"""Each kernel on one thread, beside the loops that bound it. See benches/reference."""

import ctypes
import itertools
import statistics
import sys
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch

import tallyboard
from tallyboard import _native

from harness import data
from harness.measures import measure_all
from harness.scale import scaled
from harness.turns import in_turns
from harness.writers import settings

ROUNDS = scaled(31, 1)


@cache
def reference():
    name = {"darwin": "lib{}.dylib", "win32": "{}.dll"}.get(sys.platform, "lib{}.so")
    release = Path(__file__).parents[1] / "target" / "release"
    return ctypes.CDLL(str(release / name.format("tallyboard_reference")))


def memory(tensor):
    return ctypes.c_void_p(tensor.data_ptr()), ctypes.c_size_t(tensor.numel())


def bounds():
    sample = data.normal()[:8192]
    outward = (sample.abs().log() / np.log(1.1) + 107).clamp(0, 127)
    buckets = (outward + 128 * (sample < 0)).to(torch.uint8)
    times = ctypes.c_size_t(data.LARGE // len(buckets))
    return {
        "Reading the array once": lambda: reference().read_once(*memory(data.normal())),
        "A bare loop of increments": lambda: reference().increment(*memory(buckets), times),
    }


WORK = {
    "Default edges, float32": (torch.float32, tallyboard.histogram),
    "Default edges, float64": (torch.float64, tallyboard.histogram),
    "Default edges, bfloat16": (torch.bfloat16, tallyboard.histogram),
    "Default edges, float16": (torch.float16, tallyboard.histogram),
    "`histc`, 128 fitted bins": (torch.float32, lambda values: tallyboard.histc(values, 128)),
    "The same with magnitudes and channels": (torch.float32, measure_all),
    "`histc`, 1,000 fitted bins": (torch.float32, lambda values: tallyboard.histc(values, 1000)),
    "1,000 equal bins": (torch.float32, lambda values: tallyboard.histogram(values, 1000)),
    "100 uneven edges": (
        torch.float32,
        lambda values: tallyboard.histogram(values, np.linspace(-2, 2, 100) ** 3),
    ),
}


def test_kernels(note):
    """All in turns, so that the rows can be compared although the machine's speed varies."""
    kernels, work = _native.kernels(), bounds()
    contenders = {(name, kernels[0]): run for name, run in work.items()}
    for (name, (dtype, reduce)), kernel in itertools.product(WORK.items(), kernels):
        contenders[name, kernel] = partial(reduce, data.normal(dtype=dtype))
    with settings():
        seconds = in_turns(contenders, ROUNDS, lambda key: _native.configure(key[1], 1))

    def cell(name, kernel):
        nanos = [each * 1e9 / data.LARGE for each in seconds.get((name, kernel), [])]
        return f"{statistics.median(nanos):.2f} ({min(nanos):.2f})" if nanos else ""

    note(f"\n| One thread, ns a value: median (best) | {' | '.join(kernels)} |")
    note("|---" * (1 + len(kernels)) + "|")
    for name in [*work, *WORK]:
        note(f"| {name} | {' | '.join(cell(name, kernel) for kernel in kernels)} |")
