"""Which layers and parameters `include=` and `exclude=` select."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from functools import cache

from tallyboard._errors import OnceWarner


class Selection:
    """A pattern that matches a container also matches all that is in it. Exclusion wins."""

    def __init__(self, include: Iterable[str] | None, exclude: Iterable[str]) -> None:
        self._include = None if include is None else _patterns("include", include)
        self._exclude = _patterns("exclude", exclude)
        self.is_everything = self._include is None and not self._exclude
        self._unmatched = dict.fromkeys((*(self._include or ()), *self._exclude))
        # Each due step asks about every name again.
        self.has = cache(self._has)
        self.names = cache(self._names)

    def _has(self, name: str) -> bool:
        """Whether the layer or parameter is selected, itself or through a container."""
        paths = [name, *(name[:end] for end, letter in enumerate(name) if letter in "./")]
        included = self._include is None or self._match(self._include, paths)
        return not self._match(self._exclude, paths) and included

    def _names(self, name: str) -> bool:
        """Whether `include` matches this very name. Only then is a container's output logged."""
        return self._match(self._include or (), [name])

    def _match(self, patterns: Iterable[str], paths: list[str]) -> bool:
        matching = [each for each in patterns if any(fnmatchcase(path, each) for path in paths)]
        for pattern in matching:
            self._unmatched.pop(pattern, None)
        return bool(matching)

    def warn_of_unmatched(self, names: Iterable[str], warner: OnceWarner) -> None:
        """Warns of each pattern that matches none of the model's `names`, the first time only."""
        if self._unmatched:
            for name in names:
                self.has(name)
            unmatched, self._unmatched = self._unmatched, {}
            for pattern in unmatched:
                message = "this pattern matches no parameter, and no layer outside compiled code"
                warner.warn(pattern, "unmatched", message)


def _patterns(option: str, given: Iterable[str]) -> tuple[str, ...]:
    patterns = (
        tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    )
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(f"{option} takes glob patterns such as 'blocks.*.mlp', not {given!r}")
    return patterns
