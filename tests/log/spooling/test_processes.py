"""Real processes that fork, exit and crash while they log to an S3 server on loopback."""

import signal
import subprocess
import sys
import textwrap

import fsspec
import pytest

from tallyboard import SummaryWriter

from support.events import read_scalars
from support.stores import download

PREAMBLE = """\
import atexit, multiprocessing, os, signal, sys, threading
from tallyboard import SummaryWriter
url = sys.argv[1]
def log(*steps):
    for step in steps:
        writer.add_scalar("x", 1.0, step)
"""

# Each logs steps 0 to 2, and none ends with `close`.
ENDINGS = {
    "open_batch": """
        writer = SummaryWriter(url)
        log(0)
        logged = threading.Event()
        def work():
            with writer.batch():
                log(1, 2)
                logged.set()
                threading.Event().wait()
        threading.Thread(target=work, daemon=True).start()
        logged.wait()
    """,
    "thread_outlives_main_then_exit_handler": """
        atexit.register(log, 2)
        writer = SummaryWriter(url)
        log(0)
        def work():
            threading.main_thread().join()
            log(1)
            writer.close()
        threading.Thread(target=work).start()
    """,
    "worker_with_own_writer": """
        def work():
            global writer
            writer = SummaryWriter(url)
            log(0, 1, 2)
        worker = multiprocessing.get_context("fork").Process(target=work)
        worker.start()
        worker.join()
        os._exit(worker.exitcode)
    """,
    "children_before_and_after_close": """
        def in_child(work):
            worker = multiprocessing.get_context("fork").Process(target=work)
            worker.start()
            worker.join()
            assert worker.exitcode == 0
        writer = SummaryWriter(url)
        in_child(lambda: (log(0), writer.close()))
        writer.close()
        in_child(lambda: log(1))
        log(2)
    """,
    "child_outlives_parent": """
        writer = SummaryWriter(url)
        log(0)
        gone, alive = os.pipe()
        if os.fork() == 0:
            os.close(alive)
            log(1)
            os.read(gone, 1)
            log(2)
    """,
    "close_in_signal_handler": """
        writer = SummaryWriter(url)
        signal.signal(signal.SIGALRM, lambda *_: (writer.flush(), writer.close()))
        log(0, 1)
        signal.setitimer(signal.ITIMER_REAL, 0.002)
        writer.close()
        log(2)
    """,
}


def run(script, url):
    """Returns once the script and its children have ended."""
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c"]
    command += [PREAMBLE + textwrap.dedent(script), url]
    return subprocess.run(command, capture_output=True, text=True, timeout=200)


@pytest.fixture
def uploaded_steps(s3_url, tmp_path):
    return lambda: [step for step, _ in read_scalars(download(s3_url, tmp_path / "copy"), "x")]


@pytest.mark.parametrize("ending", ENDINGS)
def test_everything_is_uploaded_at_exit(s3_url, uploaded_steps, spools, ending):
    result = run(ENDINGS[ending], s3_url)
    assert (result.returncode, result.stderr) == (0, "")
    assert uploaded_steps() == [0, 1, 2]
    assert not any(spools.iterdir())


CRASH = """
    writer = SummaryWriter(url)
    log(0)
    writer.add_scalars("m", {"a": 1.0}, 0)
    writer.file_writer.close()
    log(1, 2)
    os.kill(os.getpid(), signal.SIGKILL)
"""


def test_the_next_writer_finishes_a_crashed_one(s3_url, uploaded_steps, spools):
    assert run(CRASH, s3_url).returncode == -signal.SIGKILL
    [spool] = spools.iterdir()
    assert (spool / "url").read_text() == f"{s3_url}\n"
    SummaryWriter(f"{s3_url}-other").close()
    assert spool.exists()
    with SummaryWriter(s3_url) as writer:
        writer.add_scalar("x", 1.0, 3)
    assert uploaded_steps() == [0, 1, 2, 3]
    assert not any(spools.iterdir())


def test_a_late_recovery_goes_before_the_resumed_run(s3_url, uploaded_steps, tmp_path):
    assert run(CRASH, s3_url).returncode == -signal.SIGKILL
    with pytest.MonkeyPatch.context() as elsewhere:
        elsewhere.setenv("TALLYBOARD_SPOOL", str(tmp_path / "another host"))
        with SummaryWriter(s3_url) as writer:
            writer.add_scalar("x", 1.0, 3)
    SummaryWriter(s3_url).close()
    assert uploaded_steps() == [0, 1, 2, 3]


def test_a_failure_at_exit_says_where_the_data_is(s3_url, spools):
    script = """
        import fsspec
        from tallyboard._log.spooling import carrier
        carrier.SHORTEST_PAUSE = 1000  # No upload may come while the bucket is being removed.
        s3 = fsspec.filesystem("s3")
        s3.mkdir("doomed")
        writer = SummaryWriter("s3://doomed/run")
        s3.rm("doomed", recursive=True)
        log(0)
    """
    result = run(script, s3_url)
    [spool] = spools.iterdir()
    assert f"The data is in {spool}" in result.stderr
    assert read_scalars(spool / "events", "x") == [(0, 1.0)]


def test_a_missing_bucket_is_an_error_and_is_not_created(moto, spools):
    with pytest.raises(FileNotFoundError, match="the bucket 'absent' of s3://absent/run"):
        SummaryWriter("s3://absent/run")
    with pytest.raises(ValueError, match="names no bucket"):
        SummaryWriter("s3://")
    assert not fsspec.filesystem("s3").exists("absent")
    assert not any(spools.iterdir())
