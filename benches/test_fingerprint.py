"""What a fingerprint costs the core, on one thread."""

from functools import partial

import pytest
import torch

from tallyboard import _native
from tallyboard._input.arrays import borrow

from harness.scale import scaled
from harness.turns import in_turns
from harness.writers import settings

TARGET = 0.2e-9
SIZES = {"In cache": scaled(1 << 17, 64), "From memory": scaled(1 << 25, 64)}


@pytest.mark.parametrize("kernel", _native.kernels())
def test_fingerprint(kernel, note):
    note(f"\n| ns a value, {kernel} | Fingerprint | Statistics | Both in one read |")
    note("|---|---|---|---|")
    for place, size in SIZES.items():
        values = torch.randn(size)
        forms = {
            "float32": values,
            "bfloat16": values.bfloat16(),
            "float16": values.half(),
            "float32, transposed": values.view(-1, 64).T,
        }
        for form, tensor in forms.items():
            jobs = [(borrow(tensor), None, False, None)]
            contenders = {
                "fingerprint": partial(_native.fingerprints, [(borrow(tensor), 0)]),
                "statistics": partial(_native.measure, jobs),
                "both": partial(_native.measure, jobs, True),
            }
            with settings(kernel=kernel, threads=1):
                seconds = in_turns(contenders, scaled(300 if place == "In cache" else 3, 1))
            best = [min(each) / size for each in seconds.values()]
            cells = [f"{each * 1e9:.2f}" for each in best]
            if (kernel, place, form) == ("avx2", "In cache", "float32"):
                cells[0] += f" (target {TARGET * 1e9:g}{', missed' * (best[0] > TARGET)})"
            note(f"| {place}, {form} | {' | '.join(cells)} |")
