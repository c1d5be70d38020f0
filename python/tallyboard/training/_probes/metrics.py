"""Reads the metrics and the loss scale of every report, without waiting for a device."""

import sys
from collections import deque
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from tallyboard import _native
from tallyboard._errors import OnceWarner, attempt, refused
from tallyboard._histogram.late_numbers import LateNumbers
from tallyboard._histogram.value import Histogram
from tallyboard._input import arrays, tensors
from tallyboard.training._checks.suite import Checks
from tallyboard.training._loop.metrics import Metrics, flattened
from tallyboard.training._probes.unobserved import unobserved

# The names under which the scaler's state travels among the metrics.
_SCALE, _GOOD_STEPS = object(), object()
_MOST_AWAITED_ARRAYS = 1024


def scale_of(scaler: Any) -> Any:
    """The scale, as the scaler's own tensor if it has one: `get_scale` waits for the device."""
    scale = getattr(scaler, "_scale", None)
    return float(scaler.get_scale()) if scale is None else scale


def converted(metrics: Mapping[str, Any], warner: OnceWarner, prefix: str = "") -> Metrics:
    """The metrics as floats and histograms. Any others are skipped, with one warning a name."""
    found = {}
    for name, given in flattened(metrics).items():
        value = unobserved(attempt, name, _converted, name, given)
        if isinstance(value, Exception):
            warner.warn(name, "skipped", f"this metric is skipped: {value}")
        else:
            found[prefix + _native.EventLog.check_tag(name)] = value
    return found


def _converted(name: object, value: object) -> float | Histogram:
    _native.EventLog.check_tag(name)
    if value is None or isinstance(value, (str, bytes)):
        raise refused(TypeError(f"a number is expected, not {type(value).__name__}"))
    return value if isinstance(value, Histogram) else arrays.to_float(value)


class MetricReader:
    """Gives each number to its check. Those on a device come some steps later, in their order."""

    def __init__(self, checks: Checks, scaler: Any) -> None:
        self._check, self._quick_tests = checks.spikes.check, checks.spikes.quick_tests
        self._scaler, self._check_scale = scaler, checks.check_scale
        self._good_steps: float | None = None
        # For each type, what gives a value's number, or None if it has none now.
        self._readers: dict[type, Callable[[Any, Any], float | None]] = {}
        # These two are torch's, once a metric has been a tensor.
        self._tensor: type | None = None
        self._dispatch_modes: Callable[[], int] = int
        self._late: LateNumbers | None = None
        self._awaited: deque[tuple[Any, Any]] = deque()
        self._origin: object = None
        self._latest: dict[Any, float] = {}
        # The torch devices that metrics have been on.
        self.devices: dict[Any, None] = {}

    def read(self, metrics: Mapping[str, Any], origin: object) -> None:
        """Takes a report, whose `origin` is a new object. Runs at every step."""
        self._origin = origin
        if self._late is not None or self._awaited:
            self._latest = {}
            self._take_late(waits=False)
        tests = self._quick_tests
        for name, value in metrics.items():
            # The two usual types are read in line, since a call costs as much as the check.
            if (kind := type(value)) is self._tensor and not self._dispatch_modes():
                try:
                    value = float(value.item()) if value.is_cpu else self._read_tensor(name, value)
                except Exception:
                    if not _is_refused(value):
                        raise
                    continue
            elif kind is not float:
                value = (self._readers.get(kind) or self._new_reader(value))(name, value)
            if value is not None and not (name in tests and tests[name](value)):
                self._check(name, value, origin)
        if self._scaler is not None:
            unobserved(self._read_scaler)

    def settle(self) -> dict[Any, float]:
        """Waits for the numbers on devices, and returns those of the last report."""
        self._take_late(waits=True)
        return self._latest

    def wait(self) -> None:
        """Waits for the accelerator that is computing the latest JAX metric, if one is."""
        if self._awaited and not (array := self._awaited[-1][1]).is_deleted():
            array.block_until_ready()

    def _read_scaler(self) -> None:
        good_steps = getattr(self._scaler, "_growth_tracker", None)
        for name, value in (_GOOD_STEPS, good_steps), (_SCALE, scale_of(self._scaler)):
            number = self._read_tensor(name, value) if tensors.is_tensor(value) else value
            if number is not None:
                self._deliver(name, number, self._origin)

    def _deliver(self, name: Any, value: float, origin: object) -> None:
        if name is _GOOD_STEPS:
            self._good_steps = value
        elif name is _SCALE:
            self._check_scale(value, self._good_steps, origin)
        else:
            self._check(name, value, origin)

    def _take_late(self, waits: bool) -> None:
        arrived: list[tuple[Any, float]] = []
        if self._late is not None:
            arrived += unobserved(self._late.drain if waits else self._late.ready)
        while self._awaited:
            label, array = self._awaited[0]
            if not array.is_deleted():
                if not (waits or array.is_ready() or len(self._awaited) > _MOST_AWAITED_ARRAYS):
                    break
                arrived.append((label, arrays.to_float(array)))
            self._awaited.popleft()
        for (name, origin), value in arrived:
            self._deliver(name, value, origin)
            if origin is self._origin:
                self._latest[name] = value

    def _new_reader(self, value: object) -> Callable[[Any, Any], float | None]:
        reader: Callable[[Any, Any], float | None] = _skip
        if tensors.is_tensor(value) and not tensors.is_dtensor(value):
            torch, reader = sys.modules["torch"], partial(unobserved, self._read_any_tensor)
            self._tensor, self._dispatch_modes = torch.Tensor, torch._C._len_torch_dispatch_stack
        elif hasattr(value, "block_until_ready") and hasattr(value, "devices"):
            reader = self._read_jax_array
        elif isinstance(value, Mapping):
            reader = self._read_mapping
        elif isinstance(value, (int, float, np.generic, np.ndarray)):
            reader = _read_number
        self._readers[type(value)] = reader
        return reader

    def _read_mapping(self, name: Any, mapping: Mapping[Any, Any]) -> None:
        for path, value in flattened(mapping, f"{name}/").items():
            number = (self._readers.get(type(value)) or self._new_reader(value))(path, value)
            if number is not None:
                self._check(path, number, self._origin)

    def _read_any_tensor(self, name: Any, tensor: Any) -> float | None:
        number = attempt(name, self._read_tensor, name, tensor)
        return None if isinstance(number, Exception) else number

    def _read_tensor(self, name: Any, tensor: Any) -> float | None:
        if tensor.is_cpu:
            return arrays.to_float(tensor)
        if tensor.numel() == 1 and not tensor.is_complex():
            if self._late is None:
                self._late = LateNumbers()
            unobserved(self._late.put, (name, self._origin), tensor)
            self.devices[tensor.device] = None
        return None

    def _read_jax_array(self, name: Any, array: Any) -> float | None:
        if array.size != 1 or array.dtype.kind == "c":
            return None
        if all(device.platform == "cpu" for device in array.devices()):
            return _read_number(name, np.asarray(array))
        if array.is_fully_replicated:
            array.copy_to_host_async()
            self._awaited.append(((name, self._origin), array))
        return None


def _skip(_name: object, _value: object) -> None:
    return None


def _read_number(name: object, value: Any) -> float | None:
    if isinstance(value, (np.generic, np.ndarray)) and value.dtype.kind in "cOSUMm":
        return None
    number = attempt(name, arrays.to_float, value)
    return None if isinstance(number, Exception) else number


def _is_refused(value: object) -> bool:
    """Whether a metric is no number, which a due step will warn of."""
    return isinstance(attempt("a metric", arrays.to_float, value), Exception)
