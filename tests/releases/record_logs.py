"""Records what the pinned programs log, with whichever build of tallyboard is on the path.

Usage, with tests/ on the path too: record_logs.py FOLDER [PROGRAM...]. Record a new program with
a release's build. Record an old one again only to correct a wrong result, and read the difference.
"""

import sys
import tempfile
from pathlib import Path

from support.pinned import faults, loops, trainers
from support.pinned.transcripts import as_text, transcript


def main(folder, *names):
    programs = {p.__name__: p for module in (loops, faults, trainers) for p in module.PROGRAMS}
    for name in names or programs:
        with tempfile.TemporaryDirectory() as directory:
            found = transcript(programs[name], Path(directory))
        Path(folder, f"{name}.json").write_text(as_text(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
