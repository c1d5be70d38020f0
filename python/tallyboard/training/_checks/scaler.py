"""What a GradScaler's scale says about the steps that it has skipped."""

from collections import deque

# A scaler that starts too high halves its scale a dozen times or so, and that is no fault.
_RECENT, TOO_MANY_SKIPPED = 40, 20


class LossScale:
    """Follows the scale from report to report. A scale that has fallen marks a skipped step."""

    def __init__(self, initial: float, backoff: float) -> None:
        self.scale, self.skipped = initial, 0
        self._backoff = backoff
        self.restart()

    def restart(self) -> None:
        """Forgets the recent steps, since a checkpoint may have set the scale."""
        self._state: tuple[float, float] | None = None
        # For each recent step: the scale before it, and whether it was skipped.
        self._recent: deque[tuple[float, bool]] = deque(maxlen=_RECENT)
        self._is_stalled = False

    def follow(self, scale: float, good_steps: float | None, step: int) -> str | None:
        """Takes the scaler's state at a report. Returns a warning once for each stall."""
        # An update changes the scale or the count of good steps. A micro-batch changes neither.
        state = scale, good_steps if scale and good_steps is not None else step
        if state == self._state:
            return None
        self._state = state
        before, self.scale = self.scale, scale
        was_skipped = scale < before or not scale
        if not self._recent:  # A checkpoint may have set the scale since it was first read.
            was_skipped = scale == before * self._backoff
        self.skipped += was_skipped
        self._recent.append((before, was_skipped))
        if not (was_skipped or self._is_stalled):
            return None
        lately = sum(skipped for _, skipped in self._recent)
        was_stalled = self._is_stalled
        self._is_stalled = lately >= TOO_MANY_SKIPPED or (
            was_stalled and lately > TOO_MANY_SKIPPED // 4
        )
        if was_stalled or not self._is_stalled:
            return None
        return (
            f"the GradScaler skipped {lately} of the last {len(self._recent)} steps, and its scale "
            f"fell from {self._recent[0][0]:.3g} to {scale:.3g}"
        )
