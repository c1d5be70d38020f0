"""The file that a command writes."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import BinaryIO

from tallyboard._log.urls import local_path_of


@contextmanager
def opened_output(name: str) -> Iterator[BinaryIO]:
    """A regular file gets its name only when it is complete."""
    if name == "-":
        # Unbuffered, as under `python -u`, a write may take only a part and raise nothing.
        is_raw = isinstance(sys.stdout.buffer, io.RawIOBase)
        with open(1, "wb", closefd=False) if is_raw else nullcontext(sys.stdout.buffer) as stdout:
            yield stdout
        return
    if (path := local_path_of(name)) is None:
        raise ValueError("OUT must be a local file")
    if os.path.exists(path) and not os.path.isfile(path):
        with open(path, "wb") as out:
            yield out
        return
    partial = f"{os.path.realpath(path)}.{os.getpid()}.partial"
    try:
        with open(partial, "xb") as out:
            yield out
        os.replace(partial, os.path.realpath(path))
    except OSError as error:
        if error.filename == partial:
            error.filename = path
        raise
    finally:
        with suppress(OSError):
            os.remove(partial)
