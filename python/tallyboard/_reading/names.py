"""Choosing runs and tags by name, and showing names that came from a file."""

import fnmatch
import re
from collections.abc import Iterable
from typing import Any, TypeAlias

Patterns: TypeAlias = str | Iterable[str] | None

# An escape may follow this backslash, or it may be taken for the start of one.
_BACKSLASH_LIKE_AN_ESCAPE = re.compile(r"\\(?=[\\tnrxuU]|[^ -~])")


class Selection:
    """The names that match any of some glob patterns. With None, all names."""

    def __init__(self, patterns: Patterns, argument: str) -> None:
        self._patterns: list[Any] | None = None
        if patterns is not None:
            several = isinstance(patterns, Iterable) and not isinstance(patterns, str)
            self._patterns = list(patterns) if several else [patterns]
            if not all(isinstance(pattern, str) for pattern in self._patterns):
                raise TypeError(f"{argument} must be a glob pattern or several, not {patterns!r}")
        self.unmatched = dict.fromkeys(self._patterns or ())

    def __call__(self, name: str, prefix: str = "") -> bool:
        """Whether a pattern that starts with `prefix` selects `name`.

        A name with brackets in it also matches itself.
        """
        if self._patterns is None:
            return True
        patterns = [pattern for pattern in self._patterns if pattern.startswith(prefix)]
        matching = [p for p in patterns if p == name or fnmatch.fnmatchcase(name, p)]
        for pattern in matching:
            self.unmatched.pop(pattern, None)
        return bool(matching)


def printable(text: str) -> str:
    r"""`text` with an escape such as `\x1b` for each character that a terminal might act on."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def escaped(name: str) -> str:
    """Like `printable`, but no two names become one."""
    return printable(_BACKSLASH_LIKE_AN_ESCAPE.sub(r"\\\\", name))
