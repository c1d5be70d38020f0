"""What can make two runs differ besides their tensors: settings, random state and versions."""

import hashlib
import platform
import random
import sys
from array import array
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from tallyboard import _native
from tallyboard._input import ranks, tensors
from tallyboard._snapshot.fingerprints import Setting
from tallyboard.training._probes.updates import later_number

_LIBRARIES = (
    *("torch", "numpy", "torchvision", "triton", "transformers", "accelerate", "peft", "timm"),
    *("diffusers", "lightning", "composer", "fastai", "deepspeed", "flash_attn", "xformers"),
)

LaterSettings = dict[str, Setting | Callable[[], float]]


def of_optimizer(optimizer: Any) -> LaterSettings:
    """The settings that a step is about to use. A number that is on a device comes later."""
    found: LaterSettings = {"class": type(optimizer).__name__}
    held = []
    for index, group in enumerate(optimizer.param_groups):
        held += (parameters := list(group["params"]))
        found[f"group_{index}/parameters"] = len(parameters)
        for name in group.keys():  # noqa: SIM118  # fastai's group is no mapping.
            if name not in ("params", "param_names"):
                found |= _settings(f"group_{index}/{name}", group[name])
    states = [*filter(None, map(getattr(optimizer, "state", {}).get, held))]
    found["state/parameters"] = len(states)
    return found | _settings("state/step", _count_of_steps(states))


def random_state(devices: Iterable[torch.device]) -> dict[str, str]:
    """A hash of each global generator. A device's generator keeps its state on the host."""
    numpy_state: Any = np.random.get_state(legacy=False)["state"]
    states = {
        "torch": torch.get_rng_state().numpy().tobytes(),
        "numpy": b"".join(map(_as_bytes, numpy_state.values())),
        "python": array("Q", random.getstate()[1]).tobytes(),
    }
    for device in devices:
        if get_state := getattr(getattr(torch, device.type, None), "get_rng_state", None):
            states[str(device)] = np.asarray(get_state(device)).tobytes()
    return {name: hashlib.sha256(state).hexdigest()[:16] for name, state in states.items()}


def environment(devices: Sequence[torch.device]) -> dict[str, Setting]:
    """Versions, and what decides how torch rounds."""
    found: dict[str, Setting] = {"python": platform.python_version(), "tallyboard": _native.VERSION}
    for name in _LIBRARIES:
        if (version := getattr(sys.modules.get(name), "__version__", None)) is not None:
            found[name] = str(version)
    found["device"] = devices[0].type if devices else "cpu"
    found["threads"] = torch.get_num_threads()
    found["rank"] = ranks.rank()
    found["ranks"] = dist.get_world_size() if ranks.has_process_group() else 1
    found["deterministic_algorithms"] = torch.are_deterministic_algorithms_enabled()
    # torch refuses to give this one once the newer settings have been used.
    with suppress(RuntimeError):
        found["float32_matmul_precision"] = torch.get_float32_matmul_precision()
    if found["device"] == "cuda":
        cudnn = torch.backends.cudnn
        found["cuda"], found["cudnn"] = torch.version.cuda, cudnn.version()
        found["tf32_matmul"] = _uses_tf32(torch.backends.cuda.matmul)
        found["tf32_convolution"] = _uses_tf32(getattr(cudnn, "conv", cudnn))
    return found


def autocast_dtype(tensor: Tensor) -> str | None:
    """The dtype of the autocast that is in effect on the tensor's device."""
    if not torch._C._is_any_autocast_enabled():  # The quickest way to the usual answer.
        return None
    kind = tensor.device.type
    if not (torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)):
        return None
    return str(torch.get_autocast_dtype(kind)).removeprefix("torch.")


def data_parallel_ranks(root: nn.Module, parameters: Iterable[Any]) -> int:
    """How many ranks train on different data. Those that split a tensor's computation do not."""
    if not ranks.has_process_group():
        return 1
    fsdp = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
    has_fsdp = any(isinstance(module, fsdp) for module in root.modules())
    forms = {(p.device_mesh.shape, p.placements) for p in parameters if tensors.is_dtensor(p)}
    splitting = 1
    for shape, placements in forms:
        # The mesh of FSDP2 comes first: its replicas, if it has any, and then its shards.
        own = (2 if placements[0].is_replicate() else 1) if has_fsdp else 0
        splitting = max(splitting, int(np.prod(shape[own:])))
    return dist.get_world_size() // splitting


def _count_of_steps(states: list[Any]) -> Any:
    """Zero before there is any state, and None for an optimizer that does not count."""
    if not states:
        return 0
    return states[0].get("step") if isinstance(states[0], dict) else None


def _settings(name: str, value: Any) -> LaterSettings:
    if isinstance(value, (tuple, list)) and len(value) <= 8:
        parts = (_settings(f"{name}/{index}", each) for index, each in enumerate(value))
        return {name: each for part in parts for name, each in part.items()}
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, (bool, int, float, str)):
        return {name: value}
    if type(value) in (Tensor, nn.Parameter) and value.numel() == 1 and not value.is_complex():
        return {name: later_number(value.detach())}
    # Any other object's text may hold an address, which differs between runs.
    return {name: str(value) if isinstance(value, torch.dtype) else type(value).__name__}


def _as_bytes(value: Any) -> bytes:
    return value.tobytes() if isinstance(value, np.ndarray) else str(value).encode()


def _uses_tf32(backend: Any) -> bool:
    precision = getattr(backend, "fp32_precision", None)
    return bool(backend.allow_tf32) if precision is None else bool(precision == "tf32")
