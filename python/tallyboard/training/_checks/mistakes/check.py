"""What a check for a mistake is, and the words that its messages share."""

from collections.abc import Iterable
from typing import ClassVar, NamedTuple

from tallyboard.training._checks.mistakes.facts import Inspection
from tallyboard.training._checks.mistakes.history import History


class Verdict(NamedTuple):
    """What was seen, what that does to training, and the usual fix."""

    subject: str
    message: str
    # For a check that usually warns, if what it has seen this time may be intended.
    is_note: bool = False


class Check:
    """Is shown each inspection twice: at once, and again when its values have arrived.

    A check is finished with its first verdict.
    """

    name: ClassVar[str]
    # Set while the next batch would confirm or refute a suspicion, so that it is inspected too.
    wants_more = False

    def __init__(self, history: History) -> None:
        self.history = history

    def see(self, seen: Inspection) -> Verdict | None:
        """Judges by what the host knows. Must call no `Later`."""
        return None

    def see_values(self, seen: Inspection) -> Verdict | None:
        """Judges by the values too. On a device, this comes at the next logged step."""
        return None


def subject(names: Iterable[str]) -> str:
    """Names of layers or parameters, for a finding's subject."""
    return _shortened([*names], 24)


def quoted(names: Iterable[str]) -> str:
    """A few of the names, for a message."""
    return _shortened([repr(name) for name in names], 4)


def _shortened(names: list[str], most: int) -> str:
    if len(names) <= most:
        return ", ".join(names)
    return f"{', '.join(names[: most - 1])} and {len(names) - most + 1} more"
