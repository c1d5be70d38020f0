"""A step's fingerprints as records of a log. docs/reference/fingerprints.md has the format.

    version, header length   uint32 each; all numbers are little-endian
    header                   JSON in a zlib stream: the fields of the step, and the lists "kinds",
                             "names", "calls", "shapes", "dtypes", "not_finite" and "exponents"
    checksums                uint64 for each tensor
    norms                    float64 for each tensor
    sketches                 64 float32 for each tensor, to be multiplied by 2 ** exponent
    CRC-32                   of the last three parts, uint32

The numbers are as good as random, so compressing them would only take time.
"""

import json
import struct
import zlib
from typing import Any

import numpy as np

from tallyboard._snapshot import stored
from tallyboard._snapshot.fingerprints import SKETCH_LENGTH, Fingerprint, FingerprintedStep
from tallyboard._snapshot.rows import Key

PLUGIN = stored.PLUGIN
TAG = "_tallyboard/fingerprints"
VERSION = 1

_LENGTHS, _CRC = struct.Struct("<II"), struct.Struct("<I")
_SETTING = bool, int, float, str, type(None)
# The fields that are mappings, with the types of their values.
_MAPPINGS = {"optimizer": _SETTING, "modes": bool, "random_state": str, "environment": _SETTING}
_NUMBERS = "forward_passes", "data_parallel_ranks", "part"


def encode(step: FingerprintedStep) -> bytes:
    """The record of a step, or of a part of one."""
    keys, prints = step.tensors.keys(), step.tensors.values()
    sketches = np.array([each.sketch for each in prints], np.float64).reshape(-1, SKETCH_LENGTH)
    # A sketch may lie outside the range of float32.
    exponents = np.frexp(np.abs(sketches).max(axis=1))[1]
    fields = {name: getattr(step, name) for name in (*_NUMBERS, *_MAPPINGS)} | {
        "kinds": [key.kind for key in keys],
        "names": [key.name for key in keys],
        "calls": [key.call for key in keys],
        "shapes": [each.shape for each in prints],
        "dtypes": [each.dtype for each in prints],
        "not_finite": [each.not_finite for each in prints],
        "exponents": exponents.tolist(),
    }
    header = zlib.compress(json.dumps(fields, separators=(",", ":")).encode(), 1)
    with np.errstate(all="ignore"):
        numbers: bytes = (
            np.array([each.checksum for each in prints], "<u8").tobytes()
            + np.array([each.norm for each in prints], "<f8").tobytes()
            + np.ldexp(sketches, -exponents[:, None]).astype("<f4").tobytes()
        )
    return _LENGTHS.pack(VERSION, len(header)) + header + numbers + _CRC.pack(zlib.crc32(numbers))


def decode(record: bytes, step: int) -> FingerprintedStep:
    """The inverse of `encode`. Raises `stored.UnreadableError`."""
    try:
        version, length = _LENGTHS.unpack_from(record)
        if version > VERSION:
            raise stored.UnreadableError(f"of version {version}, which needs a later tallyboard")
        end, stream = _LENGTHS.size + length, zlib.decompressobj()
        header = json.loads(stream.decompress(record[_LENGTHS.size : end], stored.MOST_BYTES))
        numbers = record[end : -_CRC.size]
        if not stream.eof or _CRC.pack(zlib.crc32(numbers)) != record[-_CRC.size :]:
            raise ValueError("a check of the record has failed")
        fields = {name: _checked(header[name], int) for name in _NUMBERS}
        for name, kinds in _MAPPINGS.items():
            values = _checked(header[name], dict).items()
            fields[name] = {key: _checked(value, kinds) for key, value in values}
        return FingerprintedStep(step, _tensors(header, numbers), **fields)
    except stored.DAMAGE as error:
        raise stored.UnreadableError("with damaged contents") from error


def _tensors(header: dict[str, Any], numbers: bytes) -> dict[Key, Fingerprint]:
    def column(name: str, kind: type) -> list[Any]:
        return [_checked(value, kind) for value in header[name]]

    count = len(header["kinds"])
    checksums = np.frombuffer(numbers[: 8 * count], "<u8").tolist()
    norms = np.frombuffer(numbers[8 * count : 16 * count], "<f8").tolist()
    scaled = np.frombuffer(numbers[16 * count :], "<f4").reshape(count, SKETCH_LENGTH)
    exponents = np.array(column("exponents", int), np.int32).reshape(count, 1)
    with np.errstate(all="ignore"):
        sketches = np.ldexp(scaled.astype(np.float64), exponents)
    shapes = [tuple(_checked(size, int) for size in shape) for shape in header["shapes"]]
    keys = zip(column("kinds", str), column("names", str), column("calls", int), strict=True)
    dtypes, not_finite = column("dtypes", str), column("not_finite", int)
    prints = zip(shapes, dtypes, checksums, sketches, norms, not_finite, strict=True)
    return dict(zip(map(Key._make, keys), map(Fingerprint._make, prints), strict=True))


def _checked(value: Any, kinds: Any) -> Any:
    if not isinstance(value, kinds):
        raise TypeError("a field of the header has the wrong type")
    return value
