"""Keeps wandb's and ClearML's capture working: both hook into the original writers' classes.

Neither tracker is ever imported here, so this costs a dictionary look-up when they are absent.
"""

import sys
from typing import Any

# The original writers' modules, as they are named once imported.
_WRITER_MODULES = ("torch.utils.tensorboard.writer", "tensorboardX.writer")


def announce_to_wandb(directory: str) -> None:
    """With `sync_tensorboard=True`, wandb follows the event files of directories it is told of."""
    wandb: Any = sys.modules.get("wandb")
    patches = getattr(wandb, "patched", {}).get("tensorboard")
    if not patches:
        return
    modules = [sys.modules[name] for name, attribute in patches if attribute == "EventFileWriter"]
    if not modules:
        if wandb.run is not None:
            wandb.run._tensorboard_callback(directory)
        return
    # wandb's subclass of the writer knows the user's `root_logdir` and `save`. Run its constructor,
    # with one that does nothing slotted in before the original's, which would make a file.
    announcer = modules[0].EventFileWriter
    silent = type("Silent", announcer.__bases__, {"__init__": lambda *args, **kwargs: None})
    type("Announcer", (announcer, silent), {})(directory)


class ClearMLTap:
    """Shows events to ClearML, which sees only what passes an original `FileWriter.add_event`."""

    def __init__(self, directory: str) -> None:
        self._directory = directory
        self._hooked: tuple[Any, Any] | None = None

    def __call__(self, encoded: bytes) -> None:
        # Looked for at each event, because `Task.init` may come after the writer.
        self._hooked = self._hooked or self._find_hooked()
        if self._hooked is not None:
            file_writer, event_class = self._hooked
            event = event_class.FromString(encoded)
            file_writer.add_event(event, event.step, event.wall_time)

    def _find_hooked(self) -> tuple[Any, Any] | None:
        for module in filter(None, map(sys.modules.get, _WRITER_MODULES)):
            if hasattr(getattr(module, "FileWriter", None), "clearml"):
                file_writer = module.FileWriter.__new__(module.FileWriter)
                file_writer.event_writer = _Drain(self._directory)
                return file_writer, module.event_pb2.Event
        return None


class _Drain:
    """Stands where the original's event writer would: the event is already in our file."""

    def __init__(self, directory: str) -> None:
        self._directory = directory

    def get_logdir(self) -> str:
        return self._directory

    def add_event(self, event: object) -> None:
        pass
