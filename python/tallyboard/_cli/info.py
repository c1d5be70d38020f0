"""`tallyboard info`."""

import os
import sys
from contextlib import suppress
from pathlib import Path

from tallyboard import _native
from tallyboard._log.placement import (
    FORCING_VARIABLE,
    forced_writes,
    nearest_existing,
    placement_of,
)
from tallyboard._log.spooling.spool import Spool
from tallyboard._log.urls import local_path_of, without_password

HELP = "print the version, and how logs would be written here"
DESCRIPTION = (
    "Prints the version, and the kernel and the number of threads for histograms. With a "
    "directory, also says whether it would be written directly or through a spool, and why."
)
EXAMPLES = ["tallyboard info", "tallyboard info /mnt/shared/runs"]


def show(directory: str | None) -> int:
    """Prints the facts, and returns the exit status."""
    kernel, threads = _native.runtime()
    print(f"tallyboard {_native.VERSION}")
    print(f"kernel: {kernel} (this CPU has: {', '.join(_native.kernels())})")
    print(f"threads: {threads}")
    try:
        for label, text in _describe(directory).items() if directory else ():
            print(f"{label}: {text}")
    except (OSError, ValueError) as error:
        print(f"tallyboard info: {error}", file=sys.stderr)
        return 1
    return 0


def _describe(name: str) -> dict[str, str]:
    if (path := local_path_of(name)) is None:
        ignored = f" {FORCING_VARIABLE}=direct cannot apply." if forced_writes() == "direct" else ""
        address, facts = name, {"directory": without_password(name)}
        spooled, reason = True, f"An object store cannot be appended to.{ignored}"
    else:
        address = os.path.normpath(Path(path).absolute())
        with suppress(FileNotFoundError):
            os.scandir(address).close()  # Fails for a file, and for a path below one.
        facts = {"directory": address, "file system": placement_of(address).file_system}
        spooled, reason = _decide(address)
    facts |= {"writes": "spooled" if spooled else "direct", "why": reason}
    spool = Spool(address)
    if spooled:
        facts["spool"] = f"in {spool.path.parent}"
    for sibling in spool.siblings():
        label = "waiting for the next writer" if sibling.is_abandoned() else "in use by a writer"
        facts[label] = f"{facts[label]}, {sibling.path}" if label in facts else str(sibling.path)
    return facts


def _decide(path: str) -> tuple[bool, str]:
    """Whether the directory would be spooled, and why."""
    placement = placement_of(path)
    if placement.forced:
        return placement.starts_spooled, f"{FORCING_VARIABLE} is {placement.forced}."
    if placement.is_bucket:
        return True, "It is taken for a mounted bucket, which stores a file only when it is closed."
    if placement.pace is None:
        return False, "It is on a local disk, so no thread is needed."
    seconds = placement.pace.try_out(
        str(nearest_existing(path) / f".tallyboard-probe-{os.getpid()}")
    )
    timing = f"an append took {seconds * 1e6:,.0f} µs just now"
    if slowness := placement.pace.slowness:
        return True, f"The mount is slow: {slowness} ({timing})."
    return False, (
        f"The mount is quick ({timing}). A thread closes the files at flush() and every "
        "flush_secs, which publishes them. If appends turn slow, writing moves to the spool."
    )
