"""Python imports this at start-up: arranges for `install()` when an original writer is imported."""

import importlib
import os
import sys
from types import ModuleType


def _install(_writer: ModuleType) -> None:
    if _hook in sys.meta_path:
        sys.meta_path.remove(_hook)
    try:
        tallyboard = importlib.import_module("tallyboard")
    except ImportError as error:  # A worker can run in another environment.
        print(f"tallyboard run: {sys.executable} keeps its own writer: {error}", file=sys.stderr)
    else:
        tallyboard.install()


def _run_hidden_sitecustomize() -> None:
    """This file hides the one that the environment may have of its own."""
    here = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    this = sys.modules.pop(__name__)
    try:
        importlib.import_module(__name__)
    except ModuleNotFoundError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)


if __name__ == "sitecustomize":
    _hook = importlib.import_module("_tallyboard_import_hook").AfterImport(_install)
    sys.meta_path.insert(0, _hook)
    if "TALLYBOARD_WATCH" in os.environ:
        importlib.import_module("_tallyboard_watch").start()
    _run_hidden_sitecustomize()
