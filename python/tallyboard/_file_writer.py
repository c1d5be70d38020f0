"""The object that frameworks find at `writer.file_writer`."""

from typing import Self

from tallyboard._event_writer import EventWriter


class FileWriter:
    """Writes events to one directory."""

    event_writer: EventWriter

    @classmethod
    def _over(cls, event_writer: EventWriter) -> Self:
        self = cls.__new__(cls)
        self.event_writer = event_writer
        return self

    def get_logdir(self) -> str:
        """The directory that is written to."""
        return self.event_writer.get_logdir()

    def flush(self) -> None:
        """Writes what a batch holds back; everything else is already with the OS."""
        self.event_writer.flush()

    def close(self) -> None:
        """Finishes the current file. A later event starts a new one."""
        self.event_writer.close()
