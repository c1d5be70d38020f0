"""What users stored with each release opens, whole. store.py made the folders beside this file."""

import json
import pickle
import pickletools
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorboardX

import tallyboard
from tallyboard import reader, tensorboardx
from tallyboard.training import Monitor, Record

from support.events import event_files, read_events, read_scalars, read_values
from support.originals import decoded
from support.processes import python
from support.releases import ROOT, Prefixed, relocated
from support.stores import CountingStore, clear_memory_store, download

FOLDERS = sorted(Path(__file__).parent.glob("format-*"))
HISTOGRAM = tallyboard.histogram([1, 2, 2, np.nan, np.inf], bins=2)


@pytest.fixture(params=FOLDERS, ids=lambda path: path.name)
def release(request, tmp_path, monkeypatch):
    copy = shutil.copytree(request.param, tmp_path / "release")
    monkeypatch.setenv("TALLYBOARD_SPOOL", str(copy / "crash" / "spools"))
    return copy


@pytest.fixture(params=["as stored", "stored again"])
def load(request, release, tmp_path, monkeypatch):
    """Loads a pickle in another working directory than it was made in."""
    monkeypatch.chdir(release)

    def load(name):
        pickled = (release / "pickles" / f"{name}.pickle").read_bytes()
        loaded = pickle.loads(relocated(pickled, ROOT, str(tmp_path)))
        return loaded if request.param == "as stored" else pickle.loads(pickle.dumps(loaded))

    yield load
    tallyboard.uninstall()
    clear_memory_store()


def test_event_files_are_read_and_resumed(release):
    with tallyboard.SummaryWriter(directory := release / "events") as writer:
        writer.add_scalar("loss", 0.5, 6)
    steps, (_, weights, note, dots, _) = zip(*read_values(directory), strict=True)
    assert steps == (1, 2, 3, 5, 6)
    assert read_scalars(directory, "loss") == [(1, 0.25), (6, 0.5)]
    assert (weights.histo.bucket_limit, weights.histo.bucket) == ([1, 2, 3, 4], [0, 1, 2, 1])
    assert note.tensor.string_val == ["héllo".encode()]
    assert decoded(dots.image.encoded_image_string)[..., 0].tolist() == [[200, 0], [0, 200]]
    assert read_scalars(directory / "m_a", "m") == [(4, 0.5)]


@pytest.mark.parametrize("folder", FOLDERS[1:], ids=lambda path: path.name)
def test_the_runs_of_a_monitor_are_read_and_resumed(folder, tmp_path):
    directory = shutil.copytree(folder / "monitor", tmp_path / "monitor")
    stored = {run: read_values(directory / run) for run in ("train", "validation")}
    for read, kind in [(reader.scalars, "simple_value"), (reader.histograms, "histo")]:
        table = read(directory)
        assert sorted(zip(table["run"], table["tag"], table["step"], strict=True)) == sorted(
            (run, value.tag, step)
            for run, values in stored.items()
            for step, value in values
            if value.HasField(kind)
        )
    with Monitor(directory) as monitor:
        monitor.on_batch_end(7, {"loss": 0.5})
    assert [step for step, _ in read_scalars(directory / "train", "loss")] == [1, 3, 6, 7]


def test_the_spool_of_a_crash_is_recovered(release):
    store = CountingStore(release / "crash" / "store")
    assert store.steps() == [0, 1]
    with tallyboard.SummaryWriter(store.url) as writer:
        writer.add_scalar("x", 1.0, 3)
    assert (store.steps(), store.steps("m", "m_a")) == ([0, 1, 2, 3], [0, 2])
    assert (store.mirror / "00002/default/metadata.tsv").read_text() == "a\nb\n"
    assert "default:00002" in (store.mirror / "projector_config.pbtxt").read_text()
    assert not any((release / "crash" / "spools").iterdir())


def test_histograms_and_records(load):
    assert load("histogram") == HISTOGRAM
    assert (load("histogram") + HISTOGRAM).bucket_counts == [0, 2, 4]
    assert (load("default-histogram") + tallyboard.histogram([0])).bucket_counts == [0, 1, 2, 1]
    assert (type(load("record")), load("record")) == (Record, ("weights", HISTOGRAM, 7, 1000.0))


@pytest.mark.parametrize(
    ("name", "kind", "tag"),
    [
        ("torch", tallyboard.SummaryWriter, "a b"),
        ("tensorboardx", tensorboardx.SummaryWriter, "a_b"),
        ("subclass", Prefixed, "my/a b"),
        ("installed", tensorboardX.SummaryWriter, "a_b"),
    ],
)
@pytest.mark.parametrize("installed", [False, True])
def test_a_writer_goes_on_in_its_directory_and_does_not_purge(
    load, tmp_path, name, kind, tag, installed
):
    if installed:
        tallyboard.install()
    load(name).close()
    assert not (tmp_path / "run").exists()
    with load(name) as writer:
        assert isinstance(writer, kind)
        writer.add_scalar("a b", 0.5, 9)
        assert type(writer.file_writer).__module__.startswith("tallyboard")
    assert read_scalars(tmp_path / "run", tag) == [(9, 0.5)]
    assert not any(event.HasField("session_log") for event in read_events(tmp_path / "run"))
    assert (event_files(tmp_path / "run")[0].suffix == ".own") == (name == "torch")


def test_a_writer_keeps_its_attributes(load):
    assert load("tensorboardx").scalar_dict == {"run/m/a": [[1000.0, 4, 0.5]]}
    assert (load("torch").log_dir, load("url").flush_secs) == ("run", 30)


def test_a_writer_without_a_disk(load, tmp_path):
    with load("no-disk") as writer:
        writer.add_scalar("x", 0.5, 9)
    assert not list(tmp_path.rglob("run"))


def test_a_writer_with_a_url(load, tmp_path):
    with load("url") as writer:
        writer.add_scalar("x", 0.5, 9)
    assert read_scalars(download("memory://bucket/stored", tmp_path / "copy"), "x") == [(9, 0.5)]


def test_the_writers_of_a_storage(load, tmp_path):
    for name in ("tensorboard-writer", "json-writer"):
        writer = load(name)
        writer.write([Record("x", 0.5, 9, 1000.0)])
        writer.close()
    assert read_scalars(tmp_path / "run", "x") == [(9, 0.5)]
    assert json.loads((tmp_path / "run" / "metrics.json").read_text())["value"] == 0.5


@pytest.mark.parametrize("name", sorted(p.stem for p in FOLDERS[0].glob("pickles/*")))
def test_todays_pickles_name_nothing_private(load, name):
    operations = pickletools.genops(pickle.dumps(load(name), protocol=2))
    names = [text for opcode, text, _ in operations if opcode.name == "GLOBAL"]
    assert not [text for text in names if re.match(r"tallyboard.*[. ]_", text)]


def test_a_pickle_from_a_later_release_says_so(tmp_path):
    pickled = pickle.dumps(tallyboard.SummaryWriter(tmp_path), protocol=0)
    later, count = re.subn(rb"(Vversion\np\d+\nI)2", rb"\g<1>3", pickled)
    assert count == 1
    with pytest.raises(ValueError, match="later release"):
        pickle.loads(later).add_scalar("x", 1.0)


def test_an_old_pickle_loads_before_tallyboard_is_imported(release):
    code = """if True:
        import pickle, sys
        sys.modules["torch"] = None  # tensorboardX does without, and starts seconds sooner.
        print(type(pickle.load(open(sys.argv[1], "rb"))).__name__)
    """
    done = python("-c", code, release / "pickles" / "installed.pickle")
    assert done.stdout == "SummaryWriter\n", done.stderr
