"""What a spool is carried to: a mounted directory or an object store."""

from abc import ABC, abstractmethod


class CannotContinue(Exception):
    """A file takes no more. It has the first `kept` bytes that it was given, if that is known."""

    def __init__(self, kept: int | None) -> None:
        self.kept = kept


class Destination(ABC):
    """The files below one path or URL. Names are relative to it, with `/` between their parts.

    Every failure is an OSError.
    """

    # The path or URL, and the same as messages may show it.
    address: str
    shown: str
    # Whether `extend` needs only a file's new bytes. Otherwise it needs all of them.
    appends: bool
    # Whether extending a file may send all of it again, so that files should be short.
    resends: bool
    # Whether a file can be extended at all, as far as is known.
    continues = True
    # Whether to carry every second. Otherwise each write has a price, and `flush_secs` applies.
    is_prompt = False
    # The least time between two writes to one file.
    rewrite_seconds = 0.0

    @abstractmethod
    def check(self) -> set[str] | None:
        """Raises if nothing can be written here. Returns the names at the top, if it knows them."""

    @abstractmethod
    def sizes(self, directory: str) -> dict[str, int]:
        """The entries of a directory, which need not exist. Without `appends`, with their sizes."""

    @abstractmethod
    def get(self, name: str) -> bytes | None:
        """A file's contents, or None if there is no such file."""

    @abstractmethod
    def put(self, name: str, contents: bytes) -> None:
        """Creates or replaces a file."""

    @abstractmethod
    def extend(self, name: str, start: int, contents: bytes, *, exists: bool) -> None:
        """Makes `contents` the file's bytes from `start` on. Repeating the call does no harm.

        `exists` says that an earlier call for this name has succeeded.
        """

    @abstractmethod
    def head(self, name: str, size: int) -> bytes:
        """A file's first `size` bytes, or all of a shorter one."""
