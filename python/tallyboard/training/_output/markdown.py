"""The overview's tables, in the Markdown that TensorBoard renders."""

from collections.abc import Mapping, Sequence
from functools import lru_cache

from tallyboard._snapshot.rows import ACTIVATIONS, GRADIENTS, WEIGHTS, Key
from tallyboard.training._checks.layers import Score

UNKNOWN_SOURCE = "only flight_recorder can name its source"

_RUNNERS_UP = 2
_WORST_FEW = 3
_PARTS = {ACTIVATIONS: "output", WEIGHTS: "weights", GRADIENTS: "gradient"}


@lru_cache(maxsize=1024)
def escaped(text: str) -> str:
    """Text that Markdown and HTML show as it is, also in a table's cell."""
    printable = (each if each.isprintable() else "?" for each in text)
    return "".join(c if c.isalnum() or c in " .,/=" else f"&#{ord(c)};" for c in printable)


def worst_layers(ranked: Sequence[Sequence[Score]], hides_source: bool) -> str:
    """A row for each check. With `hides_source`, the first row names no layer."""
    lines = [["Check", "Layer", "Value", "Alarm at", "Next worst"]]
    for first, *others in ranked:
        check, stress = first.check, "**" if first.severity >= 1 else ""
        cells = [check.title, _place(first), first.amount]
        limit = check.pattern.format(check.limit)
        runners_up = "<br>".join(f"{_place(each)}: {each.amount}" for each in others[:_RUNNERS_UP])
        if hides_source and len(lines) == 1:
            cells[1:] = escaped(UNKNOWN_SOURCE), f"in {1 + len(others)} tensors"
            runners_up = ""
        lines.append([*(f"{stress}{cell}{stress}" for cell in cells), limit, runners_up])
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
    return f"{escaped(score.key.label)} ({_PARTS[score.key.kind]})"


def _table(lines: list[list[str]]) -> str:
    header, *body = lines
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, ["---"] * len(header), *body])
