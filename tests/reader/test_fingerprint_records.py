"""The stored form of fingerprints, and reading them back a step at a time."""

import json
import struct
import tracemalloc
import zlib
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch

from tallyboard import TallyboardWarning, reader
from tallyboard._reading.fingerprints import fingerprinted_steps
from tallyboard._reading.listener import Listener
from tallyboard._reading.names import Selection
from tallyboard._reading.sifting import selected_runs
from tallyboard._snapshot.fingerprints import Fingerprint, FingerprintedStep
from tallyboard._snapshot.rows import Key
from tallyboard._snapshot.stored_fingerprints import PLUGIN, TAG, decode, encode
from tallyboard.training._output.files import RunFiles

from support.fingerprints import assert_same, reference, steps_of

SAMPLE = Path(__file__).parents[1] / "releases" / "fingerprints-1"


def step_with(count, part=0, scale=1.0, mark=0):
    rng = np.random.default_rng(count)
    tensors = {
        Key("activations", f"model.layers.{n}.self_attn.q_proj", part + 1): Fingerprint(
            (8, 512, 768), "bfloat16", mark, rng.standard_normal(64) * scale, 8 * scale
        )
        for n in range(count)
    }
    return FingerprintedStep(0, tensors, 1, part=part)


def write(directory, records, **options):
    with closing(RunFiles(str(directory / "train"), None, options)) as files:
        for step, record in records:
            files.add_bytes(TAG, PLUGIN, record, step)


def marks(steps):
    return {n: [each.checksum for each in step.tensors.values()] for n, step in steps.items()}


def test_the_stored_sample_of_version_1_is_read():
    step = steps_of(SAMPLE)[0]
    expected = {
        Key("starting_weights", "weight"): torch.tensor([[1.0, 3.0]]),
        Key("inputs", "input"): torch.tensor([2.0, 0.0]),
        Key("activations", "output"): torch.tensor([2.0]),
        Key("activation_gradients", "output"): torch.tensor([1.0]),
        Key("gradients", "weight"): torch.tensor([[2.0, 0.0]]),
        Key("weights", "weight"): torch.tensor([[0.0, 3.0]]),
    }
    assert list(step.tensors) == list(expected)
    for key, tensor in expected.items():
        assert_same(step.tensors[key], reference(tensor), key)
    assert (step.optimizer["group_0/lr"], step.modes, step.forward_passes) == (0.5, {"": True}, 1)
    assert list(reader.layers(SAMPLE)["kind"]) == ["activations", "gradients", "weights"]


@pytest.mark.parametrize("scale", [0, 1e-300, 1, 1e300])
def test_a_record_keeps_any_scale_in_under_400_bytes_a_tensor(scale):
    step = step_with(20, scale=scale, mark=2**64 - 1)
    record = encode(step)
    assert len(record) < 400 * 20
    for key, each in decode(record, 0).tensors.items():
        assert_same(each, step.tensors[key])


def with_header(**changes):
    record = encode(step_with(1))
    end = 8 + struct.unpack_from("<I", record, 4)[0]
    header = zlib.compress(
        json.dumps(json.loads(zlib.decompress(record[8:end])) | changes).encode()
    )
    return struct.pack("<II", 1, len(header)) + header + record[end:]


def test_records_that_cannot_be_read_get_a_warning(tmp_path):
    good = with_header(added_later=1)
    damaged = [good[:n] for n in (0, 9, 60, -1)] + [good[:-9] + b"?" + good[-8:]]
    changes = {
        "kinds": [],
        "names": [1],
        "shapes": [3],
        "exponents": [10**30],
        "modes": [],
        "part": "",
    }
    damaged += [with_header(**{name: value}) for name, value in changes.items()]
    write(tmp_path, enumerate([good, *damaged, b"\2" + good[1:], good]))
    with pytest.warns(TallyboardWarning) as caught:
        assert list(steps_of(tmp_path)) == [0, 13]
    assert [str(each.message).partition("skipped ")[2] for each in caught] == [
        "11 records of fingerprints with damaged contents",
        "1 record of fingerprints of version 2, which needs a later tallyboard",
    ]


def test_parts_are_joined_unless_an_earlier_one_is_lost(tmp_path):
    records = [(0, 0), (0, 1), (1, 1), (2, 0), (2, 2)]
    write(tmp_path, [(step, encode(step_with(1, part, mark=part))) for step, part in records])
    with pytest.warns(TallyboardWarning, match="2 records .* lost an earlier part"):
        assert marks(steps_of(tmp_path)) == {0: [0, 1], 2: [0]}


@pytest.mark.parametrize("purge_step", [None, 2])
def test_a_resumed_job_supersedes_the_later_steps(tmp_path, purge_step):
    write(tmp_path, [(step, encode(step_with(1))) for step in range(5)])
    write(tmp_path, [(n, encode(step_with(1, mark=1))) for n in (2, 3)], purge_step=purge_step)
    with pytest.warns(TallyboardWarning, match="3 points that a restart superseded"):
        assert marks(steps_of(tmp_path)) == {0: [0], 1: [0], 2: [1], 3: [1]}


@pytest.mark.slow
def test_memory_does_not_grow_with_the_steps(tmp_path):
    record, peaks = encode(step_with(50)), []
    for count in (40, 200):
        write(tmp_path / str(count), ((step, record) for step in range(count)))
        [run] = selected_runs(tmp_path / str(count), Selection(None, "runs"), Listener())
        tracemalloc.start()
        assert sum(1 for _ in fingerprinted_steps(run, Listener())) == count
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + 40 * len(record)
