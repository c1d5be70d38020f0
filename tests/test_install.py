"""`install()`, `uninstall()` and the command line."""

import copy
import os
import pickle
import subprocess
import sys
import textwrap

import pytest
import tensorboardX
import torch
from torch.utils import tensorboard

import tallyboard

from support.events import only_value, read_scalars, read_values, run_directories

ORIGINALS = [tensorboard.SummaryWriter, tensorboardX.SummaryWriter]
# Both originals get this wrong or refuse it, so its record shows who wrote it.
TELLTALE = torch.tensor(1e5, dtype=torch.bfloat16)
TELLTALE_VALUE = 99840


@pytest.fixture(autouse=True)
def uninstalled():
    yield
    tallyboard.uninstall()


@pytest.fixture(params=ORIGINALS, ids=["torch", "tensorboardX"])
def original(request):
    return request.param


def python(*arguments, **options):
    return subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, **options
    )


def test_names_and_subclasses_from_before_are_switched(original, tmp_path):
    class Prefixed(original):
        def add_scalar(self, tag, *args):
            super().add_scalar(f"my {tag}", *args)

    tallyboard.install()
    with Prefixed(str(tmp_path)) as writer:
        assert isinstance(writer, original)
        writer.add_scalar("x", TELLTALE, 1)
        writer.add_scalars("m/n", {"a": TELLTALE})
    cleaned = original is tensorboardX.SummaryWriter
    assert read_scalars(tmp_path, "my_x" if cleaned else "my x") == [(1, TELLTALE_VALUE)]
    assert run_directories(tmp_path) == [".", "m/n/a" if cleaned else "m_n_a"]


def test_a_writer_from_before_keeps_the_original_methods(original, tmp_path):
    with original(str(tmp_path)) as writer:
        tallyboard.install()
        writer.add_histogram("x", torch.ones(2))
        copy.copy(writer).add_scalar("y", 1.0)
        assert not isinstance(writer.file_writer, tallyboard.FileWriter)
    assert len(read_values(tmp_path)) == 2


def test_it_is_idempotent_and_reversible(original):
    before, finders = dict(vars(original)), list(sys.meta_path)
    tallyboard.install()
    once = dict(vars(original))
    tallyboard.install()
    assert dict(vars(original)) == once != before
    tallyboard.uninstall()
    assert (dict(vars(original)), sys.meta_path) == (before, finders)


@pytest.mark.parametrize("subclassed", [False, True])
def test_a_writer_outlives_uninstall(original, subclassed, tmp_path):
    class Doubling(original):
        def add_scalar(self, tag, value):
            super().add_scalar(tag, value * 2)

    tallyboard.install()
    with (Doubling if subclassed else original)(str(tmp_path)) as writer:
        tallyboard.uninstall()
        writer.add_scalar("x", TELLTALE)
    assert only_value(tmp_path).simple_value == TELLTALE_VALUE * (1 + subclassed)


@pytest.mark.parametrize("still_installed", [False, True])
def test_a_pickled_writer_works_with_or_without_install(original, still_installed, tmp_path):
    tallyboard.install()
    with original(str(tmp_path)) as writer:
        pickled = pickle.dumps(writer)
    if not still_installed:
        tallyboard.uninstall()
    with pickle.loads(pickle.dumps(pickle.loads(pickled))) as revived:
        assert isinstance(revived, original)
        revived.add_histogram("x", TELLTALE)
    assert only_value(tmp_path).histo.max == TELLTALE_VALUE


def test_modules_imported_later_are_switched_and_none_is_imported_for_it(tmp_path):
    code = """if True:
        import sys, tallyboard
        tallyboard.install()
        assert not {"torch", "tensorboardX", "tensorboard"} & set(sys.modules)
        import tensorboardX
        from torch.utils import tensorboard
        for module in tensorboardX, tensorboard:
            assert isinstance(module.SummaryWriter().file_writer, tallyboard.FileWriter)
    """
    result = python("-c", code, cwd=tmp_path)
    assert result.returncode == 0, result.stderr


TRAIN = """
    import multiprocessing, os, sys
    assert "numpy" not in sys.modules
    from tensorboardX import SummaryWriter

    def log(name):
        writer = SummaryWriter(f"{sys.argv[1]}/{name}{os.environ.get('RANK', '')}")
        writer.add_text("by", type(writer.file_writer).__module__ + " " + " ".join(sys.argv[2:]))

    if __name__ == "__main__":
        log("main")
        worker = multiprocessing.get_context("spawn").Process(target=log, args=["worker"])
        worker.start()
        worker.join()
        sys.exit(0 if "RANK" in os.environ else 7)
"""
TORCHRUN = ["torchrun", "--nproc-per-node=2", "--rdzv-backend=c10d", "--local-addr=127.0.0.1"]


@pytest.mark.parametrize(
    ("launch", "status", "runs"),
    [
        (["train.py"], 7, ["main", "worker"]),
        (["-m", "train"], 7, ["main", "worker"]),
        (
            [*TORCHRUN, "--rdzv-endpoint=127.0.0.1:0", "train.py"],
            0,
            ["main0", "main1", "worker0", "worker1"],
        ),
    ],
    ids=["script", "module", "torchrun"],
)
def test_run_switches_a_program_and_its_workers(tmp_path, launch, status, runs):
    (tmp_path / "train.py").write_text(textwrap.dedent(TRAIN))
    result = python("-m", "tallyboard", "run", *launch, "logs", "--help", cwd=tmp_path)
    assert result.returncode == status, result.stderr
    assert run_directories(tmp_path / "logs") == runs
    for run in runs:
        [text] = only_value(tmp_path / "logs" / run).tensor.string_val
        assert text.startswith(b"tallyboard")
        assert text.endswith(b" --help")


def test_run_keeps_the_environments_own_sitecustomize(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('own')")
    environment = {**os.environ, "PYTHONPATH": str(tmp_path)}
    result = python("-m", "tallyboard", "run", "-c", "print('program')", env=environment)
    assert result.stdout.split()[-2:] == ["own", "program"]
    assert result.stderr == ""


def test_run_needs_a_program():
    result = python("-m", "tallyboard", "run")
    assert (result.returncode, "name a script" in result.stderr) == (2, True)


def test_info():
    forced = {**os.environ, "TALLYBOARD_KERNEL": "portable", "TALLYBOARD_THREADS": "3"}
    lines = python("-m", "tallyboard", "info", env=forced).stdout.splitlines()
    assert lines[0] == f"tallyboard {tallyboard.__version__}"
    assert (lines[1].split()[:2], lines[2]) == (["kernel:", "portable"], "threads: 3")
