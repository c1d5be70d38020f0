"""Torn tails are normal. After damage, reading goes on at the next valid record."""

import itertools
import random
import re
import tracemalloc
import warnings

import numpy as np
import pytest

from tallyboard import SummaryWriter, TallyboardWarning, reader
from tallyboard._reading.files import EventFile

from support.commands import tallyboard
from support.events import event_files, read_file
from support.records import (
    NAME,
    event,
    framed,
    length_field,
    rows,
    scalar,
    with_warnings,
    write_run,
)


@pytest.fixture(autouse=True, params=[13, EventFile.window], ids=["tiny windows", "usual windows"])
def window(request, monkeypatch):
    monkeypatch.setattr(EventFile, "window", request.param)


@pytest.fixture
def log(tmp_path):
    """The bytes of one of our files, and each record's start, end and scalar's step."""
    with SummaryWriter(tmp_path / "whole") as writer:
        for step in range(0, 12, 2):
            writer.add_scalar("x" * (1 + step), step, step)
            writer.add_histogram("h", np.arange(step + 1), step, bins=2)
        writer.add_text("t", "text")
        writer.add_image("i", np.zeros((1, 2, 2)))
    [path] = event_files(tmp_path / "whole")
    events = read_file(path)
    bounds = itertools.accumulate((16 + each.ByteSize() for each in events), initial=0)
    steps = [e.step if "simple_value" in str(e) else None for e in events]
    spans = zip(itertools.pairwise(bounds), steps, strict=True)
    return path.read_bytes(), [(start, end, step) for (start, end), step in spans]


def read(directory, data):
    """The steps of the scalars in `data`, and the offset and size that each warning gives."""
    (path := directory / NAME).write_bytes(data)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", TallyboardWarning)
        steps = rows(reader.scalars(path), "step")
    pattern = re.escape(str(path)) + r": skipped (\d+) bytes at offset (\d+), where"
    found = [re.match(pattern, str(warning.message)) for warning in caught]
    return steps, [(int(match[2]), int(match[1])) for match in found]


def steps_of(records):
    return [step for _, _, step in records if step is not None]


def test_truncation_at_every_offset(tmp_path, log):
    data, records = log
    for cut in range(len(data) + 1):
        assert read(tmp_path, data[:cut]) == (steps_of(r for r in records if r[1] <= cut), [])


def test_a_flipped_bit_at_every_offset_costs_one_record(tmp_path, log):
    (data, records), rng = log, random.Random(0)
    for hit in records:
        others = steps_of(record for record in records if record is not hit)
        for offset in range(*hit[:2]):
            (changed := bytearray(data))[offset] ^= 1 << rng.randrange(8)
            assert read(tmp_path, changed) == (others, [(hit[0], hit[1] - hit[0])])


def test_a_tear_at_every_offset_with_more_records_behind_it(tmp_path, log):
    data, records = log
    for number, (start, end, _) in enumerate(records[:-1]):
        others = steps_of(records[:number] + records[number + 1 :])
        for cut in range(start + 1, end):
            # The next record's first bytes can happen to be the missing ones.
            if not data[end:].startswith(data[cut:end]):
                assert read(tmp_path, data[:cut] + data[end:]) == (others, [(start, cut - start)])


def test_overwritten_stretches(tmp_path, log):
    (data, records), rng = log, random.Random(1)
    for _ in range(300):
        start, size = rng.randrange(len(data)), rng.randrange(1, 300)
        filler = rng.choice([bytes(size), rng.randbytes(size)])
        changed = (data[:start] + filler + data[start + size :])[: len(data)]
        intact = [r for r in records if changed[r[0] : r[1]] == data[r[0] : r[1]]]
        lost = [record for record in records if record not in intact]
        skipped = [(lost[0][0], lost[-1][1] - lost[0][0])] if lost else []
        assert read(tmp_path, changed) == (steps_of(intact), skipped)


def test_changed_events_with_valid_checksums_never_raise(tmp_path, log):
    (data, records), rng = log, random.Random(2)
    events = []
    for start, end, _ in rng.choices(records, k=3000):
        changed = bytearray(data[start + 12 : end - 4])
        changed[rng.randrange(len(changed))] = rng.choice([0, 0x7F, 0xFF, rng.randrange(256)])
        events.append(bytes(changed))
    write_run(logs := tmp_path / "logs", *events)
    for name in ["scalars", "histograms", "texts", "images", "hparams"]:
        assert "skipped" in with_warnings(getattr(reader, name), logs)[1][0]
    assert [tallyboard(command, logs).status for command in ("ls", "check")] == [0, 1]
    assert tallyboard("rewrite", logs, tmp_path / "copy").status == 0
    assert tallyboard("check", tmp_path / "copy").status == 0
    assert len(read_file(*event_files(tmp_path / "copy"))) > 100


@pytest.mark.parametrize("bad", [b"\x0a", b"\x00\x00", b"\x2a\x05\x0a\x03\x0a\x01\xff"])
def test_records_that_are_not_events_are_one_damage(tmp_path, bad):
    before, middle, after = framed(scalar("x", 1)), framed(bad, bad), framed(scalar("x", 2))
    assert read(tmp_path, before + middle + after) == ([1, 2], [(len(before), len(middle))])


def test_an_empty_record_behind_damage_is_part_of_it_wherever_a_window_starts(tmp_path):
    for size in range(1, 30):
        data = b"\xff" * size + framed(b"", scalar("x", 1))
        assert read(tmp_path, data) == ([1], [(0, size + 16)])


def test_records_within_a_damaged_payload_are_not_read(tmp_path):
    inner = framed(scalar("x", 7), scalar("x", 8))
    outer = bytearray(framed(event("i", image={"encoded_image_string": inner})))
    outer[14] ^= 1
    assert read(tmp_path, outer + framed(scalar("x", 9))) == ([9], [(0, len(outer))])


@pytest.mark.parametrize("size", [2**30, 2**31, 2**40, 2**63, 2**64 - 1])
def test_a_huge_length_allocates_nothing(tmp_path, size):
    tracemalloc.start()
    try:
        assert read(tmp_path, length_field(size) + framed(scalar("x", 1))) == ([1], [(0, 12)])
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


def test_headers_that_lead_nowhere_take_linear_work(tmp_path, monkeypatch):
    monkeypatch.setattr(EventFile, "window", 1 << 18)
    # Trying each would checksum 2 TB, which is past the tests' time limit.
    junk = length_field(5_000_001) * 800_000
    assert read(tmp_path, junk + framed(scalar("x", 1))) == ([1], [(0, len(junk))])


def test_many_places_of_damage_are_summed_up(tmp_path):
    (tmp_path / NAME).write_bytes(b"".join(b"junk" + framed(scalar("x", n)) for n in range(50)))
    with pytest.warns(TallyboardWarning) as caught:
        assert rows(reader.scalars(tmp_path), "step") == list(range(50))
    assert (len(caught), caught[0].filename) == (11, __file__)
    assert str(caught[-1].message).endswith("skipped 160 more bytes in 40 more places")
