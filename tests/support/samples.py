"""Tensors that are hard to count, and the comparison of two ways to count them."""

import math

import pytest
import torch

from tallyboard import _native

EDGES = torch.tensor(_native.Bins.default_edges(), dtype=torch.float64)
LARGEST = torch.finfo(torch.float32).max
DTYPES = (torch.float64, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.int64)
DTYPES += (torch.int32, torch.int16, torch.int8, torch.bool)
BINS = ("tensorflow", 1, 7, 100, [-1, 0, 0, 0.5, 2.5], [-math.inf, 0, math.inf], [-1, 0, 1, 2])

# Each takes the device. A view is made there, since a copy would close its gaps.
TENSORS = {
    "normal": lambda on: torch.randn(50, 101).to(on),
    "all magnitudes": lambda on: (torch.randn(5000) * 10 ** (torch.rand(5000) * 70 - 42)).to(on),
    "on the default edges": lambda on: torch.cat([EDGES, EDGES.nextafter(EDGES * 0)]).to(on),
    "near the default edges": lambda on: EDGES.float().to(on),
    "on equal edges": lambda on: torch.linspace(-0.3, 1.7, 701).to(on),
    "not finite": lambda on: torch.tensor([1, -0.0, math.nan, math.inf, -math.inf, 2.5]).to(on),
    "none finite": lambda on: torch.tensor([math.nan, math.inf]).repeat(900).to(on),
    "constant": lambda on: torch.full((1500,), 0.1).to(on),
    "the whole of float32": lambda on: torch.tensor([-LARGEST, 0, 1e38, LARGEST]).to(on),
    "the whole of float64": lambda on: torch.tensor([-1.7e308, 1, 1.7e308], dtype=float).to(on),
    "scalar": lambda on: torch.tensor(3.0).to(on),
    "transposed": lambda on: torch.randn(40, 60).to(on).t(),
    "strided": lambda on: torch.randn(40, 60, 3).to(on).permute(2, 1, 0)[:, ::2],
    "every third": lambda on: torch.randn(5000).to(on)[1::3],
    "expanded": lambda on: torch.tensor(2.0).to(on).expand(5, 7),
    "complex": lambda on: torch.randn(99, dtype=torch.complex64).to(on),
    "negated": lambda on: torch._neg_view(torch.rand(99).to(on)),
    "parameter": lambda on: torch.nn.Parameter(torch.randn(9).to(on)),
    "list": lambda on: [torch.randn(9).to(on), torch.randn(3, 700).to(on) * 2],
    **{
        str(kind): lambda on, kind=kind: (torch.randn(3000) * 30).to(kind).to(on) for kind in DTYPES
    },
}


def pair(name, device):
    """The same sample on the device and on the host."""
    made = []
    for on in (device, "cpu"):
        torch.manual_seed(0)
        made.append(TENSORS[name](on))
    return made


def assert_same_statistics(ours, native, float32_sums=False):
    for exact in ("min", "max", "num", "nan_count", "inf_count"):
        assert getattr(ours, exact) == getattr(native, exact), exact
    of_sum, of_squares = (3e-7, 1e-6) if float32_sums else (1e-13, 1e-11)
    rounding = of_sum * native.num * max(-native.min, native.max) if native.num else 0
    assert ours.sum == pytest.approx(native.sum, rel=0, abs=rounding)
    assert ours.sum_squares == pytest.approx(native.sum_squares, rel=of_squares, abs=0)


def assert_same(ours, native):
    assert ours.edges == native.edges
    assert ours.counts == native.counts
    assert_same_statistics(ours.stats, native.stats)
