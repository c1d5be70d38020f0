"""The Rust extension. Arrays of edges (float64) and counts (uint64) cross as native bytes."""

import sys
from collections.abc import Callable, Sequence
from typing import Any, Final, Literal, final

EVENT_FILE_MARK: str
MAX_BINS: int
MAX_PIXELS: int
MAX_RECORD_BYTES: int
RECORD_HEADER_BYTES: int
VERSION: str

class TallyboardWarning(UserWarning): ...

@final
class Array:
    """Borrowed host memory. `dtype` is a name, or the float32 values of all 256 bytes."""

    @staticmethod
    def of_buffer(source: object, dtype: str | bytes, swapped: bool) -> Array: ...
    @staticmethod
    def of_plain_tensor(tensor: object) -> Array | None: ...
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
    def plan(
        self, dtype: str | bytes
    ) -> tuple[bytes, Literal["search", "open-ended", "float32", "float64"]]:
        """The edges for values of `dtype`, and how to find a bucket: see `Formula` in the core."""

@final
class Statistics:
    """Of the finite values, and how many others there were. With none, min is inf and max -inf."""

    def __new__(
        cls,
        min: float,
        max: float,
        num: int,
        sum: float,
        sum_squares: float,
        nan_count: int = 0,
        inf_count: int = 0,
    ) -> Statistics: ...
    min: Final[float]
    max: Final[float]
    num: Final[int]
    sum: Final[float]
    sum_squares: Final[float]
    nan_count: Final[int]
    inf_count: Final[int]
    not_finite: Final[int]

@final
class Histogram:
    """All edges and all counts, with the statistics."""

    def __new__(cls, edges: bytes, counts: bytes, stats: Statistics) -> Histogram: ...
    edges: Final[bytes]
    counts: Final[bytes]
    buckets: Final[int]
    stats: Final[Statistics]
    def trimmed(self) -> tuple[bytes, bytes]:
        """The right edges and the counts that a record has."""
    def merged(self, other: Histogram) -> Histogram: ...
    def coarsened(self, max_bins: int) -> Histogram: ...

@final
class Measured:
    """What `measure` found. Each measure but `stats` is None unless it was asked for."""

    stats: Final[Statistics]
    histogram: Final[Histogram | None]
    # How many values are not NaN, are zero, round to zero in float16, and do not overflow it. Then
    # how many round to zero in e4m3 and e5m2, with the largest finite magnitude scaled to fit.
    magnitudes: Final[list[int] | None]
    # How many channels are not all zero, the highest peak, the peak at rank
    # `max(channels // 10, 1)`, and the first index of the highest. NaN ranks highest.
    # None for an empty array.
    channels: Final[tuple[int, float, float, int] | None]
    fingerprint: Final[bytes | None]
    # Each channel's peak, as float32. One stands for all channels of a broadcast axis.
    peaks: Final[bytes | None]

def measure(
    jobs: list[tuple[Array, Bins | None, bool, int | None]], fingerprints: bool = False
) -> list[Measured | Exception]:
    """A job is an array, its bins, whether to count magnitudes, and the channel axis."""

def fingerprints(jobs: list[tuple[Array, int]]) -> list[bytes | Exception]:
    """A job is a part of an array, and the row-major position of its first element in the whole.

    A result has the checksum and the number of values that are not finite, as uint64. Then come
    the sum of squares and the sketch, as float64.
    """

def distances(pairs: list[tuple[Array, Array]]) -> list[tuple[float, int] | Exception]:
    """For arrays of one shape and dtype, the 2-norm of `a - b` and its count of non-zero values.

    NaN and infinity spoil the norm.
    """

def reduce(array: Array, bins: Bins) -> Histogram: ...
def reduce_all(jobs: list[tuple[Array, Bins]]) -> list[Histogram | Exception]: ...
def statistics_of(array: Array) -> Statistics: ...
def size_of(array: Array) -> tuple[float, float, int]:
    """The largest magnitude and the 2-norm, which NaN and infinity spoil, and the count."""

def sizes_of(arrays: list[Array]) -> list[tuple[float, float, int]]: ...
def count_up_to(array: Array, limits: list[float]) -> list[int]:
    """For each of six limits, the number of values whose magnitude is at most that."""

def power_sums(array: Array, centre: float) -> list[float]:
    """The sums of the first three powers of each finite value's distance from `centre`."""

def select(array: Array, low: float, high: float, most: int) -> tuple[float, float, bytes]:
    """Of the values in a closed range: min, max, and all as float64 if they are at most `most`."""

def tile(images: object, rows: int, columns: int) -> tuple[bytes, list[int]]:
    """A uint8 or float32 NHWC buffer on a grid: its samples, and height, width and channels."""

def png(images: object, rows: int, columns: int) -> tuple[bytes, list[int]]:
    """The same as a PNG file."""

def frame(data: bytes) -> bytes:
    """`data` with the length and the checksums of a record around it."""

def declared_size(records: bytes) -> int | None:
    """The size that the first record's header gives, unless that is cut short or damaged."""

def whole_prefix(records: bytes) -> int:
    """How many bytes at the start are whole records."""

def seconds_of(name: str) -> int | None: ...
def numbered_name(stem: str, counter: int, suffix: str) -> str: ...
def stem_for_copies(name: str, after: str, token: str) -> tuple[str, str]:
    """The stem and the suffix for copies of the event file `name` that sort after `after`."""

@final
class Pace:
    """The verdict on a mount, from the time that its appends take."""

    slowness: Final[str | None]
    def __new__(cls, mount_point: str) -> Pace: ...
    def check_mounted(self) -> None:
        """Raises OSError if the mount was there at an earlier look, and is not now."""
    def try_out(self, path: str) -> float:
        """Times appends to a new scratch file, and returns their median in seconds."""

