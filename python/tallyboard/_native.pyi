"""The Rust extension. Arrays of edges (float64) and counts (uint64) cross as native bytes."""

from collections.abc import Callable, Sequence
from typing import TypeAlias, final

__all__ = [
    "MAX_BINS",
    "MAX_PIXELS",
    "MAX_RECORD_BYTES",
    "VERSION",
    "Array",
    "Batch",
    "Bins",
    "EventLog",
    "Histogram",
    "TallyboardWarning",
    "configure",
    "frame",
    "kernels",
    "png",
    "reduce",
    "reduce_all",
    "runtime",
    "tile",
]

MAX_BINS: int
MAX_PIXELS: int
MAX_RECORD_BYTES: int
VERSION: str

# min, max, num, sum, sum_squares, nan_count, inf_count. With num 0, min is inf and max is -inf.
_Stats: TypeAlias = tuple[float, float, int, float, float, int, int]

class TallyboardWarning(UserWarning): ...

@final
class Array:
    """Borrowed host memory. `dtype` is a name, or the float32 values of all 256 bytes."""

    @staticmethod
    def of_buffer(source: object, dtype: str | bytes, swapped: bool) -> Array: ...
    @staticmethod
    def of_dlpack(capsule: object, dtype: str | bytes, stored_bytes: int) -> Array: ...

@final
class Bins:
    """A checked rule for choosing edges."""

    @staticmethod
    def tensorflow() -> Bins: ...
    @staticmethod
    def equal(bins: int) -> Bins: ...
    @staticmethod
    def histc(bins: int, min: float, max: float) -> Bins: ...
    @staticmethod
    def edges(edges: bytes) -> Bins: ...
    @staticmethod
    def default_edges() -> list[float]: ...
    @property
    def needs_extent(self) -> bool:
        """Whether the edges depend on the range of the data."""
    def over(self, min: float, max: float) -> Bins:
        """This rule for a part of a whole whose finite values run from `min` to `max`."""

@final
class Histogram:
    """All edges and all counts, with the statistics."""

    def __new__(cls, edges: bytes, counts: bytes, stats: _Stats) -> Histogram: ...
    @property
    def edges(self) -> bytes: ...
    @property
    def counts(self) -> bytes: ...
    @property
    def stats(self) -> _Stats: ...
    def merged(self, other: Histogram) -> Histogram: ...
    def coarsened(self, max_bins: int) -> Histogram: ...

def reduce(array: Array, bins: Bins) -> Histogram: ...
def reduce_all(jobs: Sequence[tuple[Array, Bins]]) -> list[Histogram | Exception]: ...
def tile(images: object, rows: int, columns: int) -> tuple[bytes, list[int]]:
    """A uint8 or float32 NHWC buffer on a grid: its samples, and height, width and channels."""

def png(images: object, rows: int, columns: int) -> tuple[bytes, list[int]]:
    """The same as a PNG file."""

def frame(data: bytes) -> bytes:
    """`data` with the length and the checksums of a record around it."""

@final
class Batch:
    def __enter__(self) -> None: ...
    def __exit__(self, kind: object, error: object, traceback: object, /) -> None: ...

@final
class EventLog:
    """Appends events to the files of one directory; with no directory, checks and drops them.

    The first file is created on first use, and so is the next one after `close`. Steps go through
    `int()`, and a `time` of None means now.
    """

    def __new__(cls, directory: str | None, host: str, suffix: str, purge: object) -> EventLog: ...
    def open(self) -> str | None:
        """The path of the current file, which is created if there is none."""
    def flush(self) -> None: ...
    def close(self) -> None: ...
    def batch(self) -> Batch: ...
    def set_tap(self, tap: Callable[[bytes], object] | None) -> None:
        """`tap` gets each encoded event once it is logged. It must not refer to this log."""
    def scalar(self, tag: object, value: float, step: object, time: object) -> None: ...
    def described_scalar(
        self, tag: object, value: float, name: str, description: str, step: object, time: object
    ) -> None: ...
    def tensor_scalar(
        self, tag: object, value: float, double_precision: bool, step: object, time: object
    ) -> None: ...
    def text(self, tag: object, text: str, step: object, time: object) -> None: ...
    def image(
        self, tag: object, file: bytes, shape: Sequence[int], step: object, time: object
    ) -> None: ...
    def histogram(self, tag: object, of: Histogram, step: object, time: object) -> bool:
        """Returns False, having written nothing, if no bucket holds a value."""
    def raw_histogram(
        self,
        tag: object,
        stats: Sequence[float],
        limits: bytes,
        counts: bytes,
        step: object,
        time: object,
    ) -> None: ...
    def event(self, encoded: bytes) -> None:
        """Logs an encoded Event, unchecked."""
    @staticmethod
    def check_tag(tag: object) -> str:
        """The tag as it would be written, or the error that writing it would raise."""
    @staticmethod
    def check_moment(step: object, time: object) -> tuple[int, float]:
        """The same for a step and a wall time."""

def runtime() -> tuple[str, int]: ...
def kernels() -> list[str]: ...
def configure(kernel: str, threads: int) -> None: ...
