"""Every encoding of a value, from other producers and by hand."""

import math
import os
import struct
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.types_pb2 import DataType
from tensorboard.plugins.histogram.summary_v2 import histogram_pb
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData
from tensorboard.summary import Writer

from tallyboard import TallyboardWarning, reader

from support.commands import tallyboard
from support.events import run_directories
from support.records import assert_agrees_with_protobuf, event, rows, scalar, write_run

SAMPLES = Path(__file__).with_name("samples")
FOLDER = os.environ.get("TALLYBOARD_EVENT_FILES")


def tensor(dtype, shape=(), **fields):
    return {"dtype": dtype, "tensor_shape": {"dim": [{"size": n} for n in shape]}, **fields}


@pytest.mark.skipif(not FOLDER, reason="TALLYBOARD_EVENT_FILES names no folder of runs")
def test_a_folder_of_real_files(tmp_path):
    runs = run_directories(FOLDER)
    assert tallyboard("rewrite", FOLDER, tmp_path / "copy", "--superseded").status == 0
    counts = [assert_agrees_with_protobuf(Path(FOLDER, run)) for run in runs]
    assert counts == [assert_agrees_with_protobuf(tmp_path / "copy" / run) for run in runs]
    assert sum(counts)


@pytest.mark.parametrize(("producer", "points"), [("tf2", 16), ("tf1", 15), ("flax", 6)])
def test_files_of_tensorflow_and_flax(producer, points):
    assert assert_agrees_with_protobuf(SAMPLES / producer) == points


def test_what_tensorflow_was_given():
    spread, constant, empty = reader.histograms(SAMPLES / "tf2")["value"]
    assert (spread.edges.tolist(), spread.counts.tolist()) == ([0, 3, 6, 9], [3, 3, 4])
    assert (constant.min, constant.max, constant.num, empty.num) == (2, 2, 2, 0)
    assert math.isnan(spread.mean)
    assert rows(reader.texts(SAMPLES / "tf2"), "value") == ["héllo", *"abcd"]
    assert rows(reader.hparams(SAMPLES / "tf2"), "value") == [0.5, "adam", True]
    with pytest.warns(TallyboardWarning, match="1 point that a restart superseded"):
        assert rows(reader.scalars(SAMPLES / "tf1"), "step") == [0, 1]


def test_tensorboards_own_writer(tmp_path):
    (writer := Writer(str(tmp_path / "a"))).add_scalar("loss", 0.5, 1)
    writer.close()
    summaries = [histogram_pb("h", data, buckets=4) for data in ([1, 2, 9], [5], [])]
    write_run(tmp_path / "b", *(Event(summary=summary) for summary in summaries))
    assert [assert_agrees_with_protobuf(tmp_path / run) for run in "ab"] == [1, 3]


@pytest.mark.parametrize(
    ("dtype", "kind", "field", "number"),
    [
        ("DT_FLOAT", np.float32, "float_val", -1.5),
        ("DT_DOUBLE", np.float64, "double_val", 0.1),
        ("DT_HALF", np.float16, "half_val", -1.5),
        ("DT_BFLOAT16", ml_dtypes.bfloat16, "half_val", -1.5),
        ("DT_BOOL", np.bool_, "bool_val", True),
        ("DT_INT8", np.int8, "int_val", -100),
        ("DT_UINT8", np.uint8, "int_val", 200),
        ("DT_INT16", np.int16, "int_val", -30_000),
        ("DT_UINT16", np.uint16, "int_val", 60_000),
        ("DT_INT32", np.int32, "int_val", -(2**31)),
        ("DT_UINT32", np.uint32, "uint32_val", 2**32 - 1),
        ("DT_INT64", np.int64, "int64_val", -(2**53)),
        ("DT_UINT64", np.uint64, "uint64_val", 2**63),
    ],
)
def test_a_scalar_of_any_type(tmp_path, dtype, kind, field, number):
    array = np.array(number, kind)
    listed = array.view(np.uint16).item() if field == "half_val" else number
    forms = [
        {"dtype": DataType.Value(dtype), field: [listed]},
        tensor(dtype, [1], tensor_content=array.tobytes()),
        tensor(dtype),
    ]
    write_run(tmp_path, *(event("x", plugin="scalars", tensor=form) for form in forms))
    assert rows(reader.scalars(tmp_path), "value") == [number, number, 0]


def test_the_first_metadata_decides_the_kind(tmp_path):
    one = tensor("DT_FLOAT", float_val=[1])
    classed = {"plugin_data": {"plugin_name": "mine"}, "data_class": "DATA_CLASS_SCALAR"}
    overruled = {"plugin_data": {"plugin_name": "scalars"}, "data_class": "DATA_CLASS_TENSOR"}
    write_run(
        tmp_path,
        event("first", plugin="scalars", tensor=one),
        event("other", plugin="pr_curves", tensor=one),
        event("other", plugin="scalars", tensor=one),
        event("classed", metadata=classed, tensor=one),
        event("overruled", metadata=overruled, tensor=one),
        event("", node_name="old", plugin="scalars", tensor=one),
        scalar("legacy", 0),
    )
    later = [event(tag, 1, tensor=one) for tag in ["first", "legacy", "unknown"]]
    write_run(tmp_path, *later, name="events.out.tfevents.2")
    assert rows(reader.scalars(tmp_path), "tag") == [
        "first",
        "classed",
        "old",
        "legacy",
        "first",
        "legacy",
    ]


