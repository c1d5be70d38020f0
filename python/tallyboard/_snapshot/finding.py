"""What a check has to say."""

from typing import NamedTuple


class Finding(NamedTuple):
    """Something that is wrong at a step. `subject` is the metric or the tensor."""

    check: str
    subject: str
    step: int
    message: str
