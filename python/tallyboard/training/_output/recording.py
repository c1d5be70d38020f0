"""The tags and the picture of the flight recorder's steps."""

import math
from collections.abc import Iterator

from tallyboard.training._checks.blame import Recording
from tallyboard.training._output import heat_map
from tallyboard.training._output.overview import GROUP
from tallyboard.training._output.tags import Values


class RecordingTags:
    """Gives each step once, although two recordings may overlap."""

    def __init__(self) -> None:
        self._last_step = -math.inf

    def values(self, recording: Recording, trouble_step: int) -> Iterator[tuple[int, Values]]:
        """The values of each step that has not been given before."""
        new = [step for step in recording.numbers if step > self._last_step]
        for step in new:
            numbers = {f"{s.measure}/{s.name}": v for s, v in recording.numbers[step].items()}
            numbers |= {f"learning_rate/{n}": v for n, v in recording.learning_rates[step].items()}
            self._last_step = step
            yield step, {f"flight_recorder/{tag}": float(value) for tag, value in numbers.items()}
        if new and any((severities := recording.severities()).values()):
            name, headline = None, ("no layer stands out", f"at step {trouble_step}")
            if (culprit := recording.culprit) is not None:
                name = culprit.series.name
                headline = name, f"went wrong first, at step {culprit.step}"
            yield new[-1], {f"{GROUP}flight_recorder": heat_map.picture(severities, headline, name)}
