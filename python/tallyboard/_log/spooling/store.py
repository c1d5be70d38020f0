"""An object store, through fsspec, as the destination of a spool."""

from __future__ import annotations

import os
import posixpath
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from itertools import accumulate
from typing import Any

from tallyboard._log.spooling.destination import CannotContinue, Destination
from tallyboard._log.spooling.driver_process import DriverProcess
from tallyboard._log.spooling.mount import BUCKET_REWRITE_SECONDS
from tallyboard._log.urls import without_password

_GOOGLE = ("gs://", "gcs://")
# Uploaded to find out whether keys can write, if they may not list.
_PROBE = ".tallyboard-probe"

# gcsfs uses gRPC, which crashes in a child that was forked after its first use.
_gcsfs_is_inherited = False


class Store(Destination):
    """The objects below one URL. An object is extended by replacing it with a longer copy."""

    appends, resends = False, True

    def __init__(self, url: str) -> None:
        self.address = url
        self.rewrite_seconds = BUCKET_REWRITE_SECONDS if url.startswith(_GOOGLE) else 0.0
        self._may_list = True
        self.shown = without_password(url)
        # By process. A child keeps its parent's: dropping one would close sockets that they share.
        self._connections: dict[tuple[int, bool], tuple[Any, str]] = {}

    def check(self) -> set[str] | None:
        """The names at the top if the keys may list them, or an error that says what is missing."""
        try:
            _, root = self._connection()
        except ImportError as error:
            raise ImportError(
                f"the driver for {self.shown} is missing ({error}); "
                "the extra tallyboard[remote] has those for s3:// and gs://: fsspec, s3fs and gcsfs"
            ) from error
        except ValueError as error:
            raise ValueError(f"{self.shown} cannot be a log directory: {error}") from error
        if not root:
            raise ValueError(f"{self.shown} cannot be a log directory: it names no bucket")
        names = set(self.sizes(""))
        if not self._may_list or not (names or self._shows_its_bucket()):
            try:
                self._try_writing()
            except FileNotFoundError as error:
                bucket = f"the bucket {root.partition('/')[0]!r}"
                missing = "the repository" if self.address.startswith("hf://") else bucket
                raise FileNotFoundError(f"{missing} of {self.shown} does not exist") from error
        return names if self._may_list else None

    def sizes(self, directory: str) -> dict[str, int]:
        """The size of each entry of a directory, which need not exist. Empty if that is denied."""
        self._may_list = True
        try:
            with suppress(FileNotFoundError), self._failing_as("list"):
                file_system, path = self._locate(directory)
                file_system.invalidate_cache(path)
                entries = file_system.ls(path, detail=True)
                return {posixpath.basename(e["name"].rstrip("/")): e["size"] or 0 for e in entries}
        except PermissionError:
            self._may_list = False
        return {}

    def get(self, name: str) -> bytes | None:
        """An object's contents, or None if there is no such object."""
        with suppress(FileNotFoundError), self._failing_as("read from"):
            file_system, path = self._locate(name)
            file_system.invalidate_cache(posixpath.dirname(path))
            return bytes(file_system.cat_file(path))
        return None

    def head(self, name: str, size: int) -> bytes:
        """Requests the start of the object."""
        with self._failing_as("read from"):
            file_system, path = self._locate(name)
            return bytes(file_system.cat_file(path, start=0, end=size))

    def put(self, name: str, contents: bytes) -> None:
        """Creates or replaces an object."""
        with self._failing_as("write to"):
            file_system, path = self._locate(name)
            # Other paths start with a bucket, which `makedirs` would create.
            if path.startswith("/"):
                file_system.makedirs(posixpath.dirname(path), exist_ok=True)
            file_system.pipe_file(path, contents)

    def extend(self, name: str, start: int, contents: bytes, *, exists: bool) -> None:
        """Replaces the object. Some keys may only create objects."""
        try:
            self.put(name, contents)
        except PermissionError as error:
            # An earlier attempt may have succeeded without saying so.
            kept = self.sizes(posixpath.dirname(name)).get(posixpath.basename(name))
            if exists or kept is not None:
                raise CannotContinue(kept) from error
            raise

    def _shows_its_bucket(self) -> bool:
        """Whether a directory above the URL can be seen, which saves a trial upload.

        Keys that are limited to a prefix may not look at their bucket, or may find it empty. On
        the Hugging Face Hub, a repository's name has two or three parts, and fewer are an error.
        """
        file_system, root = self._connection()
        if root.startswith("/"):
            return True
        for path in accumulate(root.split("/"), posixpath.join):
            with suppress(OSError), self._failing_as("reach"):
                if file_system.info(path):
                    return True
        return False

    def _try_writing(self) -> None:
        self.put(name := f"{_PROBE}-{os.urandom(4).hex()}", b"")
        with suppress(OSError), self._failing_as("delete from"):
            file_system, path = self._locate(name)
            file_system.rm_file(path)

    def _locate(self, name: str) -> tuple[Any, str]:
        file_system, root = self._connection()
        return file_system, posixpath.join(root, name) if name else root

    def _connection(self) -> tuple[Any, str]:
        from fsspec.core import url_to_fs

        key = (os.getpid(), is_exiting())
        if key not in self._connections:
            file_system: Any
            # Drivers close the sessions of their cached instances in exit handlers of their own.
            options = {"skip_instance_cache": True} if is_exiting() else {}
            if _gcsfs_is_inherited and self.address.startswith(_GOOGLE):
                root = (file_system := DriverProcess(self.address)).root
            else:
                file_system, root = url_to_fs(self.address, **options)
            if is_exiting() and file_system.async_impl:
                _prepare_for_exit(file_system.loop)
            self._connections[key] = file_system, root.rstrip("/") or root
        return self._connections[key]

    @contextmanager
    def _failing_as(self, action: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._connections.pop((os.getpid(), True), None)
            kind = FileNotFoundError if isinstance(error, FileNotFoundError) else OSError
            kind = PermissionError if _is_forbidden(error) else kind
            raise kind(f"cannot {action} {self.shown}: {type(error).__name__}: {error}") from error


def _is_forbidden(error: Exception) -> bool:
    """Whether the store has refused the keys. Only s3fs raises PermissionError for that."""
    # adlfs passes on Azure's errors, which have the status. The Hub's have a response with it.
    statuses = (
        getattr(each, "status_code", None) for each in (error, getattr(error, "response", None))
    )
    # gcsfs raises a plain OSError.
    return (
        isinstance(error, PermissionError)
        or HTTPStatus.FORBIDDEN in statuses
        or str(error).startswith("Forbidden")
    )


def is_exiting() -> bool:
    """Whether the main thread has ended. Other threads and exit handlers may still log."""
    return not threading.main_thread().is_alive()


def _prepare_for_exit(loop: Any) -> None:
    """Keeps fsspec's event loop usable once the main thread has ended."""
    from concurrent.futures import Future, ThreadPoolExecutor

    class Inline(ThreadPoolExecutor):
        def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
            future: Future[Any] = Future()
            try:
                future.set_result(fn(*args, **kwargs))
            except Exception as error:
                future.set_exception(error)
            return future

    def report(loop: Any, context: dict[str, Any]) -> None:
        # It is too late for drivers to register the handlers that would close their sessions.
        if not context["message"].startswith("Unclosed"):
            loop.default_exception_handler(context)

    # Thread pools refuse work from now on, and asyncio looks up hosts in one.
    loop.set_default_executor(Inline())
    if loop.get_exception_handler() is None:
        loop.set_exception_handler(report)


def _note_fork() -> None:
    global _gcsfs_is_inherited
    _gcsfs_is_inherited = "gcsfs" in sys.modules


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)
