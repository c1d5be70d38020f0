"""Fingerprints as docs/reference/fingerprints.md defines them, in numpy and with no shortcuts."""

from functools import cache

import numpy as np
import torch

from tallyboard._reading.fingerprints import fingerprinted_steps
from tallyboard._reading.listener import Listener
from tallyboard._reading.names import Selection
from tallyboard._reading.sifting import selected_runs
from tallyboard._snapshot.fingerprints import Fingerprint

U = np.uint64


def mix(n):
    z = (np.asarray(n, U) + U(1)) * U(0x9E3779B97F4A7C15)
    z = (z ^ (z >> U(30))) * U(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> U(27))) * U(0x94D049BB133111EB)
    return z ^ (z >> U(31))


@cache
def projection():
    k = np.arange(64, dtype=U)
    rows = k + U(64) * ((mix(k) >> U(1)) % U(16))
    return np.array([[(-1) ** (int(r) & b).bit_count() / 8 for b in range(1024)] for r in rows])


def reference(tensor, start=0):
    """The fingerprint of a tensor whose first element has the position `start`."""
    flat = tensor.detach().resolve_conj().resolve_neg().flatten()
    flat = (torch.view_as_real(flat).flatten() if flat.is_complex() else flat).clone()
    size, values = flat.element_size(), flat.double().numpy().copy()
    raw = torch.empty(len(flat), dtype=flat.dtype).copy_(flat).view(torch.uint8).numpy()
    bits = raw.view(f"u{size}").astype(U) << U(max(32 - 8 * size, 0))
    group, place = np.divmod(np.arange(len(flat), dtype=U) + U(start), U(1024))
    h = mix(U(2048) + group)

    low_key, high_key = (mix(place + U(n)) >> U(32) | U(1) for n in (0, 1024))
    keyed = (bits & U(2**32 - 1)) * low_key + (bits >> U(32)) * high_key
    checksum = int((keyed * (h | U(1))).sum(dtype=U))

    is_bad = ~np.isfinite(values)
    values[is_bad] = 0
    shifted = place + U(16) * ((h >> U(47)) % U(128))
    signs = 1 - 2 * ((mix(shifted % U(1024)) + shifted // U(1024)) % U(2)).astype(float)
    bucket = ((place + (h >> U(54))) % U(1024)).astype(int)
    sketch = projection() @ np.bincount(bucket, signs * values, 1024)
    dtype = str(tensor.dtype).removeprefix("torch.")
    norm = float(np.sqrt(np.square(values).sum()))
    return Fingerprint(tuple(tensor.shape), dtype, checksum, sketch, norm, int(is_bad.sum()))


def assert_same(found, expected, label=None):
    """The checksums are equal, and the sketches are up to float32's rounding."""
    assert (*found[:3], found.not_finite) == (*expected[:3], expected.not_finite), label
    assert abs(found.norm - expected.norm) <= 1e-6 * expected.norm, label
    assert found.distance_to(expected) <= 3e-7 * expected.norm, label


def steps_of(directory, listener=None):
    """{step: FingerprintedStep} of a Monitor's training run."""
    listener = listener or Listener()
    [run] = selected_runs(directory / "train", Selection(None, "runs"), listener)
    steps = list(fingerprinted_steps(run, listener))
    assert [each.step for each in steps] == sorted({each.step for each in steps})
    return {each.step: each for each in steps}
