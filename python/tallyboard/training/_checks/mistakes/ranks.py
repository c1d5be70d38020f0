"""Ranks that differ where they should agree, or agree where they should differ."""

from tallyboard.training._checks.mistakes.check import Check, Verdict, quoted, subject
from tallyboard.training._checks.mistakes.facts import Inspection
from tallyboard.training._checks.mistakes.history import History

_SHARED_BATCHES = 3


class ReplicasDiffer(Check):
    """Copies of a parameter that have drifted apart."""

    name = "replicas-differ"

    def __init__(self, history: History) -> None:
        super().__init__(history)
        self._last_differed: dict[tuple[int, int], bool] = {}

    def see_values(self, seen: Inspection) -> Verdict | None:
        for step, ranks, replicated, differing, _ in seen.comparisons:
            if differing and self._last_differed.get(ranks):
                return Verdict(
                    subject(differing),
                    f"{len(differing)} of {replicated} replicated parameters differ between ranks "
                    f"{ranks[0]} and {ranks[1]} at step {step} ({quoted(differing)}). The ranks "
                    "train different models, and a checkpoint keeps only one. Call the wrapper and "
                    "not its .module, step outside no_sync(), and update all ranks in the same way",
                )
            self._last_differed[ranks] = bool(differing)
        return None


class RanksShareData(Check):
    """No `DistributedSampler`."""

    name = "ranks-share-data"

    def __init__(self, history: History) -> None:
        super().__init__(history)
        self._shared: dict[tuple[int, int], set[int]] = {}
        self._has_own_data = False

    def see_values(self, seen: Inspection) -> Verdict | None:
        for each in seen.comparisons:
            if each.inputs is not None:
                self._has_own_data |= each.inputs[0] != each.inputs[1]
                self._shared.setdefault(each.ranks, set()).add(each.inputs[0])
        # An input that never changes, such as a grid of coordinates, is not the data.
        for ranks, batches in () if self._has_own_data else self._shared.items():
            if len(batches) >= _SHARED_BATCHES:
                return Verdict(
                    "inputs",
                    f"the data-parallel ranks {ranks[0]} and {ranks[1]} were given identical "
                    f"inputs in all {len(batches)} steps that were compared. They repeat each "
                    "other's work, and the batch is no larger than on one. Give the loader a "
                    "DistributedSampler, or split the data or seed its order by rank",
                )
        return None
