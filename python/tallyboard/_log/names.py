"""Directory names that come from a user's text, which must not lead out of the run."""

import os
import posixpath
import re

from tallyboard import _native
from tallyboard._errors import refused

# On Windows: separators and other illegal characters, ends that are dropped, and devices' names.
_UNFIT_FOR_WINDOWS = re.compile(
    r'[\\:*?"<>|\x01-\x1f]|[. ]$|^(?=(?:con|prn|aux|nul|com\d|lpt\d) *(?:\.|$)).', re.IGNORECASE
)


def escaped(part: str) -> str:
    """One part of a path, which every reader and this OS take for an ordinary directory."""
    if part == "..":
        return "%2e%2e"
    if os.path.sep == "\\":
        part = _UNFIT_FOR_WINDOWS.sub(lambda unfit: f"%{ord(unfit[0]):02x}", part)
    # Two of the readers open even a directory as an event file if it has the mark in its name.
    mark = _native.EVENT_FILE_MARK
    return part.replace(mark, f"%{ord(mark[0]):02x}{mark[1:]}")


def confined(relative: str) -> str:
    """A path that stays below the run, with `/` between its parts."""
    if "\0" in relative:
        raise refused(ValueError(f"{relative!r} cannot be a directory's name"))
    parts = [escaped(part) for part in relative.split("/") if part not in ("", ".")]
    return posixpath.normpath("/".join(parts))
