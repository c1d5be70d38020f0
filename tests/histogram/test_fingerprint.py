"""The fingerprint of one tensor: its stored definition, and what it can tell."""

import struct
from itertools import pairwise

import numpy as np
import pytest
import torch

from tallyboard import _native
from tallyboard._input.arrays import borrow
from tallyboard._snapshot.fingerprints import Fingerprint
from tallyboard.training._probes import fingerprint_operations, fingerprinting
from tallyboard.training._probes.fingerprinting import fingerprint_of

from support.fingerprints import assert_same, mix, reference

FLOATS = "float32", "float64", "bfloat16", "float16", "float8_e4m3fn", "float8_e5m2"
DTYPES = *FLOATS, "bool", "uint8", "int8", "int16", "int32", "int64", "complex64"


def random(*shape, dtype="float32", seed=0):
    values = np.random.default_rng(seed).standard_normal((2, *shape))
    real, imaginary = torch.from_numpy(values * (30 if "int" in dtype else 1))
    if dtype == "bool":
        return real > 0
    return (real + 1j * imaginary if "complex" in dtype else real).to(getattr(torch, dtype))


def unpacked(packed, like):
    checksum, not_finite, squares, *sketch = struct.unpack("=QQ65d", packed)
    return Fingerprint(*like[:2], checksum, np.array(sketch), squares**0.5, not_finite)


def by_operations(tensor, start=0):
    row = fingerprint_operations.row_of(tensor, start).numpy()
    return fingerprinting._from_row(tensor.shape, tensor.dtype, row)


@pytest.fixture
def configure():
    before = _native.runtime()
    yield _native.configure
    _native.configure(*before)


# A stored format: these never change. The dtype, the length, the checksum and two of the sketch.
VECTORS = [
    ("float32", 1, 0xA0643C0C5A9A0000, 11.125, -11.125),
    ("float32", 1000, 0x95BCE9CD2E580000, -311.625, 139.125),
    ("float32", 70001, 0x9F0912BFDE920000, -1714.25, -1988.25),
    ("float64", 3000, 0x12FE4BB08B85C000, -222.0, 278.5),
    ("bfloat16", 3000, 0xF10FCCE07D8E0000, -222.0, 278.5),
    ("float16", 3000, 0x1D51DDD0AC700000, -222.0, 278.5),
    ("int64", 3000, 0x0CAB0A1A2DA66EC3, -222.0, 278.5),
    ("int32", 3000, 0x465008E044CC9A48, -222.0, 278.5),
    ("int8", 3000, 0x45E7A09948000000, -222.0, 278.5),
    ("bool", 3000, 0xEDBD1CEF8D000000, -2.625, -15.875),
]


def vector(dtype, length):
    return ((torch.arange(length) * 37 + 11) % 201 - 100).to(getattr(torch, dtype))


@pytest.mark.parametrize("way", [fingerprint_of, reference, by_operations])
def test_vectors(way):
    assert mix([0, 1]).tolist() == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]  # SplitMix64's.
    for dtype, length, checksum, first, last in VECTORS:
        found = way(vector(dtype, length))
        assert (found.checksum, *found.sketch[[0, -1]]) == (checksum, first, last), dtype


@pytest.mark.parametrize("kernel", _native.kernels())
def test_every_dtype_kernel_and_thread_count_gives_the_definition(kernel, configure):
    tensors = [random(n, dtype=dtype) for dtype in DTYPES for n in (0, 1, 17, 1024, 19_001)]
    for tensor in [*tensors, random(), random(301, 1000), random(600_000, dtype="bfloat16")]:
        expected = reference(tensor)
        for threads in (1, 3):
            configure(kernel, threads)
            assert_same(fingerprint_of(tensor), expected, (tensor.dtype, tensor.shape))


@pytest.mark.parametrize("dtype", DTYPES[:-1])
def test_torch_operations_give_the_definition(dtype):
    for start in (0, 5, 1024, 2**40 + 1023):
        for tensor in (random(2048, dtype=dtype), random(3, 701, dtype=dtype).T):
            assert_same(by_operations(tensor, start), reference(tensor, start))


def test_layouts_change_nothing():
    tensor = random(3, 20, 31, 17)
    layouts = [
        tensor.contiguous(memory_format=torch.channels_last),
        tensor.permute(3, 1, 0, 2),
        tensor[:, ::2, 3:-1],
        tensor[:1, :, :1].expand(4, 20, 9, 17),
        torch.tensor(2.5).expand(3000),
        tensor.flatten().unfold(0, 50, 7),
        torch._neg_view(tensor),
        torch.view_as_complex(random(700, 2)).conj(),
    ]
    for each in layouts:
        assert_same(fingerprint_of(each), reference(each), each.stride())
    sparse = tensor * (tensor > 1)
    for each in (sparse.to_sparse(), sparse.to_sparse(1), sparse[0, 0].to_sparse_coo()):
        assert_same(fingerprint_of(each), reference(each.to_dense()))
    for array in (tensor.numpy()[::-1, :, ::-2], tensor.numpy().astype(">f4")):
        expected = reference(torch.tensor(np.ascontiguousarray(array, "f4")))
        assert_same(unpacked(*_native.fingerprints([(borrow(array), 0)]), expected), expected)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float64", "int8"])
