"""The native call that the Monitor makes for an activation."""

from tallyboard import _native

_FITTED = _native.Bins.histc(128, 0, 0)


def measure_all(tensor):
    """128 fitted bins, the counts of magnitudes, and the peaks of 256 channels."""
    array = _native.Array.of_buffer(tensor.view(-1, 256).numpy(), "float32", False)
    return _native.measure([(array, _FITTED, True, -1)])
