"""A run's hyperparameters, for TensorBoard's table of a sweep."""

from collections.abc import Mapping
from typing import Any

from tallyboard._errors import OnceWarner, Subject
from tallyboard._summaries import hparams
from tallyboard._summaries.call import summary_event
from tallyboard.training._loop.metrics import flattened
from tallyboard.writer import SummaryWriter


def checked(given: Any) -> dict[str, Any]:
    """The hyperparameters of a mapping or a namespace, with nested names joined by `/`."""
    mapping = given if isinstance(given, Mapping) else getattr(given, "__dict__", None)
    if mapping is None:
        raise TypeError(f"hparams must map names to values, not be a {type(given).__name__}")
    return {str(name): value for name, value in flattened(mapping).items()}


def write(writer: SummaryWriter, values: dict[str, Any]) -> None:
    """Logs the start of a session in the directory above the runs `train` and `validation`.

    TensorBoard gives a session the scalars of all runs below it. It takes the table's columns from
    the data only if no experiment record lists them, so none is written.
    """
    subject = Subject(None, OnceWarner())
    for record in hparams.records(subject, values, {}, {}, hparams.plain):
        if record["tag"].endswith("session_start_info") and writer.file_writer:
            writer.file_writer.add_event(summary_event([record], 0, 0))
    hparams.warn_of_none(subject, values)