def test_fields_in_any_order_with_unknown_ones_and_unpacked_numbers(tmp_path):
    def nested(key, *parts):
        return bytes([key, len(body := b"".join(parts))]) + body

    def double(key, number):
        return bytes([key]) + struct.pack("<d", number)

    unknown = b"\xf8\x07\x01"
    number = nested(0x0A, b"\x15" + struct.pack("<f", 2.5), unknown, nested(0x0A, b"x"))
    buckets = [double(0x39, 2), double(0x31, 1), double(0x19, 2), double(0x11, 1)]
    histogram = nested(0x0A, nested(0x2A, *buckets), nested(0x0A, b"h"))
    data = nested(0x2A, number, unknown) + b"\x10\x00\x10\x07" + unknown + nested(0x2A, histogram)
    write_run(tmp_path, b"", data)
    assert assert_agrees_with_protobuf(tmp_path) == 2
    assert rows(reader.scalars(tmp_path), "step", "wall_time", "value") == [(7, 0, 2.5)]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"bucket": [0.5, 1.5]}, [[0, 1, 0.5], [1, 2, 1.5]]),
        ({"max": math.inf}, [[0, 1, 1], [1, math.inf, 1]]),
        ({"num": 0}, [[0, 1, 1], [1, 2, 1]]),
        ({"bucket_limit": [math.nan, 2]}, [[0, math.nan, 1], [math.nan, 2, 1]]),
        ({"bucket_limit": [], "bucket": []}, np.empty((0, 3))),
    ],
)
def test_a_record_that_cannot_be_a_histogram_gives_its_buckets(tmp_path, changes, expected):
    histo = {"min": 0, "max": 2, "num": 2, "bucket_limit": [1, math.nan], "bucket": [1, 1]}
    write_run(tmp_path, event("h", histo=histo), event("h", histo=histo | changes))
    usual, unusual = reader.histograms(tmp_path)["value"]
    assert usual.edges.tolist() == [0, 1, 2]
    np.testing.assert_array_equal(unusual, np.array(expected, float), strict=True)


def test_the_last_value_fills_a_shape(tmp_path):
    filled = tensor("DT_STRING", [3], string_val=[b"a", b"\xff"])
    write_run(tmp_path, event("t", plugin="text", tensor=filled))
    assert rows(reader.texts(tmp_path), "value") == ["a", "\ufffd", "\ufffd"]


@pytest.mark.parametrize("data", [[], [b"a"], [bytes(1000)]])
@pytest.mark.parametrize("size", [60, 2000])
def test_a_shape_cannot_multiply_a_small_record(tmp_path, size, data):
    hollow = tensor("DT_STRING", [size], string_val=data)
    write_run(tmp_path, *[event("t", plugin="text", tensor=hollow)] * 3)
    with pytest.warns(TallyboardWarning, match="'t': skipped 3 values.*shape"):
        assert rows(reader.texts(tmp_path), "value") == []
    assert tallyboard("check", tmp_path).status == 1


def test_nested_hyperparameters(tmp_path):
    data = HParamsPluginData()
    data.session_start_info.hparams["a"].struct_value.update({"b": [1, None, "c"]})
    plugin = {"plugin_name": "hparams", "content": data.SerializeToString()}
    write_run(tmp_path, event("_hparams_/session_start_info", metadata={"plugin_data": plugin}))
    assert rows(reader.hparams(tmp_path), "value") == [{"b": [1, None, "c"]}]


@pytest.mark.parametrize("shape", [[2**40, 3], [2**62, 2**62, 3], [-1, 3], [10**6, 3]])
@pytest.mark.parametrize(
    ("plugin", "read", "data"),
    [
        ("scalars", reader.scalars, {"dtype": "DT_FLOAT", "float_val": [1]}),
        ("histograms", reader.histograms, {"dtype": "DT_DOUBLE", "tensor_content": bytes(24)}),
        ("histograms", reader.histograms, {"dtype": "DT_DOUBLE"}),
        ("text", reader.texts, {"dtype": "DT_STRING", "string_val": [b"a"]}),
        ("images", reader.images, {"dtype": "DT_STRING"}),
    ],
)
def test_a_huge_shape_is_refused(tmp_path, shape, plugin, read, data):
    write_run(tmp_path, *[event("x", plugin=plugin, tensor=tensor(shape=shape, **data))] * 2)
    with pytest.warns(TallyboardWarning, match="'x': skipped 2 values.*shape") as caught:
        assert rows(read(tmp_path), "tag") == []
    assert len(caught) == 1
