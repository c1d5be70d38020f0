"""The rows that a Monitor stores, read back with `reader.layers`."""

import json
import math
import struct
import zlib
from pathlib import Path
from random import Random

import numpy as np
import pandas as pd
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.compat.proto.summary_pb2 import Summary
from torch import nn

import tallyboard
from tallyboard import TallyboardWarning, reader
from tallyboard._snapshot import stored
from tallyboard._snapshot.rows import FORMAT_LOSSES
from tallyboard.training import Monitor

from support import commands
from support.events import read_values
from support.server import tensorboard, wait_for
from support.watching import lost_shares

KEYS = ["run", "step", "kind", "name", "call"]


def train(directory, steps=range(5), micro_batches=1, **options):
    """Returns the last step's tensors, by kind and name."""
    model = nn.Sequential(nn.Linear(6, 20), nn.ReLU(), nn.Linear(20, 2))
    model[0].bias.data[:5] = -100
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with Monitor(directory, model, optimizer, **{"distribution_interval": 2, **options}) as monitor:
        for step in steps:
            inputs, before = torch.randn(32, 6), model[0].weight.detach().clone()
            tensors = {("activations", str(n)): model[: n + 1](inputs).detach() for n in range(3)}
            monitor.on_batch_end(step, {}, train=False)  # Those calls were no training.
            optimizer.zero_grad()
            for index in range(1, micro_batches + 1):
                monitor.on_batch_start(step)
                (loss := model(inputs).square().mean()).backward()
                if index == micro_batches:
                    optimizer.step()
                monitor.on_batch_end(step, {"loss": loss})
    parameters = dict(model.named_parameters())
    tensors |= {("gradients", name): p.grad for name, p in reversed(parameters.items())}
    tensors |= {("weights", name): p.detach() for name, p in parameters.items()}
    return tensors, (model[0].weight - before).norm().item() / model[0].weight.norm().item()


def test_each_measure_is_that_of_the_tensor(tmp_path):
    tensors, update_ratio = train(tmp_path)
    frame = pd.DataFrame(reader.layers(tmp_path))
    assert list(frame.columns) == [*KEYS, *stored.MEASURES]
    assert (set(frame.run), set(frame.call), list(frame.step.unique())) == (
        {"train"},
        {1},
        [0, 2, 4],
    )
    last = frame[frame.step == 4].set_index(["kind", "name"])
    assert list(last.index) == list(tensors)
    for key, tensor in tensors.items():
        wide = tensor.double()
        expected = {
            "count": wide.numel(),
            "nan_count": 0,
            "inf_count": 0,
            "min": wide.min(),
            "max": wide.max(),
            "mean": wide.mean(),
            "std": wide.std(correction=0),
            "rms": wide.square().mean().sqrt(),
            "norm": wide.norm(),
            "zero_share": (wide == 0).double().mean(),
            **dict(zip(FORMAT_LOSSES, lost_shares(tensor), strict=True)),
        }
        for measure, value in expected.items():
            assert last.loc[key, measure] == pytest.approx(float(value), rel=1e-9), (key, measure)
    peaks, channels = tensors["activations", "1"].amax(0).sort(descending=True)
    relu = last.loc["activations", "1"]
    assert (relu.dead_share, relu.outlier_channel) == (0.25, channels[0])
    assert relu.outlier_ratio == pytest.approx((peaks[0] / peaks[2]).item())
    assert last.update_ratio["weights", "0.weight"] == pytest.approx(update_ratio, rel=1e-5)
    assert last.update_ratio["gradients"].isna().all()


@pytest.mark.parametrize("micro_batches", [1, 3])
def test_a_step_is_one_compact_record(tmp_path, micro_batches):
    tensors, _ = train(tmp_path, micro_batches=micro_batches)
    records = [(s, v) for s, v in read_values(tmp_path / "train") if v.tag == stored.TAG]
    assert [step for step, _ in records] == [0, 2, 4]
    assert max(value.ByteSize() for _, value in records) < 120 * len(tensors)
    columns = reader.layers(tmp_path)
    assert list(zip(columns["kind"], columns["name"], strict=True)) == [*tensors] * 3
    assert np.isfinite(columns["update_ratio"][columns["kind"] == "weights"]).all()


def test_later_calls_validation_and_values_that_are_not_finite(tmp_path):
    relu = nn.ReLU()
    model = nn.Sequential(relu, nn.Threshold(5, -math.inf), relu)
    options = {"distribution_interval": 1, "calls_per_layer": 2, "skip": ["overview"]}
    with pytest.warns(TallyboardWarning), Monitor(tmp_path, model, **options) as monitor:  # noqa: PT031
        for train_mode in (True, False):
            monitor.on_batch_start(3, train_mode)
            model(torch.tensor([1.0, 7.0]))
            monitor.on_batch_end(3, {}, train_mode)
    frame = pd.DataFrame(reader.layers(tmp_path))
    rows = [("0", 1, 0, 7), ("1", 1, 1, 7), ("0", 2, 0, 7)]
    found = frame[["run", "name", "call", "inf_count", "max"]].itertuples(index=False)
    assert list(found) == [(run, *row) for run in ("train", "validation") for row in rows]
    assert frame.zero_share.isna().all()
    assert len(reader.layers(tmp_path, runs="valid*")["run"]) == 3


