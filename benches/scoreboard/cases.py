"""What a part of the scoreboard is made of."""

import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from tallyboard import TallyboardWarning, reader

# A mistake must be named by this step.
DEADLINE = 300


class Case(NamedTuple):
    """One line of the scoreboard.

    `run` is given an empty directory. It returns None if all is as it should be, and otherwise
    says what went wrong. The cases of a `row` are counted together. CI runs the `small` ones.
    A case that is not `required` is only counted.
    """

    row: str
    name: str
    run: Callable[[Path], str | None]
    small: bool = True
    required: bool = True


def healthy(program, name=None, *, notes=(), unlogged=None, row="Healthy programs", small=True):
    """A program that must get no warning, and at least these notes.

    A program is a function that trains, and logs below the directory that it is given.
    If it asks for a topic that cannot be seen, it may be told that this is `unlogged`.
    """
    judge = partial(_judge, program, None, notes, unlogged=unlogged)
    return Case(row, name or name_of(program), judge, small)


def mistake(check, program, name=None, *, subject="", small=True):
    """A program whose only warning must be of `check`, in time, with `subject` in its subject."""
    name = f"{check}: {name or name_of(program)}"
    return Case("Mistakes", name, partial(_judge, program, (check, subject), ()), small)


def name_of(program):
    return program.__name__.replace("_", " ")


def outcome(case):
    """Runs the case on one thread, with a fixed seed."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    try:
        with tempfile.TemporaryDirectory() as directory:
            return case.run(Path(directory))
    finally:
        torch.set_num_threads(threads)


def _judge(program, expected, notes, directory, unlogged=None):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", TallyboardWarning)
        if unlogged:
            warnings.filterwarnings("ignore", f"{unlogged!r}: none are logged", TallyboardWarning)
        program(directory)
    columns = reader.findings(directory)
    names = "check", "level", "subject", "step", "message"
    found = [*zip(*(columns[name].tolist() for name in names), strict=True)]
    alarms = [each for each in found if each[1] == "warning"]
    # Warnings that are no findings count too, such as those of something that could not be seen.
    raised = [str(each.message) for each in caught if each.category is TallyboardWarning]
    messages = [*dict.fromkeys([message for *_, message in alarms] + raised)]
    if missing := set(notes) - {check for check, level, *_ in found if level == "note"}:
        return f"no note of {sorted(missing)}"
    if expected is None:
        return "; ".join(messages) or None
    if [check for check, *_ in alarms] != [expected[0]] or len(messages) > 1:
        return "; ".join(messages) or "no warning"
    _, _, subject, step, message = alarms[0]
    if step > DEADLINE or expected[1] not in subject:
        return f"at step {step}, of {subject!r}: {message}"
    return None
