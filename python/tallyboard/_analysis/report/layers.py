"""A Monitor's measures, as maps of layers against steps."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tallyboard._analysis.report.omissions import Omissions
from tallyboard._analysis.report.packing import packed, rounded
from tallyboard._analysis.report.runs import Part
from tallyboard._reading.feeding import size_of
from tallyboard._reading.layers import layer_columns
from tallyboard._reading.listener import some
from tallyboard._reading.names import escaped
from tallyboard._reading.table import read_table
from tallyboard._snapshot import stored
from tallyboard._snapshot.rows import GRADIENTS, Key

_Columns: TypeAlias = dict[str, NDArray[Any]]

# Tensors times steps, over all runs. One takes about 25 bytes of text.
_BUDGET = 100_000
_MOST_STEPS, _FEWEST_STEPS = 200, 12
# A little more than three decimal digits.
_BITS = 12
_COUNTS = "nan_count", "inf_count", "not_finite"


def layers_section(
    parts: list[Part], wanted: Callable[[str], bool], superseded: bool, omissions: Omissions
) -> list[dict[str, Any]]:
    """The maps of each directory. If there is no room for all, the first are taken."""
    parts = [part for part in parts if stored.TAG in part.directory.tags(stored.PLUGIN)]
    omissions.begin("reading layers", size_of(part.directory.source for part in parts))
    sections, left_out, joined, room = [], [], [], _BUDGET
    for place, part in enumerate(parts):
        source = part.directory.source
        if room <= 0:
            left_out.append(repr(source.name))
            continue
        records = read_table([source], stored.PLUGIN, stored.TAG.__eq__, superseded, omissions)
        columns = layer_columns(records, omissions)
        if not (tensors := _tensors(columns, wanted)):
            continue
        most = min(max(room // (len(parts) - place) // len(tensors), _FEWEST_STEPS), _MOST_STEPS)
        kinds = dict.fromkeys(key.kind for key in tensors)
        maps = [_map(kind, tensors, columns, most) for kind in kinds]
        room -= sum(len(each["tensors"]) * len(each["steps"]) for each in maps)
        if any(each["steps"] != each["lastSteps"] for each in maps):
            joined.append(repr(source.name))
        sections.append({"run": part.run, "role": escaped(part.role), "maps": maps})
    if sections:
        omissions.add("The maps of layers keep three significant digits.")
    if joined:
        omissions.add(
            f"In the maps of {some(joined, len(joined))}, a column stands for several steps. "
            "It has the value that is farthest from the layer's median, and any NaN or infinity."
        )
    if left_out:
        omissions.add(
            f"There was no room for the maps of {some(left_out, len(left_out))}. "
            "Choose fewer with --runs or --tags."
        )
    return sections


def _tensors(columns: _Columns, wanted: Callable[[str], bool]) -> dict[Key, list[int]]:
    """The rows of each wanted tensor, in the order of computation."""
    rows = defaultdict(list)
    keys = zip(columns["kind"], columns["name"], columns["call"].tolist(), strict=True)
    for row, key in enumerate(keys):
        rows[key].append(row)
    return {Key(*key): each for key, each in rows.items() if wanted(Key(*key).tag)}


def _map(kind: str, tensors: dict[Key, list[int]], columns: _Columns, most: int) -> dict[str, Any]:
    keys = [key for key in tensors if key.kind == kind]
    # Gradients are made from the last layer to the first. Every map has the input at the top.
    keys = keys[::-1] if kind.endswith(GRADIENTS) else keys
    rows = np.concatenate([tensors[key] for key in keys])
    steps, column_of = np.unique(columns["step"][rows], return_inverse=True)
    row_of = np.arange(len(keys)).repeat([len(tensors[key]) for key in keys])
    stretches = _stretches(len(steps), most)
    measures = {name: columns[name][rows] for name in stored.MEASURES}
    measures["largest"] = np.fmax(measures["max"], -measures["min"])
    measures["not_finite"] = measures["nan_count"] + measures["inf_count"]
    grids = {}
    for name, values in measures.items():
        if not np.isnan(values).all():
            grid = np.full((len(keys), len(steps)), np.nan)
            grid[row_of, column_of] = values
            grid = _joined(grid, stretches, is_count=name in _COUNTS)
            # Whole numbers, such as a channel's index, stay exact.
            grids[name] = packed(np.where(grid == grid.round(), grid, rounded(grid, _BITS)))
    return {
        "kind": escaped(kind),
        "tensors": [[escaped(key.label), escaped(key.layer), escaped(key.tag)] for key in keys],
        "steps": [int(steps[stretch[0]]) for stretch in stretches],
        "lastSteps": [int(steps[stretch[-1]]) for stretch in stretches],
        "measures": grids,
    }


def _stretches(count: int, most: int) -> list[NDArray[np.intp]]:
    """The steps of each column. The first step stays alone, since changes are measured from it."""
    steps = np.arange(count)
    return [steps[:1], *np.array_split(steps[1:], min(count, most) - 1)] if count > 1 else [steps]


def _joined(
    grid: NDArray[np.float64], stretches: list[NDArray[np.intp]], is_count: bool
) -> NDArray[np.float64]:
    """Of each stretch, the largest count, or the value that is farthest from its row's median."""
    if len(stretches) == grid.shape[1]:
        return grid
    rows = np.arange(len(grid))
    with np.errstate(all="ignore"):
        # A size is compared by its ratio, or a fall to zero would lose against any rise.
        is_size = not (grid < 0).any()
        scaled = np.log(grid + 1e-300) if is_size and not is_count else grid
        taken = (~np.isnan(scaled)).sum(axis=1)
        medians = np.sort(scaled, axis=1)[rows, (taken - 1).clip(min=0) // 2]
        distances = np.nan_to_num(np.abs(scaled - (0 if is_count else medians[:, None])), nan=-1)
    picks = [stretch[distances[:, stretch].argmax(axis=1)] for stretch in stretches]
    return np.column_stack([grid[rows, pick] for pick in picks])
