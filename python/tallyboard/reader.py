"""Reads the event files of any writer back, as columns for pandas, polars or pyarrow."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tallyboard import _native
from tallyboard._analysis.diff.compare import compare
from tallyboard._analysis.diff.plain import Diff
from tallyboard._histogram.value import wrap
from tallyboard._reading.files import Location
from tallyboard._reading.findings import finding_columns, read_findings
from tallyboard._reading.hparams import read_hparams
from tallyboard._reading.layers import layer_columns
from tallyboard._reading.listener import Listener
from tallyboard._reading.names import Patterns, Selection
from tallyboard._reading.sifting import selected_runs
from tallyboard._reading.table import Table, objects, read_table
from tallyboard._snapshot import stored

__all__ = ["diff", "findings", "histograms", "hparams", "images", "layers", "scalars", "texts"]


def scalars(
    path: Location, *, tags: Patterns = None, runs: Patterns = None, superseded: bool = False
) -> dict[str, NDArray[Any]]:
    """The scalars, as the numpy columns `run`, `tag`, `step`, `wall_time` and `value`.

    `path` is an event file, a tree of runs or a URL. `tags` and `runs` are each a glob pattern or
    a list of them. Rows come run by run, in the order in which they were logged.

    Points that a restart superseded are left out unless `superseded` is true. Those, and any
    damage that is skipped, are counted in a `TallyboardWarning`.
    """
    table = _read("scalars", path, tags, runs, superseded)
    return table.columns(table.numbers)


def histograms(
    path: Location, *, tags: Patterns = None, runs: Patterns = None, superseded: bool = False
) -> dict[str, NDArray[Any]]:
    """Like `scalars`. Each value is a `Histogram`.

    A record that cannot be one, for example because its counts are not whole, gives an array with
    a row for each bucket: the left edge, the right edge and the count.
    """
    table = _read("histograms", path, tags, runs, superseded)
    values = [
        wrap(point) if isinstance(point, _native.Histogram) else np.frombuffer(point).reshape(-1, 3)
        for point in table.points
    ]
    return table.columns(objects(values))


def texts(
    path: Location, *, tags: Patterns = None, runs: Patterns = None, superseded: bool = False
) -> dict[str, NDArray[Any]]:
    """Like `scalars`. Each value is a str. A list or table of strings gives a row for each."""
    table = _read("text", path, tags, runs, superseded)
    return table.columns(objects(table.points) if table.points else np.empty(0, str))


def images(
    path: Location, *, tags: Patterns = None, runs: Patterns = None, superseded: bool = False
) -> dict[str, NDArray[Any]]:
    """Like `scalars`. Each value is the bytes of one PNG, GIF or JPEG file."""
    table = _read("images", path, tags, runs, superseded)
    return table.columns(objects(table.points) if table.points else np.empty(0, bytes))


def hparams(
    path: Location,
    *,
    tags: Patterns = None,
    runs: Patterns = None,
    superseded: bool = False,
    inherit: bool = False,
) -> dict[str, NDArray[Any]]:
    """Like `scalars`, with a row for each hyperparameter. Its name is in `tag`.

    Each value is a float, a str or a bool. A run's later value for a name supersedes the earlier.

    With `inherit`, a run also gets the hyperparameters of the runs above it, so that the rows join
    those of `scalars` on `run`. A Monitor logs them in `x`, and its curves in `x/train`.
    """
    wanted_runs, wanted = Selection(runs, "runs"), Selection(tags, "tags")
    table = read_hparams(
        path, wanted_runs, wanted, Listener(), superseded=superseded, inherit=inherit
    )
    return table.columns(objects(table.points))


def layers(
    path: Location, *, runs: Patterns = None, superseded: bool = False
) -> dict[str, NDArray[Any]]:
    """What a Monitor measured of each tensor at its distribution steps.

    The columns are `run`, `step`, `kind`, `name` and `call`, and one of float64 for each measure,
    with NaN where it was not taken. The rows of a step are in the order of computation.
    """
    return layer_columns(_read(stored.PLUGIN, path, stored.TAG, runs, superseded), Listener())


def findings(
    path: Location, *, runs: Patterns = None, superseded: bool = False
) -> dict[str, NDArray[Any]]:
    """The warnings and notes that a Monitor has stored, run by run, in the order of finding.

    The columns are `run`, and the fields of a `tallyboard.training.Finding`: `check`, `level`,
    `subject`, `step` and `message`.
    """
    listener = Listener()
    found = selected_runs(path, Selection(runs, "runs"), listener)
    return finding_columns(read_findings(found, superseded, listener))


def diff(
    a: Location,
    b: Location,
    *,
    exact: bool = False,
    noise: Location | None = None,
    tags: Patterns = None,
    rtol: float | None = None,
) -> Diff:
    """Where two runs first differ: the dict that `tallyboard diff --json` prints.

    Its `verdict` is "identical", "rounding" or "different", and `step`, `kind` and `name` say
    where. Its keys are also attributes, and as a string it is the command's text. The options are
    the command's. Raises ValueError if the runs have nothing in common.
    """
    return Diff(compare(a, b, exact=exact, noise=noise, patterns=tags, rtol=rtol))


def _read(kind: str, path: Location, tags: Patterns, runs: Patterns, superseded: bool) -> Table:
    wanted, listener = Selection(tags, "tags"), Listener()
    found = selected_runs(path, Selection(runs, "runs"), listener)
    return read_table(found, kind, wanted, superseded, listener)
