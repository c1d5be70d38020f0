"""The overview's tables, in the Markdown that TensorBoard renders."""

from collections.abc import Mapping, Sequence
from functools import lru_cache

from tallyboard._snapshot.rows import Key
from tallyboard.training._checks.layers.messages import PARTS
from tallyboard.training._checks.layers.verdict import Score, Verdict

_WORST_FEW = 3
_NOTABLE = 1.5


@lru_cache(maxsize=1024)
def escaped(text: str) -> str:
    """Text that Markdown and HTML show as it is, also in a table's cell."""
    printable = (each if each.isprintable() else "?" for each in text)
    return "".join(c if c.isalnum() or c in " .,/=" else f"&#{ord(c)};" for c in printable)


def worst_layers(verdict: Verdict, source_of_nan: str | None) -> str:
    """A row for each check. For a NaN that has spread, `source_of_nan` replaces the first layer."""
    lines = [["Check", "Layer", "Value", "Against its history", "Next worst"]]
    for first, *others in verdict.ranked:
        cells, stress = [first.rule.title, _place(first), first.amount], "**" * first.is_alarm
        rise = first.level / first.usual
        change = f"{rise:.3g}x worse" if rise >= _NOTABLE else "usual" if rise >= 0 else ""
        runners_up = "<br>".join(f"{_place(each)}: {each.amount}" for each in others)
        if source_of_nan is not None and len(lines) == 1:
            cells[1:] = escaped(source_of_nan), f"in {verdict.tensors_not_finite} tensors"
            runners_up = ""
        lines.append([*(f"{stress}{cell}{stress}" for cell in cells), change, runners_up])
    return _table(lines)


def number_formats(losses: Mapping[str, Sequence[tuple[float, Key]]]) -> str:
    """For each number format, the tensors that would lose the largest share of their values."""
    lines = [["Share of non-zero values lost to", *(f"Tensor {i + 1}" for i in range(_WORST_FEW))]]
    for name, shares in losses.items():
        worst = [
            f"{escaped(key.tag)}: {share * 100:.3g}%" for share, key in shares[:_WORST_FEW] if share
        ]
        lines.append([name.replace("_", " "), *[*(worst or ["none"]), "", ""][:_WORST_FEW]])
    note = "For float8, each tensor is scaled by its largest magnitude, so no value overflows."
    return f"{_table(lines)}\n\n{note}"


def _place(score: Score) -> str:
    return f"{escaped(score.key.label)} ({PARTS[score.key.kind]})"


def _table(lines: list[list[str]]) -> str:
    header, *body = lines
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, ["---"] * len(header), *body])
