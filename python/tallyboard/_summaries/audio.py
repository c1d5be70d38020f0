"""Sound, as 16-bit WAV."""

import io
import wave
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tallyboard import _native
from tallyboard._errors import converting, refused
from tallyboard._input import arrays
from tallyboard._summaries.call import Call

# A WAV header has 32 bits for the bytes a second.
_HIGHEST_RATE = (1 << 30) - 1


def truncated(samples: NDArray[Any]) -> NDArray[Any]:
    """The 16-bit levels that torch gives samples from -1 to 1."""
    levels: NDArray[Any] = np.trunc(samples * 32767)
    return levels


def floored(samples: NDArray[Any]) -> NDArray[Any]:
    """The 16-bit levels that tensorboardX gives them: the upper half of a 32-bit level."""
    levels: NDArray[Any] = np.minimum(np.floor(np.rint(samples * 2.0**31) / 65536), 32767)
    return levels


def write(
    call: Call, values: Any, sample_rate: float, levels: Callable[[NDArray[Any]], NDArray[Any]]
) -> None:
    """Logs mono or stereo sound."""
    if isinstance(sample_rate, (str, bytes)):
        raise refused(TypeError(f"sample_rate must be a number, not {type(sample_rate).__name__}"))
    with converting:
        rate = float(sample_rate)
    if not 1 <= rate <= _HIGHEST_RATE:
        raise refused(
            ValueError(f"sample_rate must be from 1 to {_HIGHEST_RATE}, not {sample_rate}")
        )
    frames = _frames(arrays.to_bounded_numpy(values, _native.MAX_RECORD_BYTES // 2))
    if frames.dtype not in (np.float32, np.float64):
        with converting:
            frames = frames.astype(np.float32)
    if not np.abs(frames).max() <= 1:
        count = frames.size - np.count_nonzero(np.abs(frames) <= 1)
        call.warn(
            "clipped",
            f"{count} samples outside [-1, 1] were clipped, and any NaN is silence; "
            "divide the sound by its peak to keep it",
        )
        frames = np.nan_to_num(frames.clip(-1, 1))
    file = io.BytesIO()
    with wave.open(file, "wb") as sound:
        sound.setparams((frames.shape[1], 2, round(rate), 0, "NONE", ""))
        sound.writeframes(levels(frames).astype(np.int16).tobytes())
    audio = {
        "sample_rate": rate,
        "num_channels": frames.shape[1],
        "length_frames": len(frames),
        "encoded_audio_string": file.getvalue(),
        "content_type": "audio/wav",
    }
    call.write_values({"audio": audio})


def _frames(samples: NDArray[Any]) -> NDArray[Any]:
    """A row for each moment and a column for each channel."""
    if not samples.size:
        raise refused(ValueError("the sound has no sample"))
    squeezed = samples.squeeze()
    if squeezed.ndim < 2:
        return squeezed.reshape(-1, 1)
    if squeezed.ndim > 2 or 2 not in squeezed.shape:
        raise refused(
            AssertionError(f"sound has shape (L,), (L, 2) or (2, L), not {samples.shape}")
        )
    return squeezed if squeezed.shape[1] == 2 else squeezed.T