def test_the_read_for_other_measures_gives_the_same(dtype):
    for tensor in (random(600, 1000, dtype=dtype), random(50, 70, dtype=dtype).T):
        expected = fingerprint_of(tensor)
        for rule in (None, _native.Bins.tensorflow(), _native.Bins.histc(128, 0, 0)):
            jobs = [(borrow(tensor), rule, True, 0)]
            [found], [plain] = _native.measure(jobs, True), _native.measure(jobs)
            assert_same(unpacked(found.fingerprint, expected), expected)
            assert (found.stats.sum, plain.fingerprint) == (plain.stats.sum, None)


def test_parts_add_up():
    tensor, cuts = random(40_000), [0, 1, 1000, 1024, 1041, 22_222, 40_000]
    jobs = [(borrow(tensor[a:b]), a) for a, b in pairwise(cuts)]
    whole = reference(tensor)
    parts = [unpacked(each, whole) for each in _native.fingerprints(jobs)]
    assert sum(each.checksum for each in parts) % 2**64 == whole.checksum
    assert whole.distance_to(whole._replace(sketch=sum(p.sketch for p in parts))) < 1e-4


@pytest.mark.parametrize("scale", [0, 1e-42, 1e-30, 1e-20, 1e-14, 1e17, 1e25, 5e37])
def test_tiny_and_huge_values_lose_nothing(scale):
    tensor = random(20_000) * scale
    assert_same(fingerprint_of(tensor), reference(tensor))


@pytest.mark.parametrize("dtype", FLOATS[:4])
def test_values_that_are_not_finite_are_counted_and_left_out(dtype):
    clean = random(40_000, dtype=dtype)
    clean[[0, 20_000, -1]] = 0
    spoilt = clean.clone()
    spoilt[0], spoilt[20_000], spoilt[-1] = torch.nan, -torch.inf, torch.inf
    for way in (fingerprint_of, by_operations):
        assert_same(found := way(spoilt), reference(spoilt))
        assert found.not_finite == 3
        assert found.distance_to(reference(clean)) < 1e-6 * found.norm


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float64"])
def test_every_flipped_bit_shows_and_so_do_two_that_would_cancel(dtype):
    """The second flip undoes the first in a plain sum and in an XOR."""
    tensor = random(2100, dtype=dtype)
    size = tensor.element_size()
    raw = tensor.view(torch.uint8).numpy().view(f"u{size}")
    raw[:] = np.where(np.isin(np.arange(2100), [1, 64, 1023, 1024, 2048]), ~raw[0], raw)
    seen = [fingerprint_of(tensor).checksum]
    for bit in range(8 * size):
        for places in ([0], [0, 1], [0, 64], [0, 1023], [0, 1024], [0, 2048], [1, 1024]):
            raw[places] ^= raw.dtype.type(1 << bit)
            seen.append(fingerprint_of(tensor).checksum)
            raw[places] ^= raw.dtype.type(1 << bit)
    assert len(set(seen)) == len(seen)


def test_all_keys_within_a_group_differ():
    assert len(set((mix(np.arange(2048)) >> np.uint64(32) | np.uint64(1)).tolist())) == 2048


def faults(tensor, rng):
    """The tensor with each of several faults. A constant offset is the hardest for shared signs."""
    rows, columns = tensor.shape
    (row, other), column = rng.choice(rows, 2, replace=False), rng.integers(columns)
    for where in [(row, column), row, (..., column), ..., (..., slice(None, None, 2))]:
        for change in (torch.ones_like(tensor), tensor):
            changed = tensor.clone()
            changed[where] += change[where]
            yield changed
    changed = tensor.clone()
    changed[[row, other]] = tensor[[other, row]]
    yield from (changed, tensor.T.reshape(rows, columns), tensor.flip(1), tensor.roll(1, 0))
    yield from (tensor.bfloat16(), tensor + 1e-4 * random(rows, columns, seed=1))


def test_the_estimate_is_within_a_factor_of_two():
    rng, ratios = np.random.default_rng(24), []
    shapes = [(r, c) for r in (2, 16, 17, 64) for c in (3, 16, 64, 100, 256, 768, 1024, 2048)]
    for seed, shape in enumerate([*shapes * 3, (4096, 64), (256, 1024)]):
        tensor = random(*shape, seed=seed + 2)
        before = fingerprint_of(tensor)
        for changed in faults(tensor, rng):
            after = fingerprint_of(changed)
            assert not after.is_identical_to(before)
            ratios.append(after.distance_to(before) / (changed.double() - tensor).norm().item())
    assert 0.5 < min(ratios) < max(ratios) < 2


def test_a_constant_error_does_not_pile_up_in_a_large_tensor():
    found = fingerprint_of(torch.ones(()).expand(1 << 26))
    assert np.linalg.norm(found.sketch) / found.norm == pytest.approx(1, abs=0.3)
