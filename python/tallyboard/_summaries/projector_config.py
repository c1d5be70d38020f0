"""The file that lists a run's embeddings for the projector."""

import os
import weakref
from contextlib import suppress
from typing import Any, NamedTuple

from tallyboard._log.exclusion import is_locked
from tallyboard._log.run import Run
from tallyboard._log.spooling.late import PROJECTOR_INDEX
from tallyboard._summaries.call import Call

_IN_A_STRING = {code: f"\\{code:03o}" for code in [*range(32), *b'"\\']}


class _Written(NamedTuple):
    text: bytes
    names: set[str]


# What each run last wrote. While the file still has that text, it need not be parsed and written
# anew, which would take quadratic time over a run.
_written: weakref.WeakKeyDictionary[Run, _Written] = weakref.WeakKeyDictionary()


def add(call: Call, listing: dict[str, Any]) -> None:
    """Lists the fields of an `EmbeddingInfo`, in place of an earlier entry of the same name."""
    directory, name = call.run.directory, listing["tensor_name"]
    known, names = _written.pop(call.run, _Written(b"", set()))
    entry, folder = _entry(listing), None if directory.carrier else directory.local_path
    text, is_repeat = known + entry, name in names
    if is_repeat or not (known and folder and _appended(folder, known, entry)):
        with directory.exclusive():
            if (found := directory.read_file(PROJECTOR_INDEX) or b"") != known or is_repeat:
                config = _parsed(call, found)
                # An append that was not sure to stay may have left this very entry in the file.
                if not (known and folder):
                    is_repeat = any(info.tensor_name == name for info in config.embeddings)
                text, names = _with_entry(config, listing)
            directory.write_file(PROJECTOR_INDEX, text)
    names.add(name)
    _written[call.run] = _Written(text, names)
    if is_repeat:
        advice = "give each its own global_step"
        call.warn("replaced", f"the embedding {name!r} has replaced an earlier one; {advice}")


def _entry(listing: dict[str, Any]) -> bytes:
    """One embedding in protobuf's text format. That library would take longer than the rest."""
    return _fields({"embeddings": listing}, "").encode()


def _fields(message: dict[str, Any], indent: str) -> str:
    lines = []
    for name, value in message.items():
        if isinstance(value, dict):
            lines.append(f"{name} {{\n{_fields(value, indent + '  ')}{indent}}}")
        elif isinstance(value, str):
            lines.append(f'{name}: "{value.translate(_IN_A_STRING)}"')
        else:
            lines += (f"{name}: {number}" for number in value)
    return "".join(f"{indent}{line}\n" for line in lines)


def _with_entry(config: Any, listing: dict[str, Any]) -> _Written:
    from google.protobuf import text_format

    config.embeddings.add(**listing)
    # A repeated name keeps its first place and its last contents.
    listed = {info.tensor_name: info for info in config.embeddings}
    config.ClearField("embeddings")
    config.embeddings.extend(listed.values())
    return _Written(text_format.MessageToString(config).encode(), set(listed))


def _appended(folder: str, known: bytes, entry: bytes) -> bool:
    """Appends to a file that still holds `known`. False unless the entry is sure to stay.

    Taking the lock and replacing the file would cost several times as much as a small embedding.
    """
    path = os.path.join(folder, PROJECTOR_INDEX)
    with suppress(OSError), open(path, "a+b", buffering=0) as file:
        file.seek(0)
        if file.read() != known:
            return False
        if file.write(entry) != len(entry):  # The disk is full.
            file.truncate(len(known))
            return False
        # Whoever replaces the file holds the lock from its reading until its rename.
        return not is_locked(folder) and os.path.samestat(os.fstat(file.fileno()), os.stat(path))
    return False


def _parsed(call: Call, text: bytes) -> Any:
    from google.protobuf import text_format
    from tensorboard.plugins.projector.projector_config_pb2 import ProjectorConfig

    try:
        return text_format.Parse(text.decode(), ProjectorConfig())
    except (text_format.ParseError, UnicodeDecodeError) as error:
        call.run.directory.write_file(f"{PROJECTOR_INDEX}.unreadable", text)
        call.warn(
            "config", f"{PROJECTOR_INDEX} was set aside as {PROJECTOR_INDEX}.unreadable: {error}"
        )
        return ProjectorConfig()
