"""What one process has seen, kept in a file for the process that prints the summary."""

import itertools
import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from tallyboard._errors import OnceWarner
from tallyboard._input import ranks
from tallyboard._log.urls import without_password
from tallyboard._snapshot.finding import Finding
from tallyboard.training._monitor import Monitor

# The Monitor's advice about these is for a program that calls it.
_MAY_BE_UNSEEN = "activations", "fingerprints", "gradients", "validation/activations"


class Outcome:
    """The file is written as soon as there is news, since a worker may be killed at any time."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._settings = settings
        self._file: Path | None = None
        self._rank, self._directory = 0, ""
        # The lists that the Monitors keep their findings in.
        self._findings: list[list[Finding]] = []
        self._saved_findings = -1
        self._remarks: dict[str, None] = {}
        self._state: dict[str, Any] = {"steps": 0, "is_final": False}
        self.was_stopped = False
        # Whether a watched module was seen to be called, and not only inside compiled code.
        self.has_seen_call = False

    def directory(self) -> str:
        """Where this process logs. Further processes of the same rank get folders of their own."""
        if self._file is None:
            folder, rank = Path(self._settings["outcomes"]), ranks.rank()
            folder.mkdir(mode=0o700, exist_ok=True)
            for number in itertools.count(1):
                with suppress(FileExistsError):
                    (file := folder / f"{number}-{rank}.json").touch(exist_ok=False)
                    break
            self._file, self._rank, self._directory = file, rank, self._settings["log_dir"]
            self._directory += f"/process_{number}" if number > 1 else ""
        return self._directory

    def follow(self, monitor: Monitor) -> None:
        """Takes the findings of a Monitor of ours, also those to come."""
        self._findings.append(monitor._findings.so_far)

    def follow_own(self, monitor: Monitor, log_dir: Any) -> None:
        """Takes a Monitor that the program has made."""
        self._findings.append(monitor._findings.so_far)
        self._state["own_log_dir"] = without_password(os.fspath(log_dir))

    def new_warner(self) -> OnceWarner:
        """What a Monitor could not see is no fault of the program's, and is only a remark."""
        return _Remarking(self)

    def remark(self, text: str) -> None:
        """Adds a line to the summary."""
        self._remarks[text] = None

    def see_step(self, step: int) -> None:
        """Takes the end of a step."""
        self._state["steps"] = step
        if step and (count := sum(map(len, self._findings))) != self._saved_findings:
            self._saved_findings = count
            self._save()

    def finish(self, backward_passes: int, has_failed: bool) -> None:
        """Takes the end of the process."""
        self._state |= {"is_final": True, "was_stopped": self.was_stopped}
        self._state |= {"backward_passes": backward_passes, "has_failed": has_failed}
        self._save()

    def _save(self) -> None:
        findings = [finding for each in self._findings for finding in each]
        # The summary is printed at exit, when the warnings have long been given.
        with suppress(OSError):
            self.directory()
            assert self._file is not None
            state = self._state | {
                "reporter": self._settings["reporter"],
                "rank": self._rank,
                "findings": [finding._asdict() for finding in findings],
                "remarks": [*self._remarks],
            }
            (unfinished := self._file.with_suffix(".new")).write_text(json.dumps(state))
            unfinished.replace(self._file)


class _Remarking(OnceWarner):
    def __init__(self, outcome: Outcome) -> None:
        super().__init__()
        self._outcome = outcome

    def warn(self, tag: object, cause: str, message: str) -> None:
        if tag == "batch_size" or (tag in _MAY_BE_UNSEEN and "on_batch_end" in message):
            return
        if tag not in _MAY_BE_UNSEEN:
            super().warn(tag, cause, message)
        # One step may go unseen, if it had begun before its model or its round was known.
        elif not (cause == "unseen" and self._outcome.has_seen_call):
            self._outcome.remark(f"{tag}: {re.split(r'[.;] ', message)[0]}")
