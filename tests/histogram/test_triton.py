"""The Triton kernel without a GPU: run by Triton's interpreter, and compiled for three targets.

Triton chooses between the two when it is imported, so each test has a process of its own.
"""

import importlib.util
import os
import re
import sys
import warnings
from types import SimpleNamespace

import pytest
import torch

import tallyboard
from tallyboard._histogram import bins, device, host, operations
from tallyboard._histogram.fused import launch, tables
from tallyboard._histogram.rows import Job

from support.events import read_values
from support.kernel_cases import CASES
from support.processes import isolated_with
from support.samples import assert_same

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton"),
]
isolated = isolated_with("torch")


def interpret():
    os.environ["TRITON_INTERPRET"] = "1"
    torch.manual_seed(0)
    operations.PIECE_ELEMENTS = 3000


def assert_right(values, given):
    rule = bins.rule(given)
    assert_same(device.histogram(values, rule, on_device=True), host.histogram(values, rule))


@pytest.mark.parametrize("name", CASES)
@isolated
def test_same_as_the_rust_kernel(name):
    interpret()
    CASES[name]("cpu")


@isolated
def test_on_device_uses_the_kernel_where_it_can_and_checks_it_once(tmp_path):
    interpret()
    for values, given in [
        (torch.randn(9).double(), 5),
        (torch.randn(9), [0, 1, 5]),
        (torch.randn(9), 2049),
    ]:
        assert_right(values, given)
    assert "triton" not in sys.modules
    launches, rows_of = [], launch.rows_of
    launch.rows_of = lambda jobs, **options: launches.append(len(jobs)) or rows_of(jobs, **options)
    operations.row = operations._statistics_of_each = None
    with tallyboard.SummaryWriter(tmp_path, on_device=True) as writer:
        writer.add_histograms({name: torch.arange(6).bfloat16() for name in "abc"}, 0, bins=2)
        writer.add_histogram("d", torch.eye(3).bfloat16().to_sparse(), 0, bins=2)
        buckets = [list(value.histo.bucket) for _, value in read_values(tmp_path)]
    assert buckets == [[0, 3, 3]] * 3 + [[0, 6, 3]]
    assert launches == [4, 3, 1]  # The check's four samples come first.


def without_triton():
    sys.modules["triton"] = None


def with_a_wrong_table():
    tables.default_edges(torch.device("cpu")).add_(1)


def with_wrong_sums():
    from tallyboard._histogram.fused import kernel

    run = kernel.combine.run
    kernel.combine.run = lambda partials, *a, **k: run(partials.float().double(), *a, **k)


def with_a_later_failure():
    from tallyboard._histogram.fused import kernel

    assert_right(torch.ones(3), "tensorflow")
    kernel.tally = None


FAULTS = {
    without_triton: "ModuleNotFoundError",
    with_a_wrong_table: "differ",
    with_wrong_sums: "differ",
    with_a_later_failure: "TypeError",
}


@pytest.mark.parametrize(("fault", "cause"), [(f.__name__, cause) for f, cause in FAULTS.items()])
@isolated
def test_after_one_warning_torch_operations_do_the_work(fault, cause):
    interpret()
    globals()[fault]()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", tallyboard.TallyboardWarning)
        for given in ("tensorflow", "tensorflow", 7):
            assert_right(torch.randn(99), given)
    [message] = [str(w.message) for w in caught if w.category is tallyboard.TallyboardWarning]
    assert "torch operations" in message
    assert cause in message


@pytest.mark.parametrize(
    "target", [("cuda", 80, 32), ("cuda", 90, 32), ("hip", "gfx942", 64)], ids=str
)
@isolated
def test_the_real_launches_compile(tmp_path, target):
    os.environ["TRITON_CACHE_DIR"] = str(tmp_path)
    import triton
    from triton.backends.compiler import GPUTarget

    # With a driver that only names its target, a launch binds its arguments, compiles and stops.
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget(*target),
    )
    triton.runtime.driver.set_active(driver)
    torch.version.hip = "6" if target[0] == "hip" else None
    compiled, run = {}, triton.JITFunction.run

    def compile_only(function, *arguments, warmup, **options):
        kernel = run(function, *arguments, warmup=True, **options)
        compiled[kernel.hash] = kernel

    def launch_all(size):
        # Each branch of the kernel is in one of these.
        rules = {torch.float32: bins.DEFAULT, torch.bfloat16: bins.rule(128).over(0, 1)}
        rules |= dict.fromkeys([torch.float16, torch.float8_e4m3fn], bins.STATISTICS)
        jobs = [Job([torch.empty(size, dtype=kind)], rule) for kind, rule in rules.items()]
        launch.rows_of([(job, launch.binning_of(job)) for job in jobs])

    triton.JITFunction.run = compile_only
    for size in (1, 16, 99_999):
        launch_all(size)
    assert sorted(kernel.name for kernel in compiled.values()) == ["combine", *["tally"] * 4]
    for kernel in compiled.values():
        assert kernel.asm["cubin" if target[0] == "cuda" else "hsaco"]
        # An edge is rounded as on the host only if nothing is fused or approximated.
        assert not re.search(
            "fmuladd|contract|arcp|afn|fast", re.sub(r'"[^"]*"', "", kernel.asm["llir"])
        )
        if kernel.name == "tally" and target[0] == "cuda":
            assert not re.search(r"\bfma\.|\.ftz|\.approx|div\.full", kernel.asm["ptx"])
            assert "ld.global.v4" in kernel.asm["ptx"]
