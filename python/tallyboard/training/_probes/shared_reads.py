"""Lets a tensor that is due for statistics and for a fingerprint be read only once."""

from tallyboard._snapshot.rows import Key


class SharedReads:
    """A `Measurement` leaves fingerprints here, for the hook that runs right after its own.

    The two may count a layer's calls differently, so only a key's kind and name are compared.
    """

    def __init__(self) -> None:
        # Whether fingerprints are wanted, and their hooks come after those of the other probes.
        self.is_on = False
        self._found: dict[tuple[str, str], bytes] = {}

    def keep(self, key: Key, fingerprint: bytes) -> None:
        """Leaves the core's fingerprint of a tensor."""
        self._found[key[:2]] = fingerprint

    def take(self, key: Key) -> bytes | None:
        """What was left for this tensor."""
        return self._found.pop(key[:2], None)

    def clear(self) -> None:
        """Drops what was left, since the tensors may change from now on."""
        self._found.clear()
