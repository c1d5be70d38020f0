"""The one way to reduce many tensors: submit the work now, and take the outcomes later."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

from tallyboard import _native
from tallyboard._histogram.bins import Rule

# A histogram, which may be empty, or our refusal of the values. Other exceptions are raised.
Outcome: TypeAlias = _native.Histogram | Exception
# Values and their rule, by name.
Jobs: TypeAlias = Mapping[Any, tuple[Any, Rule]]


class Reducer(ABC):
    """Work in progress on one backend. Dropping the reducer drops its work."""

    def __init__(self) -> None:
        self._started: list[dict[Any, Any]] = []

    def submit(self, jobs: Jobs) -> None:
        """Starts on each job that has values. The caller may change the values afterwards."""
        self._started.append(self._start(jobs))

    def outcomes(self) -> dict[Any, Outcome]:
        """Waits for all that was submitted since the last call. Of two with a name, the later."""
        started, self._started = self._started, []
        latest = {name: work for works in started for name, work in works.items()}
        return dict(zip(latest, self._finish([*latest.values()]), strict=True))

    def known_statistics(self) -> dict[Any, _native.Statistics]:
        """The statistics of those jobs of the last `submit` that need no wait."""
        works = self._started[-1].items()
        return {name: work.stats for name, work in works if isinstance(work, _native.Histogram)}

    @abstractmethod
    def _start(self, jobs: Jobs) -> dict[Any, Any]:
        """For each name, its outcome, or unfinished work that `_finish` turns into one."""

    def _finish(self, works: list[Any]) -> Iterable[Outcome]:
        return works
