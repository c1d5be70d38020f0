"""How fast the loop runs and how much memory it takes."""

import mmap
import sys
import time


class Speedometer:
    """Times the training batches, without the validation and logging between them."""

    def __init__(self) -> None:
        self.restart()
        self._reset()

    def _reset(self) -> None:
        self._seconds = 0.0
        self._steps = self._samples = self._unsized_batches = 0

    def restart(self) -> None:
        """Leaves out the time since the last batch."""
        self._since = time.perf_counter()

    def count(self, new_step: bool, batch_size: int | None) -> None:
        """Counts a training batch that has just ended."""
        now = time.perf_counter()
        self._seconds += now - self._since
        self._since = now
        self._steps += new_step
        if batch_size is None:
            self._unsized_batches += 1
        else:
            self._samples += batch_size

    def take(self, batch_size: int | None) -> dict[str, float]:
        """The means since the last call. Batches of unknown size count as `batch_size`."""
        values = {}
        if self._steps and self._seconds:
            values["speed/step_seconds"] = self._seconds / self._steps
            if batch_size is not None:
                samples = self._samples + self._unsized_batches * batch_size
                values["speed/samples_per_second"] = samples / self._seconds
        self._reset()
        return values


def memory() -> dict[str, float]:
    """The bytes that this process holds, by the measures that the platform has."""
    values = {}
    if sys.platform != "win32":
        import resource

        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        values["memory/peak_resident_bytes"] = peak * (1.0 if sys.platform == "darwin" else 1024.0)
    if sys.platform == "linux":
        with open("/proc/self/statm", "rb") as file:
            values["memory/resident_bytes"] = float(file.read().split()[1]) * mmap.PAGESIZE
    torch = sys.modules.get("torch")
    if torch is not None and torch.cuda.is_initialized():
        values["memory/cuda_allocated_bytes"] = float(torch.cuda.memory_allocated())
        values["memory/cuda_peak_allocated_bytes"] = float(torch.cuda.max_memory_allocated())
        values["memory/cuda_reserved_bytes"] = float(torch.cuda.memory_reserved())
    return values
