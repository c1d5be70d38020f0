"""The one way of every finding: it is listed, stored in the log and, if a warning, raised."""

from collections.abc import Collection, Iterable

from tallyboard._errors import warn
from tallyboard._snapshot.finding import WARNING, Finding
from tallyboard.training._checks.names import DIVERGENCE
from tallyboard.training._output.runs import Run


class Findings:
    """Takes the findings of all checks. Each check sees to it that it repeats none."""

    def __init__(self, skipped: Collection[str], raises_on_divergence: bool) -> None:
        self._skipped, self._raises = skipped, raises_on_divergence
        self.so_far: list[Finding] = []

    def report(self, findings: Iterable[Finding], run: Run) -> None:
        """May raise, as may a warning. So all are listed and stored first."""
        new = [each for each in findings if each.check not in self._skipped]
        # That mistake leads straight to a NaN, as its message says.
        if not self._raises and any(each.check == "float16-epsilon" for each in self.so_far + new):
            new = [each for each in new if each.check != DIVERGENCE]
        if not new:
            return
        self.so_far += new
        run.write_findings(new)
        for finding in new:
            if finding.check == DIVERGENCE and self._raises:
                raise FloatingPointError(finding.message)
            if finding.level == WARNING:
                warn(finding.message)
