"""A snapshot's rows as one record of a log. docs/reference/reader.md describes this format.

    version       uint32, little-endian
    zlib stream   the length of the header, uint32
                  the header: JSON with the lists "kinds", "names", "calls" and "measures"
                  a column of float64 for each measure, with NaN where it was not taken

A record names its measures, so a new measure needs no new version.
"""

import json
import math
import struct
import zlib
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tallyboard._snapshot import rows
from tallyboard._snapshot.snapshot import Snapshot

PLUGIN = "tallyboard"
TAG = "_tallyboard/snapshot"
VERSION = 1

MEASURES = (
    *("count", "nan_count", "inf_count", "norm", "min", "max", "mean", "std", "rms"),
    *("zero_share", *rows.FORMAT_LOSSES, "dead_share", "outlier_ratio", "outlier_channel"),
    *("update_ratio", "unchanged_share"),
)
_MIN, _ZEROS, _DEAD, _UPDATE = map(
    MEASURES.index, ("min", "zero_share", "dead_share", "update_ratio")
)

_UINT32 = struct.Struct("<I")
# A few bytes of zlib can ask for any amount of memory. This is room for a million rows.
MOST_BYTES = 1 << 28
# What the parsers raise for bytes that are no record.
DAMAGE = struct.error, zlib.error, ValueError, TypeError, KeyError, OverflowError, RecursionError


class UnreadableError(Exception):
    """A record cannot be decoded. The message says why, as in "with damaged contents"."""


class Table(NamedTuple):
    """The rows of one record, as columns."""

    kinds: list[str]
    names: list[str]
    calls: NDArray[np.int64]
    measures: dict[str, NDArray[np.float64]]

    def column(self, measure: str) -> NDArray[np.float64]:
        """A measure's values. They are NaN if the record was written before it existed."""
        known = self.measures.get(measure)
        return np.full(len(self.kinds), math.nan) if known is None else known


def encode(snapshot: Snapshot) -> bytes:
    """The record of a snapshot that has rows."""
    kinds, names, calls = zip(*snapshot.rows, strict=True)
    fields = {"kinds": kinds, "names": names, "calls": calls, "measures": MEASURES}
    header = json.dumps(fields, separators=(",", ":")).encode()
    values = chain.from_iterable(map(_measures, snapshot.rows.values()))
    columns = np.fromiter(values, "<f8").reshape(-1, len(MEASURES)).T.tobytes()
    return _UINT32.pack(VERSION) + zlib.compress(_UINT32.pack(len(header)) + header + columns, 1)


def decode(record: bytes) -> Table:
    """The inverse of `encode`."""
    try:
        [version] = _UINT32.unpack_from(record)
        if version > VERSION:
            raise UnreadableError(f"of version {version}, which needs a later tallyboard")
        return _decode(record[_UINT32.size :])
    except DAMAGE as error:
        raise UnreadableError("with damaged contents") from error


def _decode(compressed: bytes) -> Table:
    stream = zlib.decompressobj()
    body = stream.decompress(compressed, MOST_BYTES)
    header_end = _UINT32.size + _UINT32.unpack_from(body)[0]
    header = json.loads(body[_UINT32.size : header_end])
    kinds, names, measures = (list(header[field]) for field in ("kinds", "names", "measures"))
    calls = np.array(header["calls"], np.int64).reshape(len(kinds))
    are_texts = all(isinstance(text, str) for text in (*kinds, *names, *measures))
    if not (stream.eof and are_texts and len(names) == len(kinds)):
        raise ValueError("the parts of the record do not fit together")
    columns = np.frombuffer(body[header_end:], "<f8").reshape(len(measures), len(kinds))
    return Table(kinds, names, calls, dict(zip(measures, columns, strict=True)))


def _measures(row: rows.Row) -> list[float]:
    """The values of `MEASURES`."""
    values = [math.nan] * len(MEASURES)
    if (stats := row.stats) is not None:
        count = stats.num + stats.not_finite
        values[:_MIN] = count, stats.nan_count, stats.inf_count, rows.norm(stats)
        if stats.num:
            values[_MIN:_ZEROS] = stats.min, stats.max, *rows.mean_and_std(stats), rows.rms(stats)
    if row.precision is not None:
        shares = row.precision.zero_share, *row.precision.losses
        values[_ZEROS : _ZEROS + len(shares)] = shares
    if row.channels is not None:
        dead_share, ratio, channel, _ = row.channels
        values[_DEAD:_UPDATE] = dead_share, math.nan if ratio is None else ratio, channel
    if row.update_ratio is not None:
        values[_UPDATE] = row.update_ratio
    if row.unchanged_share is not None:
        values[_UPDATE + 1] = row.unchanged_share
    return values
