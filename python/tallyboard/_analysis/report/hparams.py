"""The hyperparameters of each directory."""

import json
from collections.abc import Iterator
from typing import TypeAlias

from tallyboard._analysis.report.inventory import Directory
from tallyboard._analysis.report.omissions import Omissions
from tallyboard._reading.feeding import size_of
from tallyboard._reading.listener import some
from tallyboard._reading.table import read_table

Hparams: TypeAlias = dict[str, float | str | bool]

# The Trainer of transformers logs its arguments only as JSON, in this text.
_TRAINER_TAG, _TRAINER_ARGUMENT = "args/text_summary", "per_device_train_batch_size"


def read_hparams(
    directories: list[Directory], omissions: Omissions
) -> dict[tuple[str, ...], Hparams]:
    """Each directory's own, by its path. Its last value for a name wins."""
    directories = [d for d in directories if d.tags("hparams") or _TRAINER_TAG in d.tags("text")]
    omissions.begin("reading hyperparameters", size_of(each.source for each in directories))
    found = {}
    replaced: dict[str, None] = {}
    for directory in directories:
        own: Hparams = {}
        for record in _records(directory, omissions):
            for name, value in sorted(record.items()):
                if repr(own.get(name, value)) != repr(value):
                    replaced[f"{name!r} in {directory.source.name!r}"] = None
                own[name] = value
        if own:
            found[directory.source.parts] = own
    if replaced:
        names = some(replaced, len(replaced))
        omissions.add(f"Of a hyperparameter with several values, the last is shown: {names}.")
    return found


def _records(directory: Directory, omissions: Omissions) -> Iterator[Hparams]:
    sources = [directory.source]
    if _TRAINER_TAG in directory.tags("text"):
        texts = read_table(sources, "text", _TRAINER_TAG.__eq__, True, omissions).points
        yield from map(_trainer_arguments, texts)
    if directory.tags("hparams"):
        yield from read_table(sources, "hparams", lambda _: True, True, omissions).points


def _trainer_arguments(text: str) -> Hparams:
    """Nothing, if the text is another program's."""
    try:
        arguments = json.loads(text, parse_int=float)
    except (ValueError, RecursionError):
        return {}
    if not isinstance(arguments, dict) or _TRAINER_ARGUMENT not in arguments:
        return {}
    return {
        name: value if isinstance(value, float | str | bool) else json.dumps(value)
        for name, value in arguments.items()
        if value is not None
    }
