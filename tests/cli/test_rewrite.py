"""`tallyboard rewrite`."""

import shutil
import signal
import zipfile
from functools import partial
from pathlib import Path
from signal import SIGHUP

import pytest
from tensorboard.compat.proto.event_pb2 import Event

from tallyboard import SummaryWriter, reader
from tallyboard._cli import rewrite
from tallyboard._reading import files

from support.commands import tallyboard
from support.events import event_files, read_events, read_scalars, read_values
from support.records import HEADER, NAME, event, framed, header, marker, rows, scalar, write_run

SAMPLES = Path(__file__).parents[1] / "reader" / "samples"
UNKNOWN_FIELD = b"\xf8\x07\x01"


@pytest.fixture
def copy(tmp_path):
    """Rewrites `logs`, checks that it did not change, and returns the copy's directory."""

    def contents():
        return {p: p.is_file() and p.read_bytes() for p in (tmp_path / "logs").rglob("*")}

    def copy(*options):
        shutil.rmtree(tmp_path / "copy", ignore_errors=True)
        before = contents()
        done = tallyboard("rewrite", tmp_path / "logs", tmp_path / "copy", *options)
        assert (done.status, contents()) == (0, before), done.err
        return tmp_path / "copy"

    return copy


def test_untouched_records_are_copied_as_they_are(tmp_path, copy):
    shutil.copytree(SAMPLES, tmp_path / "logs")
    explicit_zero = b"\x10\x00" + HEADER.SerializeToString()
    odd = UNKNOWN_FIELD + scalar("x", 1).SerializeToString()
    write_run(tmp_path / "logs" / "odd", odd, Event(graph_def=b"graph"), header=explicit_zero)
    copied = copy("--superseded")
    for run in ["tf1", "tf2", "flax", "odd"]:
        [source], [target] = event_files(tmp_path / "logs" / run), event_files(copied / run)
        assert target.read_bytes() == source.read_bytes()


