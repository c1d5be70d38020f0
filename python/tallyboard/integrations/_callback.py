"""The part of each `MonitorCallback` that its user sees, and what its pickles hold."""

import os
from typing import Any, ClassVar

from tallyboard.integrations._session import Session
from tallyboard.training import Monitor

_STATE_VERSION = 1
# Lightning gives each callback these methods of the module, at the start of every run.
_BORROWED = {"log", "log_dict"}
# A pickle with no version holds the callback's attributes as they were. These described a run.
_UNVERSIONED = {
    *("_session", "_default_dir", "_steps", "_epochs", "_first_epoch", "_epoch", "_step"),
    *("_stride", "_weight", "_logged", "_loaded_step", "_evaluated_step", "_samples_before"),
    *("_replicas", "_clips", "_is_fitting", "_is_evaluating", "_has_trained", "_has_stepped"),
    "_has_just_stepped",
}


class Base:
    """Holds the options and the Monitor of a callback."""

    # The attributes that describe a run under way. A copy of the callback starts without them.
    _transient: ClassVar[tuple[str, ...]] = ()

    def __init__(
        self, log_dir: str | os.PathLike[str] | None = None, **monitor_options: Any
    ) -> None:
        """Takes the options of `Monitor`. `log_dir` defaults to the trainer's directory."""
        super().__init__()
        self._session = Session(log_dir, monitor_options)

    @property
    def monitor(self) -> Monitor:
        """The `Monitor`, while the trainer is fitting or evaluating."""
        if self._session.monitor is None:
            raise RuntimeError("the callback has a Monitor only while its trainer runs")
        return self._session.monitor

    def __getstate__(self) -> dict[str, Any]:
        """Plain values and no Monitor, so each spawned worker opens its own.

        `attributes` are those that a subclass or the trainer has set.
        """
        session, own = self._session, {"_session", *self._transient, *_BORROWED}
        return {
            "version": _STATE_VERSION,
            "log_dir": session.log_dir,
            "options": session.options,
            "position": vars(session.position).copy(),
            "attributes": {name: value for name, value in vars(self).items() if name not in own},
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = _from_unversioned(state) if "_session" in state else state
        if state["version"] > _STATE_VERSION:
            raise ValueError("this callback was pickled by a later tallyboard; please upgrade")
        session = Session(state["log_dir"], state["options"])
        vars(session.position).update(state["position"])
        vars(self).update(state["attributes"], _session=session)


def _from_unversioned(attributes: dict[str, Any]) -> dict[str, Any]:
    known = {"default_dir": "_default_dir", "steps": "_steps", "epochs": "_epochs"}
    position = {name: attributes[old] for name, old in known.items() if old in attributes}
    return {
        "version": _STATE_VERSION,
        "log_dir": attributes["_session"].log_dir,
        "options": attributes["_session"].options,
        "position": position | ({"fit": ""} if attributes.get("_has_trained") else {}),
        "attributes": {
            name: value
            for name, value in attributes.items()
            if name not in _UNVERSIONED | _BORROWED
        },
    }
