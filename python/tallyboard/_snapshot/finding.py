"""What a check has to say."""

from typing import Final, Literal, NamedTuple

WARNING: Final = "warning"
NOTE: Final = "note"


class Finding(NamedTuple):
    """What a check has found at a step.

    `check` is the name that `skip` takes. A "warning" is worth stopping a run for, and a "note" is
    certain but perhaps intended. `subject` names the layers, the parameters or the metric.
    """

    check: str
    level: Literal["warning", "note"]
    subject: str
    step: int
    message: str


Finding.__module__ = "tallyboard.training"  # Pickles name the public path.
