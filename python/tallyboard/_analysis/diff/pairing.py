"""Which run of one log goes with which run of another."""

from itertools import takewhile
from pathlib import PurePath

from tallyboard._reading.files import Location, Run
from tallyboard._reading.listener import Listener
from tallyboard._reading.names import Selection
from tallyboard._reading.sifting import selected_runs


class Log:
    """The runs at a location, named without the directories that all of them are in."""

    def __init__(self, location: Location, listener: Listener) -> None:
        found = selected_runs(location, Selection(None, "runs"), listener, may_be_empty=False)
        levels = zip(*(run.parts for run in found), strict=False)
        shared = len([*takewhile(lambda names: len(set(names)) == 1, levels)])
        self.runs = {"/".join(run.parts[shared:]) or ".": run for run in found}

    def partners(self, other: "Log") -> dict[str, str]:
        """For each run that `other` has too, its name there."""
        if len(other.runs) == 1:
            return dict.fromkeys(self._counterpart(other.runs["."]), ".")
        if len(self.runs) == 1:
            return {ours: theirs for theirs, ours in other.partners(self).items()}
        # With `all_ranks`, a Monitor's runs are one directory further down.
        theirs = {name.removeprefix("rank0/"): name for name in other.runs}
        ours = {name.removeprefix("rank0/"): name for name in self.runs}
        return {name: theirs[plain] for plain, name in ours.items() if plain in theirs}

    def _counterpart(self, single: Run) -> list[str]:
        """The run that a single run of another log stands for, if there is one."""
        directory = PurePath(single.files[0].path).parent.name
        return [name for name in (directory, "train", "rank0/train", ".") if name in self.runs][:1]
