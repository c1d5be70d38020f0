"""The `tallyboard` command."""

import os
import textwrap

import pytest

import tallyboard

from support.events import only_value, run_directories
from support.processes import python
from support.retries import retried

TRAIN = """
    import multiprocessing, os, sys
    assert "numpy" not in sys.modules
    if "RANK" not in os.environ:
        sys.modules["torch"] = None  # tensorboardX does without, and starts seconds sooner.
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
        pytest.param(
            [*TORCHRUN, "--rdzv-endpoint=127.0.0.1:0", "train.py"],
            0,
            ["main0", "main1", "worker0", "worker1"],
            marks=pytest.mark.slow,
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


def facts(directory, **environment):
    done = python("-m", "tallyboard", "info", directory, env={**os.environ, **environment})
    assert done.returncode == 0, done.stderr
    return dict(line.split(": ", 1) for line in done.stdout.splitlines()[1:])


def test_info_says_how_a_directory_would_be_written(tmp_path):
    local, forced = facts(tmp_path / "new"), facts(tmp_path, TALLYBOARD_WRITES="spooled")
    assert (local["writes"], "local disk" in local["why"]) == ("direct", True)
    assert (forced["writes"], forced["why"]) == ("spooled", "TALLYBOARD_WRITES is spooled.")
    remote = facts("s3://name:secret@bucket/run", TALLYBOARD_SPOOL=str(tmp_path))
    assert (remote["writes"], remote["spool"]) == ("spooled", f"in {tmp_path}")
    assert "secret" not in str(remote)
    assert not any(tmp_path.iterdir())
    mangled = python("-m", "tallyboard", "info", "s3:/bucket/run")
    assert (mangled.returncode, mangled.stderr.count("\n")) == (1, 1)


@pytest.mark.parametrize("below", ["", "run"])
def test_info_refuses_a_file(tmp_path, below):
    (tmp_path / "file").touch()
    done = python("-m", "tallyboard", "info", tmp_path / "file" / below)
    assert (done.returncode, "Not a directory" in done.stderr) == (1, True)


@pytest.mark.parametrize(
    ("options", "settings", "writes", "why"),
    [
        (["cached"], {}, "direct", "is quick"),
        ([], {"delay": 0.002}, "spooled", "over a millisecond"),
        (["publish_on_close"], {"kind": "fuse.gcsfuse"}, "spooled", "mounted bucket"),
    ],
)
@retried
def test_info_on_a_mount(mounts, options, settings, writes, why):
    mount = mounts(*options, **settings)
    found = facts(mount.path / "a b" / "run")
    assert (found["writes"], found["file system"]) == (writes, settings.get("kind", "fuse.sshfs"))
    assert why in found["why"]
    assert not any(mount.backing.iterdir())
