"""Whatever a log holds and however little memory is left, the process lives and is told why."""

import shutil
import sys
import warnings

import numpy as np
import pytest
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData

from tallyboard import reader

from support.commands import tallyboard
from support.processes import fork, isolated, isolated_with, join
from support.records import NAME, event, framed, header, marker, scalar, write_run
from support.scarcity import memory_cap

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
MB = 1 << 20
# Each log needs several times this, which is twice the memory that the extension holds in reserve.
LARGE = 8 * MB
MANY = 30_000


def strings(plugin, *items):
    shape = {"dim": [{"size": len(items)}]}
    tensor = {"dtype": "DT_STRING", "tensor_shape": shape, "string_val": items}
    return [event("x", plugin=plugin, tensor=tensor)]


def hparams(**values):
    experiment = HParamsPluginData(experiment={"hparam_infos": [{"name": n} for n in values]})
    session = HParamsPluginData()
    session.session_start_info.hparams["all"].struct_value.update(values)
    contents = experiment.SerializeToString(), session.SerializeToString()
    plugins = [{"plugin_name": "hparams", "content": content} for content in contents]
    return [event("x", metadata={"plugin_data": plugin}) for plugin in plugins]


def histogram(size):
    return {
        "max": size,
        "num": size,
        "bucket_limit": np.arange(size) + 1.0,
        "bucket": np.ones(size),
    }


def one_event_of(values):
    return [Event(summary={"value": values})]


# The reader's function for each log, and the log's events.
LOGS = {
    "a long text": ("texts", lambda: strings("text", b"a" * LARGE)),
    "a long text that is not UTF-8": ("texts", lambda: strings("text", b"\xff" * LARGE)),
    "many texts in a value": ("texts", lambda: strings("text", *[b"ab"] * 10 * MANY)),
    "a large image": ("images", lambda: [event("x", image={"encoded_image_string": bytes(LARGE)})]),
    "a large histogram": ("histograms", lambda: [event("x", histo=histogram(LARGE // 16))]),
    "many histograms": ("histograms", lambda: [event("x", histo=histogram(3))] * MANY),
    "a long hyperparameter": ("hparams", lambda: hparams(long="a" * LARGE)),
    "many hyperparameters": ("hparams", lambda: hparams(**{f"{n}": {} for n in range(MANY)})),
    "a long tag": ("scalars", lambda: [scalar("a" * LARGE, 0)]),
    "many tags in an event": (
        "scalars",
        lambda: one_event_of([{"tag": f"{n}", "simple_value": 1} for n in range(MANY)]),
    ),
    "many restarts": (
        "scalars",
        lambda: [e for n in range(MANY) for e in (header(n), marker(n, n), scalar("x", n, time=n))],
    ),
}


def read(function, logs, out, room):
    with warnings.catch_warnings(action="ignore"), memory_cap(room):
        try:
            getattr(reader, function)(logs)
        except MemoryError:
            return False
    return True


def command(name, logs, out, room):
    arguments = {
        "export": [out.with_suffix(".csv"), "--wide"],
        "parquet": [out.with_suffix(".parquet")],
        "rewrite": [out, "--rename", "*", "new/*"],
    }
    with memory_cap(room):
        try:
            status, _, err = tallyboard(
                name.replace("parquet", "export"), logs, *arguments.get(name, [])
            )
        except MemoryError:  # From this test's own copy of the output.
            return False
    assert status == 0 or (status, err.count("\n"), "out of memory" in err) == (1, 1, True), err
    assert status == 0 or not list(out.parent.glob(f"{out.name}*"))
    return status == 0


def attempt(work, name, logs, out, room):
    if work(name, logs, out, room):
        out.with_name("succeeded").touch()


def write_log(directory, name):
    write_run(directory, *LOGS[name][1]())


# One large allocation, many small ones in the core, and many Python objects.
QUICK = ("a long text", "many histograms", "many hyperparameters")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in QUICK else pytest.mark.slow) for name in LOGS]
)
@isolated
def test_no_limit_aborts_the_reader_or_a_command(tmp_path, name):
    # In a child, because memory that this process had freed would not count against a limit.
    join(fork(write_log, logs := tmp_path / "logs", name))
    works = [(read, LOGS[name][0]), *((command, c) for c in ("ls", "check", "export", "rewrite"))]
    for work, argument in works:
        (scratch := tmp_path / argument).mkdir()
        room = MB
        while not (scratch / "succeeded").exists():
            assert room < 1000 * MB
            join(fork(attempt, work, argument, logs, scratch / "out", room))
            room = room * 3 // 2 + MB
        assert work is command or room > 3 * MB, "no limit was too low"
        shutil.rmtree(scratch)


@isolated_with("pyarrow.parquet", "pyarrow.pandas_compat", "pyarrow.vendored.version", "pandas")
def test_no_limit_aborts_an_export_to_parquet(tmp_path):
    write_run(logs := tmp_path / "logs", *(scalar("x", step) for step in range(MANY)))
    for room in range(MB, 1500 * MB, 4 * MB):
        join(fork(attempt, command, "parquet", logs, tmp_path / "out", room))
        if (tmp_path / "succeeded").exists():
            return
    pytest.fail("no limit was high enough")


@isolated
def test_check_and_ls_hold_a_large_record_only_once(tmp_path):
    join(fork(write_log, tmp_path, "a long text"))
    for name in ("check", "ls"):
        with memory_cap(LARGE * 3 // 2):
            assert tallyboard(name, tmp_path).status == 0


@isolated
def test_streaming_commands_need_no_memory_for_points(tmp_path):
    def write():
        for worker in range(3):
            # Two workers, and then a restart. Their 600,000 points would take 17 MB as columns.
            start = 10 + 100 * (worker == 2)
            steps = (framed(scalar("x", n, worker, start + n)) * 10_000 for n in range(20))
            with write_run(tmp_path / "logs", name=f"{NAME}.{worker}", header=header(start)).open(
                "ab"
            ) as file:
                file.writelines(steps)

    join(fork(write))
    for arguments in [["ls"], ["check"], ["rewrite", tmp_path / "copy", "--thin", "x", "2"]]:
        with memory_cap(6 * MB):
            done = tallyboard(arguments[0], tmp_path / "logs", *arguments[1:])
        assert (done.status, "400,000 points" in done.out + done.err) == (0, True), done.err
