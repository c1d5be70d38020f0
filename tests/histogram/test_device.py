"""`on_device=True` on the CPU, and both paths on CUDA, against the Rust kernel."""

import copy
import pickle

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import tallyboard
from tallyboard import tensorboardx
from tallyboard._histogram import bins, host, operations
from tallyboard._histogram import device as backend
from tallyboard._input import arrays

from support.events import read_values
from support.samples import BINS, LARGEST, TENSORS, assert_same, assert_same_statistics, pair

NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=NEEDS_GPU)])
def device(request, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(operations, "PIECE_ELEMENTS", 1000)
    return request.param


def assert_both_paths_agree(there, here):
    for on_device in (False, True):
        for rule in map(bins.rule, BINS):
            assert_same(backend.histogram(there, rule, on_device), host.histogram(here, rule))
        ours = backend.histogram(there, bins.STATISTICS, on_device)
        is_narrow = getattr(here, "dtype", None) not in (torch.float64, torch.int64)
        assert_same_statistics(ours.stats, host.histogram(here, bins.STATISTICS).stats, is_narrow)


@pytest.mark.parametrize("name", TENSORS)
def test_same_as_the_kernel(device, name):
    assert_both_paths_agree(*pair(name, device))


@pytest.mark.parametrize("threshold", [1, -9, 9], ids=["some", "no zeros", "only zeros"])
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_sparse(device, layout, threshold):
    dense = torch.nn.functional.threshold(torch.randn(30, 30), threshold, 0)
    assert_both_paths_agree(dense.to(device).to_sparse(layout=layout), dense)


@pytest.mark.parametrize("value", [1e30, LARGEST, -LARGEST])
def test_a_range_too_narrow_for_the_bins_is_refused_as_on_the_host(device, value):
    reducer, tensor = backend.DeviceReducer(), torch.full((4,), value, device=device)
    reducer.submit({"narrow": (tensor, bins.rule(10)), "other": (tensor, bins.DEFAULT)})
    outcomes = reducer.outcomes()
    assert "too narrow for 10 bins" in str(outcomes["narrow"])
    assert outcomes["other"].stats.num == 4


def test_counts_do_not_stall(device, monkeypatch):
    monkeypatch.setattr(operations, "PIECE_ELEMENTS", 1 << 21)
    ones = torch.ones(2**24 + 3, dtype=torch.bfloat16, device=device)
    assert tallyboard.histogram(ones, [0, 2], on_device=True).bucket_counts == [0, 2**24 + 3]


def test_torch_does_the_work_in_bounded_pieces(device, monkeypatch):
    tensor = torch.randn(4, 300, 50, device=device, dtype=torch.float64).transpose(0, 2)
    made, borrowed = [], []

    class Allocations(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and not function.is_view:
                made.append(result.numel())
            return result

    monkeypatch.setattr(arrays, "borrow", borrowed.append)
    before = tensor.clone()
    with Allocations():
        histogram = tallyboard.histogram(tensor, 10, on_device=True)
    assert sum(histogram.bucket_counts) == tensor.numel()
    assert 500 < max(made) <= 1000
    assert not borrowed
    assert torch.equal(tensor, before)


@pytest.mark.parametrize("name", ["normal", "torch.float16", "torch.float8_e4m3fn"])
def test_autocast_and_deterministic_algorithms_change_nothing(device, name):
    there, here = pair(name, device)
    torch.use_deterministic_algorithms(True)
    try:
        with torch.autocast(device, torch.bfloat16):
            assert_both_paths_agree(there, here)
    finally:
        torch.use_deterministic_algorithms(False)


def test_other_values_are_reduced_on_the_host():
    values = np.arange(10.0)
    assert tallyboard.histogram(values, on_device=True) == tallyboard.histogram(values)


def test_bad_input(device):
    freed = torch.ones(5, device=device)
    freed.untyped_storage().resize_(0)
    for on_device in (False, True):
        with pytest.raises(ValueError, match="freed"):
            tallyboard.histogram(freed, on_device=on_device)
        with pytest.raises(ValueError, match="no element"):
            tallyboard.histogram(torch.ones(0, 3, device=device), on_device=on_device)
    with pytest.raises(ValueError, match="'auto'"):
        tallyboard.histogram(torch.ones(3, device=device), "auto", on_device=True)


@pytest.mark.parametrize("flavour", [tallyboard, tensorboardx])
@pytest.mark.parametrize("travel", [copy.copy, lambda writer: pickle.loads(pickle.dumps(writer))])
def test_a_writer_counts_on_the_device(tmp_path, device, flavour, travel, monkeypatch):
    values = torch.arange(9.0, device=device, dtype=torch.float64).expand(2, 9)
    with flavour.SummaryWriter(tmp_path / "host") as writer:
        writer.add_histogram("one", values, 0)
        writer.add_histograms({"many": values}, 0, bins=4)
    monkeypatch.setattr(tallyboard._native, "reduce", None)
    monkeypatch.setattr(arrays, "borrow", None)
    with (
        flavour.SummaryWriter(tmp_path / "device", on_device=True) as first,
        travel(first) as writer,
    ):
        writer.add_histogram("one", values, 0)
        writer.add_histograms({"many": values}, 0, bins=4)
        assert len(written := read_values(tmp_path / "device")) == 2
    assert written == read_values(tmp_path / "host")