def test_drop_keep_and_rename(tmp_path, copy):
    values = [{"tag": tag, "simple_value": 1} for tag in ["a/x", "a/y", "b", "bb", "c"]]
    together = Event(wall_time=2, step=3, summary={"value": values})
    together.summary.value[0].MergeFromString(UNKNOWN_FIELD)
    write_run(tmp_path / "logs", together.SerializeToString() + UNKNOWN_FIELD, scalar("c", 4))
    options = ["--drop=c", "--rename", "a/*", "é/*", "--rename", "b", "../b"]
    _, edited = read_events(copy(*options))
    del together.summary.value[4]
    for value, tag in zip(together.summary.value, ["é/x", "é/y", "../b", "bb"], strict=True):
        value.tag = tag
    assert edited.SerializeToString() == together.SerializeToString() + UNKNOWN_FIELD
    assert [v.tag for _, v in read_values(copy("--tags=a/*", "--drop=*y"))] == ["a/x"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["copy", "logs"]


def test_thinning_counts_the_points_that_survive_and_keeps_the_last(tmp_path, copy):
    steps = [*range(8), *range(2, 11)]
    write_run(tmp_path / "logs", *(scalar(tag, step) for step in steps for tag in "xy"))
    copied = copy("--thin", "x", "4")
    assert [step for step, _ in read_scalars(copied, "x")] == [0, 4, 8, 10]
    assert [step for step, _ in read_scalars(copied, "y")] == list(range(11))


@pytest.mark.parametrize("in_a_later_file", [False, True])
def test_thinning_keeps_the_last_point_that_a_purge_spares(tmp_path, copy, in_a_later_file):
    purge = [marker(7, 2), scalar("y", 7, time=2)]
    write_run(
        tmp_path / "logs", *(scalar("x", n) for n in range(10)), *purge * (not in_a_later_file)
    )
    if in_a_later_file:
        write_run(tmp_path / "logs", *purge, name=f"{NAME}.2", header=header(2))
    assert [step for step, _ in read_scalars(copy("--thin", "x", "4"), "x")] == [0, 4, 6]


def test_a_tag_may_get_the_name_of_one_that_goes_on_where_it_stopped(tmp_path, copy):
    write_run(tmp_path / "logs", *(scalar("old" if n < 5 else "new", n) for n in range(9)))
    found = reader.scalars(copy("--rename", "old", "new"))
    assert rows(found, "tag", "step") == [("new", n) for n in range(9)]


@pytest.mark.parametrize("options", [[], ["--superseded"]])
@pytest.mark.parametrize("renames", [["a", "b"], ["b", "a"], ["a", "c", "--rename", "b", "c"]])
@pytest.mark.parametrize(
    ("other", "reason"), [(scalar("b", 3), "step 3"), (event("b", 20, histo={}), "kinds")]
)
def test_tags_that_would_hide_each_other_get_no_common_name(
    tmp_path, other, reason, renames, options
):
    write_run(tmp_path / "logs", *(scalar("a", step) for step in range(10)), other)
    done = tallyboard(
        "rewrite", tmp_path / "logs", tmp_path / "copy", "--rename", *renames, *options
    )
    assert (done.status, "'a' and 'b'" in done.err, reason in done.err) == (1, True, True)
    assert not (tmp_path / "copy").exists()


def test_metadata_moves_to_the_first_value_that_is_kept(tmp_path, copy):
    one = {"dtype": "DT_FLOAT", "float_val": [1]}
    later = [event("x", step, tensor=one) for step in (1, 2)]
    write_run(tmp_path / "logs", event("x", 5, plugin="scalars", tensor=one), *later)
    copied = copy()
    plugins = [value.metadata.plugin_data.plugin_name for _, value in read_values(copied)]
    assert (plugins, rows(reader.scalars(copied), "step")) == (["scalars", ""], [1, 2])


def test_runs_with_the_same_names_and_times_are_joined_in_the_order_given(tmp_path):
    write_run(tmp_path / "z" / "train", *(scalar("x", step, 1) for step in range(5)))
    write_run(tmp_path / "a" / "train", *(scalar("x", step, 2) for step in range(3, 6)))
    write_run(tmp_path / "a" / "test", scalar("x", 9), marker(9))
    done = tallyboard("rewrite", tmp_path / "z", tmp_path / "a", tmp_path / "copy", "--drop=typo")
    assert done.out.endswith("values: 6 kept, 0 dropped, 3 superseded\n")
    unmatched, superseded = done.err.splitlines()
    assert unmatched == "tallyboard rewrite: warning: no tag matches 'typo'"
    assert "3 points" in superseded
    assert superseded.endswith("--superseded keeps them")
    merged = tmp_path / "copy" / "train"
    assert read_scalars(merged, "x") == [*enumerate([1] * 3 + [2] * 3)]
    assert sum(each.HasField("file_version") for each in read_events(merged)) == 1
    with SummaryWriter(merged) as writer:
        writer.add_scalar("x", 3, 6)
    assert read_scalars(merged, "x")[-1] == (6, 3)


def test_damage_is_left_out_and_mentioned_once(tmp_path):
    data = framed(HEADER, scalar("x", 1)), bytes(50), framed(scalar("x", 2))
    (source := tmp_path / NAME).write_bytes(b"".join(data) + data[2][:-1])
    done = tallyboard("rewrite", source, tmp_path / "copy")
    assert (done.status, done.err.count("skipped 50 bytes")) == (0, 1)
    assert event_files(tmp_path / "copy")[0].read_bytes() == data[0] + data[2]


def test_refusals(tmp_path):
    write_run(logs := tmp_path / "logs", scalar("x", 0))
    (tmp_path / "empty").mkdir()
    (tmp_path / "dangling").symlink_to("nowhere")
    (tmp_path / "link").symlink_to("logs")
    before = sorted(tmp_path.rglob("*"))
    for arguments, status, reason in [
        ([tmp_path / "empty"], 1, "exists already"),
        ([tmp_path / "dangling"], 1, "exists already"),
        ([tmp_path / "link" / "new"], 1, "inside the source"),
        (["memory://copy"], 1, "local directory"),
        ([tmp_path / "new", "--thin", "x", "0"], 2, "positive whole number"),
        ([tmp_path / "new", "--rename", "x*", "y"], 2, "in both names"),
    ]:
        done = tallyboard("rewrite", logs, *arguments)
        assert (done.status, reason in done.err) == (status, True), done.err
    assert sorted(tmp_path.rglob("*")) == before


def test_names_in_a_source_never_lead_outside_the_destination(tmp_path):
    with zipfile.ZipFile(archive := tmp_path / "logs.zip", "w") as entries:
        entries.writestr(f"top/../outside/{NAME}", framed(scalar("x", 0)))
    done = tallyboard("rewrite", f"zip://top::{archive}", tmp_path / "copy")
    assert (done.status, "'../outside' cannot be a directory" in done.err) == (1, True)
    assert list(tmp_path.iterdir()) == [archive]


@pytest.mark.parametrize("status", [130, 143, 129, 1])
def test_an_interrupted_copy_leaves_nothing(tmp_path, monkeypatch, request, status):
    write_run(tmp_path / "logs" / "a", scalar("x", 0))
    last = write_run(tmp_path / "logs" / "b", scalar("x", 0))
    monkeypatch.setattr(files.EventFile, "window", 20)
    after_a_run = last.unlink if status == 1 else lambda: signal.raise_signal(status - 128)
    monkeypatch.setattr(rewrite.Superseded, "add_run", lambda *_: after_a_run())
    # Under `nohup`, the tests inherit an ignored SIGHUP.
    request.addfinalizer(partial(signal.signal, SIGHUP, signal.signal(SIGHUP, signal.SIG_DFL)))
    assert tallyboard("rewrite", tmp_path / "logs", tmp_path / "copy").status == status
    assert not (tmp_path / "copy").exists()
