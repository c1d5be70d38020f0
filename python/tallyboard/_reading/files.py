"""The runs below a path or a URL, and their event files."""

import errno
import functools
import heapq
import itertools
import os
import posixpath
import stat
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeAlias

from tallyboard._log.urls import local_path_of, without_password
from tallyboard._native import EVENT_FILE_MARK

Location: TypeAlias = str | bytes | os.PathLike[Any]
# Takes an offset and a size. It returns less only at the end of the file.
Read: TypeAlias = Callable[[int, int], bytes]


@dataclass(frozen=True)
class EventFile:
    """A local file, with its size when it was found. Bytes added since then are not read."""

    # A window fits the CPU's cache, and takes well under a millisecond.
    window: ClassVar[int] = 1 << 18

    path: str
    shown: str
    size: int

    @functools.cached_property
    def name(self) -> str:
        """The last part of the path."""
        return os.path.basename(self.path)

    @contextmanager
    def opened(self) -> Iterator[Read]:
        """A function that reads from the file."""
        with open(self.path, "rb") as file:

            def read(offset: int, size: int) -> bytes:
                file.seek(offset)
                return file.read(size)

            yield read


@dataclass(frozen=True)
class _RemoteFile(EventFile):
    window: ClassVar[int] = 1 << 24

    file_system: Any

    @contextmanager
    def opened(self) -> Iterator[Read]:
        def read(offset: int, size: int) -> bytes:
            with _failing_as_os_error(self.shown):
                return bytes(self.file_system.cat_file(self.path, start=offset, end=offset + size))

        yield read


@dataclass(frozen=True)
class Run:
    """A directory with event files, in the order of their names."""

    parts: tuple[str, ...]
    files: list[EventFile]
    # Each file that is left out because it is a copy, with the file that has all of its records.
    copies: list[tuple[EventFile, EventFile]] = field(default_factory=list)
    # For each directory of the tree that links lead to, the paths of those links.
    links: dict[tuple[str, ...], list[tuple[str, ...]]] = field(default_factory=dict, repr=False)

    @property
    def name(self) -> str:
        """The directory, relative to the top one, which is ".". It is always valid Unicode."""
        return _name_of(self.parts)

    def is_in(self, selection: Callable[[str], bool]) -> bool:
        """Whether its name is selected, or a name that it has through a link."""
        paths = [self.parts]
        for depth in range(1, len(self.parts) + 1):
            paths += [link + self.parts[depth:] for link in self.links.get(self.parts[:depth], ())]
        # Each name is tried, because a selection notes the patterns that have matched.
        return sum(selection(_name_of(path)) for path in paths) > 0


def _name_of(parts: tuple[str, ...]) -> str:
    return ("/".join(parts) or ".").encode(errors="backslashreplace").decode()


def find_runs(location: Location, unreadable: Callable[[OSError], None]) -> list[Run]:
    """The runs by name. An error at `location` itself is raised, and others go to `unreadable`."""
    name = os.fsdecode(location)
    path = local_path_of(name)
    directories, links = defaultdict(list), dict[tuple[str, ...], list[tuple[str, ...]]]()
    found = _remote_files(name) if path is None else _local_files(path, links, unreadable)
    for parts, file in sorted(found, key=lambda each: (each[0], len(each[1].name), each[1].name)):
        directories[parts].append(file)
    return [Run(parts, in_order(files), links=links) for parts, files in directories.items()]


def in_order(files: list[EventFile]) -> list[EventFile]:
    """By name as in TensorBoard, except that a prefix such as "Copy of" does not count.

    torch's counter at the end of a name has no fixed width, so it is sorted as a number.
    """
    if len(files) == 1:
        return files

    def ending(file: EventFile) -> str:
        return file.name.partition(EVENT_FILE_MARK)[2]

    alike = itertools.groupby(sorted(files, key=ending), lambda f: ending(f).rstrip("0123456789"))
    return [file for _, group in alike for file in sorted(group, key=lambda f: len(ending(f)))]


def _local_files(
    top: str,
    links: dict[tuple[str, ...], list[tuple[str, ...]]],
    unreadable: Callable[[OSError], None],
) -> Iterator[tuple[tuple[str, ...], EventFile]]:
    """Visits each directory once, and adds the other ways to it to `links`."""
    status = os.stat(top)
    if stat.S_ISREG(status.st_mode):
        open(top, "rb").close()
        yield (), EventFile(top, top, status.st_size)
        return
    real_top = os.path.join(os.path.realpath(top), "")
    visited: dict[str, tuple[str, ...]] = {}
    # The way with the fewest links names a directory, and then the way with its real name.
    pending: list[tuple[int, bool, tuple[str, ...], str, str]] = [(0, False, (), top, real_top)]
    while pending:
        links_taken, _, parts, directory, real = heapq.heappop(pending)
        if visited.setdefault(real, parts) != parts:
            links.setdefault(visited[real], []).append(parts)
            continue
        try:
            entries = list(os.scandir(directory))
        except OSError as error:
            if error.errno == errno.ENOMEM:  # The directory is not at fault.
                raise MemoryError(f"cannot list {directory}") from error
            if not parts:
                raise
            unreadable(error)
            continue
        for entry in entries:
            try:
                if entry.is_dir():
                    target = plain = f"{real}{entry.name}{os.sep}"
                    # A junction on Windows is a link that `is_symlink` does not know.
                    if entry.is_symlink() or os.name == "nt":
                        target = os.path.join(os.path.realpath(entry.path), "")
                    if real.startswith(target) or real_top.startswith(target):
                        continue  # A link that leads back up.
                    is_renamed = not target.endswith(f"{os.sep}{entry.name}{os.sep}")
                    way = links_taken + (target != plain), is_renamed, (*parts, entry.name)
                    heapq.heappush(pending, (*way, entry.path, target))
                # The entry's own size can be stale on Windows while the file is open.
                elif EVENT_FILE_MARK in entry.name and stat.S_ISREG(
                    (status := os.stat(entry.path)).st_mode
                ):
                    yield parts, EventFile(entry.path, entry.path, status.st_size)
            except OSError as error:
                if EVENT_FILE_MARK in entry.name:
                    unreadable(error)


def _remote_files(url: str) -> Iterator[tuple[tuple[str, ...], EventFile]]:
    shown = without_password(url)
    with _failing_as_os_error(shown):
        from fsspec.core import url_to_fs

        file_system, root = url_to_fs(url)
        root = root.rstrip("/") or root
        file_system.invalidate_cache()
        if (info := file_system.info(root))["type"] == "file":
            yield (), _RemoteFile(root, shown, int(info["size"]), file_system)
            return
        for path, info in file_system.find(root, detail=True).items():
            if EVENT_FILE_MARK in posixpath.basename(path):
                below = path.removeprefix(root).strip("/")
                address = f"{shown.rstrip('/')}/{below}"
                file = _RemoteFile(path, address, int(info["size"]), file_system)
                yield tuple(below.split("/")[:-1]), file


@contextmanager
def _failing_as_os_error(shown: str) -> Iterator[None]:
    """Each driver has exceptions of its own."""
    try:
        yield
    except ImportError as error:
        raise ImportError(
            f"the driver for {shown} is missing ({error}); "
            "the extra tallyboard[remote] has those for s3:// and gs://"
        ) from error
    except MemoryError:
        raise
    except FileNotFoundError as error:
        raise FileNotFoundError(f"{shown} does not exist") from error
    except Exception as error:
        kind = PermissionError if isinstance(error, PermissionError) else OSError
        reason = without_password(f"{type(error).__name__}: {error}")
        raise kind(f"cannot read {shown}: {reason}") from error
