"""The last text of each tag, such as a run's configuration."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from tallyboard._analysis.report.omissions import Omissions
from tallyboard._analysis.report.runs import Part
from tallyboard._reading.feeding import size_of
from tallyboard._reading.listener import counted
from tallyboard._reading.names import escaped
from tallyboard._reading.table import read_table

# In characters: of one text, and of all.
_LONGEST, _BUDGET = 10_000, 300_000
# A Monitor's tables for TensorBoard. The findings and the maps say the same.
MONITORS_OWN = "_overview/"


def texts_section(
    parts: list[Part], wanted: Callable[[str], bool], superseded: bool, omissions: Omissions
) -> list[dict[str, Any]]:
    """As many as there is room for."""

    def is_shown(tag: str) -> bool:
        return not tag.startswith(MONITORS_OWN) and wanted(tag)

    parts = [part for part in parts if any(map(is_shown, part.directory.tags("text")))]
    omissions.begin("reading texts", size_of(part.directory.source for part in parts))
    texts, room, earlier, left_out = [], _BUDGET, 0, 0
    for part in parts:
        table = read_table([part.directory.source], "text", is_shown, superseded, omissions)
        by_tag = defaultdict(list)
        for tag, step, text in zip(table.tags, table.steps.tolist(), table.points, strict=True):
            by_tag[table.names[tag]].append((step, text))
        for tag, entries in by_tag.items():
            step = entries[-1][0]
            last = [text for at, text in entries if at == step]
            earlier += len(entries) - len(last)
            if len(text := "\n".join(last)) > _LONGEST:
                text = f"{text[:_LONGEST]}\n[{len(text) - _LONGEST:,} more characters left out]"
            if (room := room - len(text) - len(tag)) < 0:
                left_out += 1
            else:
                title = escaped(tag.removesuffix("/text_summary"))
                texts.append({"run": part.run, "tag": title, "step": step, "text": text})
    if earlier:
        omissions.add(f"Left out {counted(earlier, 'text')} from before their tag's last step.")
    if left_out:
        omissions.add(f"There was no room for the texts of {counted(left_out, 'tag')}.")
    return texts
