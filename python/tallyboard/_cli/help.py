"""A help text ends with examples, and with the meaning of each special word that it uses."""

import argparse
import re
import shutil
import textwrap
from collections.abc import Sequence
from typing import Any

# A meaning may use only the terms above it.
_TERMS = {
    "event file": "a file of TensorBoard's, with 'tfevents' in its name",
    "runs": "the directories that hold event files, each named by its path in the log directory",
    "tag": "the name under which values were logged, such as train/loss",
    "scalar": "a logged number",
    "wall time": "the time at which a value was logged",
    "superseded": "replaced, because the job restarted and logged the same steps again",
    "GLOB": "a pattern in which * stands for any text, such as 'val/*'. Quote it in a shell",
    "Monitor": "tallyboard.training.Monitor, which logs a model's layers while it trains",
    "fingerprint": "a few numbers for each tensor, from a Monitor with fingerprint_interval=1",
    "finding": "a warning, which is worth stopping a run for, or a note about what may be meant",
    "kernel": "the code that counts histograms, in a form for each family of CPU instructions",
    "spool": "a local copy in which events wait to be sent to slow or remote storage",
}


class Parser(argparse.ArgumentParser):
    """`examples` are whole command lines, each of which may end in a comment."""

    def __init__(self, *, examples: Sequence[str], **settings: Any) -> None:
        super().__init__(**settings)
        self.examples = examples

    def format_help(self) -> str:
        """The usual help, then the examples and the terms."""
        text = super().format_help()
        return text + _section("examples", self.examples) + _section("terms", _definitions(text))


def _definitions(text: str) -> list[str]:
    """The meanings of the terms in `text`, and of the terms in those meanings."""
    width = max(shutil.get_terminal_size().columns - 4, 20)
    text, lines = " ".join(text.split()), list[str]()
    for term, meaning in reversed(_TERMS.items()):
        if re.search(rf"\b{term}", text, re.IGNORECASE):
            text += f" {meaning}"
            lines[:0] = textwrap.wrap(f"{term}: {meaning}", width, subsequent_indent="  ")
    return lines


def _section(title: str, lines: Sequence[str]) -> str:
    return f"\n{title}:\n" + "".join(f"  {line}\n" for line in lines) if lines else ""
