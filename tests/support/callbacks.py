"""Checks that hold for the callback of every trainer."""

import io
import pickle

import pytest


def assert_plain_pickle(callback):
    """Its pickle names its public class and nothing else, and has a version that is checked."""
    named = []

    class Unpickler(pickle.Unpickler):
        def find_class(self, module, name):
            named.append((module, name))
            return super().find_class(module, name)

    copy = Unpickler(io.BytesIO(pickle.dumps(callback))).load()
    assert named == [(type(callback).__module__, "MonitorCallback")]
    state = callback.__getstate__()
    assert copy.__getstate__() == state
    assert not [name for name in state["attributes"] if name.startswith("_")]
    with pytest.raises(ValueError, match="later tallyboard"):
        copy.__setstate__(state | {"version": state["version"] + 1})
