"""Groups the runs that are drawn as one mean with a band."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple

from tallyboard._analysis.report.hparams import Hparams
from tallyboard._analysis.report.runs import ReportRun
from tallyboard._reading.listener import some

_SEED_HPARAM = re.compile(r"((?<![a-z])|random|manual)seed$|random_?state$", re.IGNORECASE)
# Such hyperparameters differ between any two runs, and change no result.
_BOOKKEEPING = re.compile(
    r"(?<![a-z])((run|exp|experiment|job|trial)_?(name|id|dir)"
    r"|(log|logs|logging|output|out|save|ckpt|checkpoint|work|root)_?(dir|path)"
    r"|time_?stamp|start_time|date|hostname|pid)$",
    re.IGNORECASE,
)
_SEED_IN_NAME = re.compile(
    r"seed[_=: -]?\d+|(?<![a-z\d])s\d+(?![a-z\d]|\.\d)"
    r"|(?<=__)\d+(?=__\d{10}$)",  # CleanRL: environment__algorithm__seed__time.
    re.IGNORECASE,
)
_TIME_IN_NAME = re.compile(
    r"(?<![\d.])1\d{9}(\.\d+)?(?!\d)|(?<![\d.])20\d\d-?\d\d-?\d\d([T_/-]\d\d([:_-]?\d\d){1,2})?(?!\d)"
    r"|[A-Z][a-z]{2}\d\d_\d\d-\d\d-\d\d"
)
_PLACEHOLDER = re.compile(r"[/_,. -]*(seed[_=: -]?|(?<![a-z])s)?\*", re.IGNORECASE)
_MOST_HPARAMS_IN_A_NAME = 3


class Group(NamedTuple):
    """Runs by their indices. A run that is like no other is a group of one."""

    name: str
    runs: list[int]


def by_seed(runs: list[ReportRun]) -> list[Group]:
    """The runs that differ only in their seed, by their hyperparameters or else by their names."""
    groups = []
    for alike in _grouped(range(len(runs)), lambda number: _settings(runs[number])):
        by_name = _grouped(alike, lambda number: _stem(runs[number].name))
        seeds = [_seed_hparams(runs[number].hparams) for number in alike]
        # Names such as `version_3` say nothing. But if a seed repeats, or if some names pair up,
        # the runs differ in something that the hyperparameters lack.
        if all(seeds) and len(set(seeds)) == len(alike) == len(by_name):
            groups.append(alike)
            continue
        for numbers in by_name:
            differ = len({_seed_of(runs[number]) for number in numbers}) > 1
            groups += [numbers] if differ else [[number] for number in numbers]
    groups.sort()
    return list(map(Group, _names(groups, runs), groups))


def by_hparams(runs: list[ReportRun], names: list[str]) -> list[Group]:
    """The runs with equal values of these hyperparameters. One that has none stays alone."""
    known = sorted({name for run in runs for name in run.hparams})
    for name in names:
        if name not in known:
            similar = sorted(known, key=lambda each: name.lower() not in each.lower())
            there = f"there are {some(map(repr, similar), len(known))}" if known else "none has any"
            raise ValueError(f"no run has the hyperparameter {name!r}; {there}")
    labels = [_label(run.hparams, names) for run in runs]
    groups = _grouped(range(len(runs)), lambda number: labels[number] or number)
    return [Group(labels[group[0]] or runs[group[0]].name, group) for group in groups]


def shown(value: float | str | bool) -> str:
    """A hyperparameter as text. A whole number has no `.0`."""
    return repr(value).removesuffix(".0") if isinstance(value, float) else str(value)


def is_bookkeeping(name: str) -> bool:
    """Whether a hyperparameter only says where or when a run took place."""
    return _BOOKKEEPING.search(name) is not None


def _grouped(numbers: Iterable[int], key: Callable[[int], Hashable]) -> list[list[int]]:
    groups = defaultdict(list)
    for number in numbers:
        groups[key(number)].append(number)
    return list(groups.values())


def _settings(run: ReportRun) -> frozenset[tuple[str, str]]:
    """The hyperparameters that matter, but for the seed."""
    return frozenset(
        (name, re.sub(r"seed[_=: -]?\d+", "", shown(value)))
        for name, value in run.hparams.items()
        if not (_SEED_HPARAM.search(name) or is_bookkeeping(name))
    )


def _seed_hparams(hparams: Hparams) -> tuple[str, ...]:
    return tuple(shown(hparams[name]) for name in sorted(hparams) if _SEED_HPARAM.search(name))


def _seed_of(run: ReportRun) -> tuple[str, ...]:
    return (*_seed_hparams(run.hparams), *_SEED_IN_NAME.findall(run.name))


def _stem(name: str) -> str:
    """A name with `*` in place of its seed and its time."""
    return _TIME_IN_NAME.sub("*", _SEED_IN_NAME.sub(_without_number, name))


def _without_number(seed: re.Match[str]) -> str:
    return seed[0].rstrip("0123456789") + "*"


def _label(hparams: Hparams, names: Iterable[str]) -> str:
    return ", ".join(f"{name}={shown(hparams[name])}" for name in names if name in hparams)


def _names(groups: list[list[int]], runs: list[ReportRun]) -> list[str]:
    """What the runs' names share, or else the hyperparameters that tell the groups apart."""
    firsts = [runs[group[0]] for group in groups]
    settings = [_settings(run) for run in firsts if run.hparams]
    common = frozenset.intersection(*settings) if settings else frozenset()
    varying = sorted({name for each in settings for name, _ in each - common})
    is_short = len(varying) <= _MOST_HPARAMS_IN_A_NAME
    labels = [_label(run.hparams, varying) if is_short else "" for run in firsts]
    shared = [_shared_name([runs[number].name for number in group]) for group in groups]
    uses = Counter(name for both in zip(shared, labels, strict=True) for name in set(both))
    names = []
    for group, first, *choices in zip(groups, firsts, shared, labels, strict=True):
        unique = [name for name in choices if name and uses[name] == 1]
        listed = f"{first.name} and {len(group) - 1} more"
        names.append(first.name if len(group) == 1 else [*unique, listed][0])
    return names


def _shared_name(names: list[str]) -> str:
    stem, *others = {_stem(name) for name in names}
    return "" if others else _PLACEHOLDER.sub("", stem).strip("/_,.- ") or stem
