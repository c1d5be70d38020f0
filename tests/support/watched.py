"""Does in this process what `tallyboard watch` does in the program's."""

import os
from contextlib import contextmanager

from tallyboard import reader
from tallyboard._cli import watch_summary
from tallyboard.training._watching.program import ProgramWatcher


@contextmanager
def watched(directory, steps=None, **options):
    """Logs to `directory`. The list that it yields gets the lines of the summary at the end."""
    settings = {
        "options": options,
        "steps": steps,
        "log_dir": str(directory),
        "shown_log_dir": "LOGS",
        "outcomes": f"{directory}-outcomes",
        "launcher": os.getpid(),
        "reporter": os.getpid(),
    }
    watcher, summary = ProgramWatcher(settings), []
    watcher.start()
    try:
        yield summary
    finally:
        watcher.end()
        summary += watch_summary.take(settings)


def curves(directory, run="train"):
    """{tag: {step: value}} of a run's scalars."""
    points, found = reader.scalars(directory / run), {}
    for tag, step, value in zip(points["tag"], points["step"], points["value"], strict=True):
        found.setdefault(str(tag), {})[int(step)] = float(value)
    return found
