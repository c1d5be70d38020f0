"""Files with "tfevents" in their names that are not event files."""

import bz2
import gzip
import lzma
import shutil

import pytest

from tallyboard import TallyboardWarning, reader

from support.commands import tallyboard
from support.records import HEADER, NAME, framed, rows, scalar, write_run

LOG = framed(HEADER, scalar("x", 1))
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 99\n"
COMMANDS = [["ls"], ["check"], ["export", "out.csv"], ["rewrite", "out"]]


def assert_refused(source, reason, tmp_path):
    with pytest.raises(OSError, match=reason):
        reader.scalars(source)
    assert_commands_refuse(source, reason, tmp_path)


def assert_commands_refuse(source, reason, tmp_path):
    for command, *out in COMMANDS:
        status, _, err = tallyboard(command, source, *(tmp_path / name for name in out))
        assert (status, err.count("\n"), reason in err) == (1, 1, True), err
    assert not list(tmp_path.glob("out*"))


@pytest.mark.parametrize(
    ("data", "advice"),
    [
        (gzip.compress(LOG), "gunzip"),
        (bz2.compress(LOG), "bunzip2"),
        (lzma.compress(LOG), "unxz"),
        (POINTER, "git lfs pull"),
        (b"\n\n<!DOCTYPE html>\n<html>", "download the raw file"),
    ],
    ids=["gzip", "bzip2", "xz", "pointer", "page"],
)
def test_another_format_is_named(tmp_path, data, advice):
    (logs := tmp_path / "logs").mkdir()
    (path := logs / f"{NAME}.2").write_bytes(data)
    for source in (path, logs):
        assert_refused(source, advice, tmp_path)
    write_run(logs, scalar("x", 7))
    with pytest.warns(TallyboardWarning, match=advice) as caught:
        assert rows(reader.scalars(logs), "step") == [7]
    assert len(caught) == 1
    done = tallyboard("check", logs)
    assert (done.status, done.out.count(advice)) == (1, 1)
    done = tallyboard("rewrite", logs, tmp_path / "out")
    assert (done.status, advice in done.err, (tmp_path / "out").exists()) == (1, True, False)


@pytest.mark.parametrize(
    ("form", "advice"), [("zip", "unzip"), ("tar", "tar -xf"), ("gztar", "gzip")]
)
def test_an_archive_of_runs_is_not_read_as_one_run(tmp_path, form, advice):
    for run in "ab":
        write_run(tmp_path / "logs" / run, scalar("x", 1))
    assert_refused(
        shutil.make_archive(tmp_path / "runs", form, tmp_path / "logs"), advice, tmp_path
    )


@pytest.mark.parametrize("data", [bytes(100), b"step,loss\n1,0.5\n", framed(b"\xff")])
def test_a_source_with_no_valid_record_is_an_error(tmp_path, data):
    (path := tmp_path / NAME).write_bytes(data)
    assert_refused(path, "no valid record", tmp_path)


@pytest.mark.parametrize("size", [0, 20])
def test_a_log_that_has_just_begun_is_empty_for_the_reader_alone(tmp_path, size):
    (path := tmp_path / NAME).write_bytes(LOG[:size])
    assert rows(reader.scalars(path), "step") == []
    assert_commands_refuse(path, "no valid record", tmp_path)


@pytest.mark.parametrize("name", ["._{}", ".{}.crc", "{}.dvc", "{}:Zone.Identifier", "{}.md5"])
def test_sidecars_are_passed_over(tmp_path, name):
    write_run(tmp_path / "a", scalar("x", 1))
    (tmp_path / "__MACOSX").mkdir()
    for directory in ("a", "__MACOSX"):
        (tmp_path / directory / name.format(NAME)).write_bytes(b"[ZoneTransfer]\r\nZoneId=3\r\n")
    # A writer's `filename_suffix` can be anything.
    write_run(tmp_path / "b", scalar("x", 2), name=name.format(NAME))
    assert rows(reader.scalars(tmp_path), "run", "step") == [("a", 1), ("b", 2)]
    status, out, err = tallyboard("check", tmp_path)
    assert (status, err, out[:15], out[-12:]) == (0, "", "2 runs, 2 files", "no problems\n")
