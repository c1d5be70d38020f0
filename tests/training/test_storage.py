"""EventStorage and its writers."""

import io
import json
import math
import subprocess
import sys
import threading
import weakref

import numpy as np
import pytest
import torch
from PIL import Image

import tallyboard
from tallyboard import TallyboardWarning
from tallyboard.training import EventStorage, JsonWriter, TensorboardWriter, get_event_storage

from support.events import event_files, read_scalars, read_values


class Collector:
    def __init__(self):
        self.records, self.closes = [], 0

    def write(self, records):
        assert not self.closes
        self.records += records

    def close(self):
        self.closes += 1

    def seen(self):
        return [(record.name, record.step) for record in self.records]


def test_every_writer_gets_each_value_once():
    writers = Collector(), Collector()
    with EventStorage(7, writers) as storage:
        storage.put_scalar("a", torch.tensor(1.5, requires_grad=True))
        storage.step()
        storage.put_scalars(b=2, self=np.float32(3))
        storage.write()
        storage.write()
        storage.put_scalar("rest", 4)
    storage.close()
    for writer in writers:
        assert writer.seen() == [("a", 7), ("b", 8), ("self", 8), ("rest", 8)]
        assert [record.value for record in writer.records] == [1.5, 2, 3, 4]
        assert writer.closes == 1
    with pytest.raises(RuntimeError, match=r"'late'.*closed"):
        storage.put_scalar("late", 1)


def test_an_exception_still_writes_the_rest():
    writer = Collector()
    storage = EventStorage(writers=[writer])
    storage.put_scalar("a", 1)
    with pytest.raises(KeyError), storage:
        raise KeyError
    assert (writer.seen(), writer.closes) == ([("a", 0)], 1)


def test_the_current_storage_is_the_innermost_on_every_thread():
    found = []
    with EventStorage() as outer:
        with EventStorage() as inner:
            thread = threading.Thread(target=lambda: found.append(get_event_storage()))
            thread.start()
            thread.join()
        found.append(get_event_storage())
    assert found == [inner, outer]
    with pytest.raises(RuntimeError, match="no event storage"):
        get_event_storage()


def test_a_put_keeps_no_tensor():
    storage, tensor = EventStorage(), torch.rand(3, 20, 20)
    original, alive = tensor.clone(), weakref.ref(tensor.untyped_storage())
    storage.put_histogram("histogram", tensor)
    storage.put_image("image", tensor)
    tensor.zero_()
    del tensor
    assert alive() is None
    histogram, image = (record.value for record in storage.pending)
    assert histogram.bucket_counts == torch.histc(original, 1000).tolist()
    assert histogram.num == 1200
    assert np.array_equal(image, original)


def test_clearing_removes_one_kind():
    storage = EventStorage()
    storage.put_scalar("scalar", 1)
    storage.put_image("image", np.zeros((2, 2)))
    storage.put_histogram("histogram", tallyboard.histogram([1, 2]))
    storage.clear_images()
    assert [record.name for record in storage.pending] == ["scalar", "histogram"]
    storage.clear_histograms()
    assert [record.name for record in storage.pending] == ["scalar"]


@pytest.mark.parametrize(
    ("method", "value", "size"),
    [
        ("put_image", np.zeros((3, 64, 64), np.uint8), 3 * 64 * 64),
        ("put_histogram", np.arange(10.0), 16_000),
        ("put_scalar", 1.0, 200),
    ],
)
def test_pending_data_is_bounded_and_none_is_lost(method, value, size):
    writer = Collector()
    with EventStorage(writers=[writer], max_pending_bytes=50_000) as storage:
        for _ in range(600):
            getattr(storage, method)("x", value)
            storage.step()
            assert len(storage.pending) * size <= 50_000
    assert writer.seen() == [("x", step) for step in range(600)]


def test_threads_lose_nothing():
    writer = Collector()
    with EventStorage(writers=[writer], max_pending_bytes=5000) as storage:

        def work(name):
            for value in range(2000):
                storage.put_scalar(name, value)

        threads = [threading.Thread(target=work, args=name) for name in "abcd"]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    for name in "abcd":
        assert [r.value for r in writer.records if r.name == name] == list(range(2000))


def test_values_with_no_writer_are_not_dropped_silently():
    with pytest.warns(TallyboardWarning, match="no writers"), EventStorage() as storage:
        storage.put_scalar("a", 1)


