"""Findings as one record of a log. This is a stored format: see the reference.

    version   uint32, little-endian
    JSON      an object with the lists "findings", "checked" and "skipped"

Other keys, also of a finding, are ignored. So a new key needs no new version.
"""

import json
import struct
from typing import Any, NamedTuple

from tallyboard._snapshot.finding import NOTE, WARNING, Finding
from tallyboard._snapshot.stored import UnreadableError

TAG = "_tallyboard/findings"
VERSION = 1

_UINT32 = struct.Struct("<I")


class Entry(NamedTuple):
    """New findings, and the names of the checks that have been at work or were turned off."""

    findings: list[Finding]
    checked: list[str]
    skipped: list[str]


def encode(entry: Entry) -> bytes:
    """The record of an entry."""
    fields = entry._asdict() | {"findings": [finding._asdict() for finding in entry.findings]}
    return _UINT32.pack(VERSION) + json.dumps(fields, separators=(",", ":")).encode()


def decode(record: bytes) -> Entry:
    """The inverse of `encode`."""
    try:
        [version] = _UINT32.unpack_from(record)
        if version > VERSION:
            raise UnreadableError(f"of version {version}, which needs a later tallyboard")
        fields = json.loads(record[_UINT32.size :])
        findings = [_finding(each) for each in fields["findings"]]
        return Entry(findings, _texts(fields["checked"]), _texts(fields["skipped"]))
    except (struct.error, ValueError, TypeError, KeyError, RecursionError) as error:
        raise UnreadableError("with damaged contents") from error


def _finding(fields: Any) -> Finding:
    finding = check, level, subject, step, message = Finding(*(fields[n] for n in Finding._fields))
    _texts([check, subject, message])
    if level not in (WARNING, NOTE) or type(step) is not int or not -(1 << 63) <= step < 1 << 63:
        raise ValueError("not a level and a step")
    return finding


def _texts(values: Any) -> list[str]:
    if not (isinstance(values, list) and all(isinstance(value, str) for value in values)):
        raise TypeError("not a list of strings")
    return values