def test_a_run_without_snapshots_has_empty_columns(tmp_path):
    train(tmp_path, distribution_interval=None)
    columns = reader.layers(tmp_path)
    assert list(columns) == [*KEYS, *stored.MEASURES]
    assert {len(column) for column in columns.values()} == {0}


def test_a_resumed_run_supersedes_snapshots(tmp_path):
    train(tmp_path)
    train(tmp_path, range(3, 5), purge_step=3)
    with pytest.warns(TallyboardWarning, match="superseded=True"):
        assert list(pd.unique(reader.layers(tmp_path)["step"])) == [0, 2, 3, 4]
    assert (reader.layers(tmp_path, superseded=True)["step"] == 4).sum() == 2 * 11


def test_rewrite_keeps_them(tmp_path):
    train(tmp_path / "old")
    done = commands.tallyboard("rewrite", tmp_path / "old", tmp_path / "new", "--tags", "loss")
    assert done.status == 0
    np.testing.assert_equal(reader.layers(tmp_path / "new"), reader.layers(tmp_path / "old"))


@pytest.mark.parametrize("load_fast", [False, True])
def test_tensorboard_ignores_them(tmp_path, load_fast):
    train(tmp_path, summary_interval=2)
    with tensorboard(tmp_path, load_fast) as board:
        points = wait_for(lambda: board.scalars("loss", "train"), lambda found: len(found) == 3)
        assert [step for step, _ in points] == [0, 2, 4]
        for dashboard in ("scalars", "histograms", "text", "images"):
            assert "_tallyboard" not in json.dumps(board.get(f"plugin/{dashboard}/tags"))
    tags = EventAccumulator(str(tmp_path / "train")).Reload().Tags()
    assert stored.TAG not in tags["scalars"] + tags["histograms"] + tags["images"]


def record(header, numbers=(), version=1):
    text = json.dumps(header).encode()
    body = struct.pack(f"<I{len(text)}s{len(numbers)}d", len(text), text, *numbers)
    return struct.pack("<I", version) + zlib.compress(body)


def write_records(directory, contents):
    with tallyboard.SummaryWriter(directory) as writer:
        for step, content in enumerate(contents):
            value = {
                "tag": stored.TAG,
                "metadata": {"plugin_data": {"plugin_name": stored.PLUGIN}},
                "tensor": {"dtype": "DT_STRING", "string_val": [content]},
            }
            writer.file_writer.add_summary(Summary(value=[value]), step)


HEADER = {"kinds": ["weights"], "names": ["é"], "calls": [1], "measures": ["unheard_of", "max"]}
GOOD = record(HEADER, [9, 0.5])


def test_the_documented_layout_is_read_and_measures_go_by_name(tmp_path):
    write_records(tmp_path, [GOOD])
    [row] = pd.DataFrame(reader.layers(tmp_path)).dropna(axis=1).to_dict("records")
    assert row == {"run": ".", "step": 0, "kind": "weights", "name": "é", "call": 1, "max": 0.5}


def test_the_stored_sample_of_version_1_is_read():
    frame = pd.DataFrame(reader.layers(Path(__file__).parents[1] / "releases" / "snapshots-1"))
    weight = frame.set_index(["kind", "name"]).loc["weights", "weight"]
    assert (weight["count"], weight["min"], weight["max"], weight.zero_share) == (2, 0, 3, 0.5)
    assert list(frame.kind) == ["activations", "gradients", "weights"]


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        (record(HEADER, [9, 0.5], version=2), "version 2, which needs a later tallyboard"),
        (b"", "damaged"),
        (GOOD[:-5], "damaged"),
        (record(HEADER, [9]), "damaged"),
        (record([HEADER]), "damaged"),
        (record({**HEADER, "names": []}, [9, 0.5]), "damaged"),
        (record({**HEADER, "names": [[1]]}, [9, 0.5]), "damaged"),
        (record({**HEADER, "calls": [10**30]}, [9, 0.5]), "damaged"),
        (record({"kinds": []}), "damaged"),
        (b"\1\0\0\0" + zlib.compress(struct.pack("<I", 10**5) + b"[" * 10**5), "damaged"),
    ],
    ids=range(10),
)
def test_a_record_that_cannot_be_read_gets_a_warning(tmp_path, bad, words):
    write_records(tmp_path, [GOOD, bad, bad, GOOD])
    with pytest.warns(TallyboardWarning, match=f"skipped 2 snapshots .*{words}") as caught:
        assert list(reader.layers(tmp_path)["step"]) == [0, 3]
    assert len(caught) == 1


def test_no_change_of_a_byte_crashes_the_decoder():
    random, body, outcomes = Random(0), zlib.decompress(GOOD[4:]), set()
    for _ in range(3000):
        changed = bytearray(body)
        changed[random.randrange(len(body))] = random.choice(b'\0\1\xff[]{}",:019en')
        try:
            outcomes.add(len(stored.decode(GOOD[:4] + zlib.compress(changed)).kinds))
        except stored.UnreadableError:
            outcomes.add("refused")
    assert outcomes == {1, "refused"}