def test_a_failing_writer_does_not_starve_the_others():
    class Full(Collector):
        def write(self, records):
            raise OSError("full")

    writers = Full(), Collector()
    with pytest.raises(OSError, match="full"), EventStorage(writers=writers) as storage:
        storage.put_scalar("a", 1)
    assert writers[1].seen() == [("a", 0)]
    assert [writer.closes for writer in writers] == [1, 1]


@pytest.mark.parametrize(
    ("put", "error"),
    [
        (lambda s: s.put_scalar("bad", None), NotImplementedError),
        (lambda s: s.put_scalars(fine=1, bad=torch.ones(2)), AssertionError),
        (lambda s: s.put_scalar("bad\ud800", 1), ValueError),
        (lambda s: s.put_histogram("bad", torch.ones(0)), ValueError),
        (lambda s: s.put_histogram("bad", torch.ones(2), bins=0), ValueError),
        (lambda s: s.put_image("bad", torch.ones(5, 4, 3)), ValueError),
        (lambda s: s.put_image("bad", np.array([["a"]])), TypeError),
    ],
)
def test_bad_input_names_its_tag_and_spoils_nothing(put, error):
    storage = EventStorage()
    storage.put_scalar("earlier", 1)
    with pytest.raises(error, match="'bad"):
        put(storage)
    assert [record.name for record in storage.pending] == ["earlier"]


def test_tensorboard_writer(tmp_path):
    pixels = torch.randint(256, (3, 4, 5), dtype=torch.uint8)
    writer = TensorboardWriter(tmp_path, 5, filename_suffix=".mine")
    with EventStorage(3, [writer]) as storage:
        storage.put_scalar("loss", 0.5)
        storage.put_histogram("weights", torch.arange(6.0).reshape(2, 3), bins=2)
        storage.put_image("image", pixels)
        storage.write()
        (step, loss), (_, weights), (_, image) = read_values(tmp_path)
    assert (step, loss.simple_value) == (3, 0.5)
    assert (weights.histo.num, weights.histo.sum, weights.histo.bucket) == (6, 15, [0, 3, 3])
    decoded = Image.open(io.BytesIO(image.image.encoded_image_string))
    assert np.array_equal(decoded, pixels.permute(1, 2, 0))
    assert [path.suffix for path in event_files(tmp_path)] == [".mine"]


def strict_json(line):
    return json.loads(line, parse_constant=lambda word: pytest.fail(f"{word} is not JSON"))


def test_json_lines_are_valid_whatever_the_values(tmp_path):
    path, name = tmp_path / "new" / "metrics.json", 'a "name"\n\u2028é'
    with EventStorage(2, [JsonWriter(path)]) as storage:
        storage.put_scalars(nan=math.nan, inf=-math.inf, **{name: 0.1})
        storage.put_histogram("huge", np.array([1e200, 3e200, math.nan]), bins=2)
        storage.put_image("image", np.zeros((4, 5)))
    lines = [strict_json(line) for line in path.read_text().splitlines()]
    values = {line["name"]: line["value"] for line in lines}
    assert {line["step"] for line in lines} == {2}
    assert (values["nan"], values["inf"], values[name]) == ("NaN", "-Infinity", 0.1)
    huge = values["huge"]
    assert (huge["bucket_counts"], huge["nan_count"]) == ([1, 1], 1)
    assert huge["sum_squares"] == "Infinity"
    assert values["image"] == {"shape": [1, 4, 5]}


def test_json_writer_appends_after_a_torn_line(tmp_path):
    path = tmp_path / "metrics.json"
    path.write_text('{"name": "whole"}\n{"name": "to')
    with EventStorage(writers=[JsonWriter(path)]) as storage:
        storage.put_scalar("next", 1)
    whole, _, following = path.read_text().splitlines()
    assert [strict_json(line)["name"] for line in (whole, following)] == ["whole", "next"]


def test_json_writer_refuses_a_url():
    with pytest.raises(ValueError, match="local file"):
        JsonWriter("memory://bucket/metrics.json")


def test_torch_is_not_needed(tmp_path):
    script = """
import sys
sys.modules["torch"] = None
from tallyboard.training import Monitor, get_event_storage
with Monitor(sys.argv[1]) as monitor:
    get_event_storage().put_histogram("values", [1, 2])
    monitor.on_batch_end(0, {"loss": 2.0})
"""
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
    assert read_scalars(tmp_path / "train", "loss") == [(0, 2.0)]
    assert read_values(tmp_path / "train")[0][1].histo.num == 2
