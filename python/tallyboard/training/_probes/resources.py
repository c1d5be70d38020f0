"""Waiting for the devices that training uses, and how much memory it takes."""

import mmap
import sys
from collections.abc import Sequence
from typing import Any

from tallyboard._input.devices import stream


def wait_for(devices: Sequence[Any]) -> None:
    """Waits until these torch devices have done the work that is queued on them."""
    torch = sys.modules.get("torch")
    if torch is None:
        return
    for device in _cuda_devices(devices):
        if not torch.cuda.is_current_stream_capturing():
            torch.cuda.synchronize(device)
    for device in devices:
        if device.type == "mps":
            torch.mps.synchronize()
        elif device.type != "cuda" and stream(device) is not None:
            getattr(torch, device.type).synchronize(device)


def memory(devices: Sequence[Any]) -> dict[str, float]:
    """The bytes that this process holds, on the host and on the CUDA devices among these."""
    values = {}
    if sys.platform != "win32":
        import resource

        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        values["peak_resident_bytes"] = peak * (1.0 if sys.platform == "darwin" else 1024.0)
    if sys.platform == "linux":
        with open("/proc/self/statm", "rb") as file:
            values["resident_bytes"] = float(file.read().split()[1]) * mmap.PAGESIZE
    if gpus := _cuda_devices(devices):
        cuda = sys.modules["torch"].cuda
        measures = {
            "cuda_allocated_bytes": cuda.memory_allocated,
            "cuda_peak_allocated_bytes": cuda.max_memory_allocated,
            "cuda_reserved_bytes": cuda.memory_reserved,
        }
        values |= {name: float(sum(map(measure, gpus))) for name, measure in measures.items()}
    return values


def _cuda_devices(devices: Sequence[Any]) -> list[Any]:
    """The CUDA devices among these. If there are none but CUDA is in use, None: the current one."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return []
    return [device for device in devices if device.type == "cuda"] or [None]
