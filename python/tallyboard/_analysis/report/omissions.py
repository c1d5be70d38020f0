"""Keeps what the page must say about all that it thins or leaves out."""

from tallyboard._reading.listener import Listener, describe


class Omissions(Listener):
    """Passes everything on to the command's listener, and keeps each sentence for the page."""

    def __init__(self, listener: Listener) -> None:
        self.sentences: dict[str, None] = {}
        self._listener = listener

    def add(self, sentence: str) -> None:
        """Adds a sentence to the page only."""
        self.sentences[sentence] = None

    def begin(self, doing: str, size: int) -> None:
        """Starts a piece of work. It may take many readings, so their `expect` is ignored."""
        self._listener.expect(size, doing)

    def advance(self, size: int) -> None:
        """Shows progress."""
        self._listener.advance(size)

    def skipped(self, message: str) -> None:
        """Damage is told in both places."""
        self.add(f"Damaged or unreadable: {message}.")
        self._listener.skipped(message)

    def failed(self, error: OSError) -> None:
        """So is a file that cannot be read."""
        self.add(f"A file could not be read, and was left out: {describe(error)}.")
        self._listener.failed(error)

    def superseded(self, points: str) -> None:
        """So are the points that a restart replaced."""
        sentence = f"Left out {points}. `tallyboard report --superseded` keeps them."
        if sentence not in self.sentences:
            self._listener.superseded(points)
        self.add(sentence)


class Uncounted(Omissions):
    """For points that the report reads again, so that the superseded ones are counted once."""

    def superseded(self, points: str) -> None:
        """Says nothing."""
