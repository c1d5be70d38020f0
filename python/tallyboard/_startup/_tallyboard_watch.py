"""Starts `tallyboard watch` in a process, once that has imported torch, and prints its summary.

Like the import hook, this file is imported as a top-level module. Until torch is imported, it
needs nothing of tallyboard.
"""

from __future__ import annotations

import atexit
import importlib
import os
import sys
from contextlib import suppress
from types import ModuleType
from typing import Any

# The command's settings, as JSON.
SETTINGS = "TALLYBOARD_WATCH"
# The first Python process prints the summary, of its workers too. This has its id.
REPORTER = "TALLYBOARD_WATCH_REPORTER"
NO_TRAINING = "tallyboard watch: saw no training: no backward pass and no optimizer step of torch"


def start() -> None:
    """Runs before the program does."""
    if not os.environ.get(REPORTER):
        os.environ[REPORTER] = str(os.getpid())
    reporter, text = int(os.environ[REPORTER]), os.environ[SETTINGS]

    def settings() -> Any:
        return importlib.import_module("json").loads(text) | {"reporter": reporter}

    def watch(_torch: ModuleType) -> None:
        sys.meta_path.remove(hook)
        try:
            importlib.import_module("tallyboard.training._watching.program").start(settings())
        except Exception as error:  # A worker can run in another environment.
            print(f"tallyboard watch: {sys.executable} is not watched: {error}", file=sys.stderr)

    def summarize() -> None:
        if os.getpid() != reporter:  # A forked child inherits this function.
            return
        with suppress(OSError, ValueError, AttributeError):  # The program may have closed it.
            sys.stdout.flush()
        lines = [NO_TRAINING]
        if os.path.isdir(settings()["outcomes"]):
            lines = importlib.import_module("tallyboard._cli.watch_summary").take(settings())
        with suppress(OSError, ValueError):
            print(*lines, sep="\n", file=sys.__stderr__, flush=True)
        _recall_interrupt()

    hook = importlib.import_module("_tallyboard_import_hook").AfterImport(watch, ["torch"])
    sys.meta_path.insert(0, hook)
    if os.getpid() == reporter:
        atexit.register(summarize)  # Registered first, so it runs last.


def _recall_interrupt() -> None:
    """After an uncaught Ctrl-C, Python ends by that signal, so that a shell's loop ends too.

    It goes by how the last `exec` of a string has ended, and an import at exit may have run one.
    """
    if getattr(sys, "last_type", None) is KeyboardInterrupt and not hasattr(sys, "ps1"):
        with suppress(KeyboardInterrupt):
            exec("raise KeyboardInterrupt")
