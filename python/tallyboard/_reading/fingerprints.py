"""Streams the fingerprinted steps of a run, so that memory does not grow with their number."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from tallyboard import _native
from tallyboard._reading.feeding import Feed
from tallyboard._reading.files import Run
from tallyboard._reading.listener import Listener, Silent, Superseded, counted
from tallyboard._snapshot import stored, stored_fingerprints
from tallyboard._snapshot.fingerprints import FingerprintedStep


def fingerprinted_steps(run: Run, listener: Listener) -> Iterator[FingerprintedStep]:
    """The steps in rising order, without those that a restart superseded."""
    current: FingerprintedStep | None = None
    left_out: Counter[str] = Counter()
    try:
        for step, record in _records(run, listener):
            if current is not None and step < current.step:
                left_out["that came after a later step, as from a second writer"] += 1
                continue
            try:
                part = stored_fingerprints.decode(record, step)
            except stored.UnreadableError as error:
                left_out[str(error)] += 1
                continue
            if current is not None and step > current.step:
                yield current
                current = None
            if not part.part:  # It replaces the step that training was rolled back to.
                current = part
            elif current is not None and part.part == current.part + 1:
                current.extend(part)
            else:
                left_out["whose step has lost an earlier part"] += 1
        if current is not None:
            yield current
    finally:  # A comparison may stop early.
        for cause, count in left_out.items():
            records = f"{counted(count, 'record')} of fingerprints"
            listener.skipped(f"run {run.name!r}: skipped {records} {cause}")


def _records(run: Run, listener: Listener) -> Iterator[tuple[int, bytes]]:
    """Only a later record tells that one is superseded. A rewrite knows that in its last pass."""
    tag = stored_fingerprints.TAG
    sink = _native.Rewrite(lambda name: (tag, 1) if name == tag else None, False)
    Feed().read(run.files, sink, listener)
    while sink.end_pass():
        for _ in Feed().windows(run.files, sink, Silent()):
            yield from _points(bytes(sink.take_output()))
    (superseded := Superseded()).add_run(run.name, sink.outcome()[2], listener)
    if superseded:
        listener.superseded(str(superseded))


def _points(records: bytes) -> Iterator[tuple[int, bytes]]:
    if not records:
        return
    merge, sink = _native.Merge(False), _native.Columns(stored.PLUGIN, lambda _tag: True, True)
    merge.extend([("", len(records))])
    merge.supply(records, len(records))
    merge.run(sink)
    sink.end_run()
    _, _, steps, _, _, points = sink.take_rows()
    yield from zip(np.frombuffer(steps, np.int64).tolist(), points, strict=True)
