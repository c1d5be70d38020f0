"""Names the formats that people pass for event files."""

import re

from tallyboard import _native

# How other formats start, and what to do about them.
_FORMATS = {
    rb"\x1f\x8b\x08": "compressed with gzip; unpack it with `gunzip`",
    rb"BZh[1-9]": "compressed with bzip2; unpack it with `bunzip2`",
    rb"\xfd7zXZ\0": "compressed with xz; unpack it with `unxz`",
    rb"\x28\xb5\x2f\xfd": "compressed with zstd; unpack it with `unzstd`",
    rb"\x04\x22\x4d\x18": "compressed with lz4; unpack it with `unlz4`",
    rb"PK(\x03\x04|\x05\x06)": "a zip archive; unpack it with `unzip`",
    rb"7z\xbc\xaf\x27\x1c": "a 7z archive; unpack it with `7z x`",
    rb"Rar!\x1a\x07": "a RAR archive; unpack it with `unrar x`",
    rb".{257}ustar": "a tar archive; unpack it with `tar -xf`",
    rb"version https://git-lfs": "a Git LFS pointer; get the file itself with `git lfs pull`",
    rb"/annex/objects/": "a git-annex pointer; get the file itself with `git annex get`",
    rb"\s*<(?i:!doctype html|html)": "a web page; download the raw file in its place",
}


class NotAnEventFileError(OSError):
    """A file or a whole source has something other than events."""


def refuse_other_formats(shown: str, start: bytes) -> None:
    """Raises if a file starts like another format. A tar archive has valid records in it."""
    if _native.declared_size(start) is None:
        for pattern, advice in _FORMATS.items():
            if re.match(pattern, start, re.DOTALL):
                raise NotAnEventFileError(f"{shown} is not an event file: it is {advice}")