@final
class Batch:
    def __enter__(self) -> None: ...
    def __exit__(self, kind: object, error: object, traceback: object, /) -> None: ...

@final
class EventLog:
    """Appends events to the files of `directory`, or else of `spool`. With neither, drops them.

    With a `pace`, the directory is on a mount. The first file is created on first use, and so is
    the next one after `close`. Steps go through `int()`, and a `time` of None means now.
    """

    def __new__(
        cls,
        directory: str | None,
        host: str,
        suffix: str,
        purge: object,
        spool: str | None = None,
        pace: Pace | None = None,
    ) -> EventLog: ...
    def open(self, pin: bool = False) -> str | None:
        """The current file, which is created if there is none. `pin` keeps a spool's file whole."""
    def flush(self) -> None: ...
    def close(self) -> None: ...
    def publish(self, end_from: int) -> None:
        """Closes a direct file's descriptor. A file of `end_from` bytes or more is finished."""
    def named_like_its_files(self, name: str) -> bool: ...
    def is_spooled(self) -> bool: ...
    def should_divert(self) -> bool:
        """Whether the mount has been found slow, and the log has yet to move to its spool."""
    def divert(self) -> None: ...
    def give_up_spool(self) -> None: ...
    def close_left_behind(self) -> None:
        """After `divert`, closes the file on the mount."""
    def batch(self) -> Batch: ...
    def set_tap(self, tap: Callable[[bytes], object] | None) -> None:
        """`tap` gets each encoded event once it is logged. It must not refer to this log."""
    def set_ready(self, guards: Sequence[tuple[object, str, object]] | None) -> None:
        """The log is ready while each guard's owner has that value as its item or attribute."""
    def is_ready(self) -> bool: ...
    def plain_scalar(self, tag: object, value: object, step: object, time: object) -> bool:
        """`scalar`, if the log is ready and no argument needs converting or refusing."""
    def plain_histogram(self, tag: object, values: object, step: object, time: object) -> bool:
        """The same for the default histogram of a small CPU tensor."""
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
    def histograms(
        self, all: Sequence[tuple[str, Histogram]], step: object, time: object
    ) -> list[bool]:
        """`histogram` for each tag. After an error, none is in the log."""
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

@final
class Merge:
    """The state of reading a run's files, by wall time or else one after another."""

    def __new__(cls, by_time: bool) -> Merge: ...
    def extend(self, files: list[tuple[str, int]]) -> None:
        """Gives each file's name and size. Later calls may have larger sizes and more files."""
    def run(
        self, sink: Columns | Overview | Audit | Rewrite
    ) -> tuple[tuple[int, int, int, int] | None, list[tuple[int, int, int, str]]]:
        """Gives `sink` records. Returns the fields of the core's `Wanted` and of each `Damage`."""
    def supply(self, window: bytes, file_size: int) -> None:
        """Hands over the wanted bytes."""
    @property
    def has_records(self) -> bool: ...
    def torn_tails(self) -> list[int]:
        """For each file, the size of the unfinished record at its end."""

@final
class Numbers:
    """A writable buffer of native numbers."""

    if sys.version_info >= (3, 12):
        def __buffer__(self, flags: int, /) -> memoryview: ...

@final
class Columns:
    """Collects the points of the plugin `kind`, run after run."""

    def __new__(cls, kind: str, wanted: Callable[[str], bool], superseded: bool) -> Columns: ...
    def end_run(self) -> tuple[int, list[tuple[str, int, int, str]]]:
        """How many rows the run has, and what was left out.

        That is, for each tag: its name, how many values are superseded and unusable, and why.
        """
    def take_rows(self) -> tuple[list[str], Any, Any, Any, Any, list[Any]]:
        """The fields of the core's `Rows`, with `Numbers` for the four columns."""

@final
class Overview:
    def __new__(cls) -> Overview: ...
    def end_pass(self) -> bool:
        """Whether the run must be read again."""
    def left_out(self) -> list[tuple[str, int, int, str]]: ...
    def lines(self) -> list[tuple[str, str, int, int, float | None, int, list[float]]]:
        """Tag, kind, count, last step, last value, bytes and a coarse curve."""

@final
class Audit:
    def __new__(cls) -> Audit: ...
    def end_pass(self) -> bool: ...
    def left_out(self) -> list[tuple[str, int, int, str]]: ...
    def files(self) -> list[tuple[int, bool, int, int]]:
        """The fields of the core's `FileFacts`."""
    def spans(self) -> list[tuple[int, float, float]]:
        """For each writer: the number of its file, and when it began and ended."""
    def problems(self) -> list[tuple[str, str, int]]:
        """The name of a `Problem` of the core, a tag, and how many values have it."""
    def would_lose_most(self) -> bool: ...
    def experiment_columns(self) -> list[str] | None: ...

@final
class Rewrite:
    """Takes a run in passes. `edit` gives a tag's new name and stride, or None to drop it."""

    def __new__(
        cls, edit: Callable[[str], tuple[str, int] | None], superseded: bool
    ) -> Rewrite: ...
    def end_pass(self) -> bool: ...
    def take_output(self) -> Any:
        """The next bytes of the copy, as `Numbers`."""
    def outcome(self) -> tuple[int, int, list[tuple[str, int, int, str]]]:
        """How many values were kept and dropped, and what else was left out."""

def know_tensors(types: Sequence[type], table: object, flags_of: Callable[..., object]) -> None:
    """Lets the `plain_*` methods read tensors, through DLPack's table of functions."""

def runtime() -> tuple[str, int]: ...
def kernels() -> list[str]: ...
def configure(kernel: str, threads: int) -> None: ...
def times_borrowed() -> int:
    """How often torch's OpenMP team has done the work."""
