"""What a carrier does each time that it wakes: publishes direct files, and empties the spool."""

import math
import os
import time
import traceback
import weakref

from tallyboard import _native
from tallyboard._errors import warn_from_thread
from tallyboard._log.spooling.destination import Destination
from tallyboard._log.spooling.locks import FileLock
from tallyboard._log.spooling.relay import Relay
from tallyboard._log.spooling.spool import Spool
from tallyboard._log.spooling.store import is_exiting
from tallyboard._log.spooling.transfer import Transfer, recover

# Where publishing may send a whole file again, a file of this size ends when it is published.
SHORT_FILE_BYTES = 128 << 10
_NEVER = 2**64 - 1


class Passes:
    """The work of one writer's carrier, with no thread and no clock of its own."""

    def __init__(self, destination: Destination) -> None:
        self._destination = destination
        self.spool = Spool(destination.address)
        self._creator = os.getpid()
        self.ends_long_files = destination.resends

    def start_afresh(self) -> None:
        """Sets up all that a forked child must not take over."""
        # Whoever has the writer open.
        self.users: set[object] = set()
        self.direct_logs: weakref.WeakValueDictionary[int, _native.EventLog]
        self.direct_logs = weakref.WeakValueDictionary()
        self.relay = Relay(self.spool)
        # When the destination last answered, and when it last took data.
        self.progressed = self.wrote = -math.inf
        self._transfer = Transfer(self.spool, self._destination, self._note_write, live=True)
        self._held: FileLock | None = None
        self._needs_spool = self._recovered = False
        self._close_errors: list[OSError] = []
        self._warned_of: OSError | None = None

    @property
    def is_creator(self) -> bool:
        """Whether this process made the writer."""
        return os.getpid() == self._creator

    @property
    def serves_children(self) -> bool:
        """Whether this process uploads for its forks. A child can append to a mount by itself."""
        return self.is_creator and not self._destination.appends

    @property
    def holds_spool(self) -> bool:
        """Whether this process may have events in the spool."""
        return self._held is not None

    def hold_spool(self) -> bool:
        """Creates the spool and keeps it from being removed. True if that was done already."""
        if self._held is not None and self.spool.is_marked():
            return True
        self._held, self._needs_spool = self.spool.hold(), True
        self._transfer.live = True
        if self.serves_children:
            self.relay.begin_serving()
        return False

    def hold_spool_again(self) -> None:
        """For a writer that was reopened while the pass for its `close` let go of the spool."""
        if self._needs_spool:
            try:
                self.hold_spool()
            except OSError as error:
                warn_from_thread(str(error))

    def make(self, *, closing: bool, wanted: bool, publishing: bool) -> Exception | None:
        """One pass, and its failure. `wanted` says that it is not merely the periodic one."""
        self._close_direct_files(publishing)
        failure = self._carry(closing, wanted)
        # The driver's own exit handler may have closed the connection in the middle of the pass.
        if failure is not None and is_exiting():
            failure = self._carry(closing, wanted)
        if failure is None:
            self.progressed = time.monotonic()
        elif closing:
            # Whoever comes first sends the spool now: a retry, or the next writer.
            self._release_spool()
            self._transfer.forget()
        return failure

    def raise_close_error(self) -> None:
        """Raises, once, if a direct file could not be published. Its last events may be lost."""
        errors, self._close_errors = self._close_errors, []
        if errors:
            raise errors[0]

    def warn_of_close_error(self) -> None:
        """For when nobody is waiting to raise it."""
        for error in self._close_errors[:1]:
            if error is not self._warned_of:
                self._warned_of = error
                warn_from_thread(f"the last events of a file may be lost: {error}")

    def _close_direct_files(self, publishing: bool) -> None:
        # Copied in one step, since the training thread may add a log at any time.
        for reference in self.direct_logs.valuerefs():
            try:
                if (log := reference()) is not None:
                    log.close_left_behind()
                    if publishing:
                        log.publish(SHORT_FILE_BYTES if self.ends_long_files else _NEVER)
            except OSError as error:
                self._close_errors = self._close_errors or [error]
            self.progressed = time.monotonic() if publishing else self.progressed

    def _carry(self, closing: bool, wanted: bool) -> Exception | None:
        try:
            is_relayed = (
                not (self.is_creator or self._destination.appends) and self.relay.is_served()
            )
            if not is_relayed or (wanted and not self.relay.ask()):
                self._carry_here(closing)
            if closing:
                self._let_go()
        except Exception as error:
            # Its frames hold the contents of a file.
            traceback.clear_frames(error.__traceback__)
            return error
        return None

    def _carry_here(self, closing: bool) -> None:
        if not (self._needs_spool or self.spool.path.exists()):
            return
        if not (self._recovered or self.is_creator):
            # If the driver did not survive the fork, it must not hang with the send lock held.
            self._destination.sizes("")
        if closing or not self._recovered:
            # Spools go in order, also when several writers retry after a failed `close`.
            is_retry = not self.holds_spool and self.spool.is_marked()
            recover(self._destination, self.spool, self._note_write, only_older=is_retry)
        self._recovered = True
        self._transfer.carry()

    def _let_go(self) -> None:
        self._transfer.pause()
        self._release_spool()
        # A child's close does not finish the file that it shares with its parent.
        if self._creator != os.getppid():
            self._transfer.remove_spool(lambda: bool(self.users))

    def _release_spool(self) -> None:
        held, self._held = self._held, None
        self.relay.end_serving()
        if held is not None:
            held.release()

    def _note_write(self) -> None:
        self.progressed = self.wrote = time.monotonic()
