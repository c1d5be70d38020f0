"""What tallyboard knows about torch tensors. torch is only used once the caller has imported it."""

from __future__ import annotations

import sys
from functools import cache
from typing import TYPE_CHECKING, Any, TypeGuard

import numpy as np
from numpy.typing import NDArray

from tallyboard import _native
from tallyboard._errors import NoDataError, converting, mark_failed_conversion, refused, unreadable

if TYPE_CHECKING:
    from torch import Tensor, dtype

NATIVE_DTYPES = {"bool", "bfloat16", "float16", "float32", "float64"}
NATIVE_DTYPES |= {f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}


def is_tensor(value: object) -> TypeGuard[Tensor]:
    """Whether `value` is a torch tensor."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, getattr(torch, "Tensor", ()))


def is_dtensor(value: object) -> bool:
    """Whether `value` is a distributed tensor."""
    return is_tensor(value) and hasattr(value, "placements") and hasattr(value, "to_local")


def unwrapped(tensor: Tensor) -> Tensor:
    """A detached tensor that holds the values itself. Never starts a collective."""
    torch = _torch()
    if type(tensor) is not torch.Tensor and type(tensor) is not torch.nn.Parameter:
        tensor = _without_subclass(tensor)
    if tensor.is_meta:
        raise NoDataError("a tensor on the meta device has no values")
    if tensor.is_quantized:
        raise refused(TypeError("a quantized tensor must be dequantized first"))
    return tensor.detach()


@cache
def _torch() -> Any:
    """The module. From the first tensor on, the native shortcuts can read plain ones."""
    torch = sys.modules["torch"]
    table = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
    if type(table).__name__ == "PyCapsule" and hasattr(torch._C, "_get_tensor_metadata"):
        types = [torch.Tensor, torch.nn.Parameter]
        _native.know_tensors(types, table, torch._C._get_tensor_metadata)
    return torch


def _without_subclass(tensor: Any) -> Tensor:
    torch = sys.modules["torch"]
    if is_dtensor(tensor):
        if not all(placement.is_replicate() for placement in tensor.placements):
            raise unreadable(
                f"this rank has only a part of a DTensor placed as {tensor.placements}; on all "
                "ranks, call tallyboard.distributed.histograms() or the tensor's full_tensor()"
            )
        return unwrapped(tensor.to_local())
    if hasattr(tensor, "trigger_wait"):  # The result of a collective that is under way.
        return unwrapped(tensor.trigger_wait())
    if hasattr(tensor, "fake_mode"):
        raise NoDataError("a fake tensor has no values")
    if type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__:
        tensor = tensor.as_subclass(torch.Tensor)
    elif not tensor.is_nested:
        raise unreadable(f"a {type(tensor).__name__} must be converted to a plain tensor first")
    plain: Tensor = tensor
    return plain


def is_borrowable(tensor: Tensor) -> bool:
    """Whether an unwrapped tensor's values can be read where they are."""
    return (
        tensor.is_cpu
        and tensor.layout is sys.modules["torch"].strided
        and not (tensor.is_nested or _is_negated(tensor) or tensor.dtype.is_complex)
    )


def _is_negated(tensor: Tensor) -> bool:
    """`is_neg()` without releasing the GIL, which takes 5 ms to get back from a busy thread."""
    flags = getattr(sys.modules["torch"]._C, "_get_tensor_metadata", None)
    return "neg" in flags(tensor) if flags else tensor.is_neg()


def borrow(tensor: Tensor) -> _native.Array:
    """Borrows a tensor through DLPack: `numpy()` would stop its storage from being resized."""
    torch = sys.modules["torch"]
    kind = element(tensor.dtype)
    if isinstance(kind, bytes):
        tensor = tensor.view(torch.uint8)
    offset = int(tensor.storage_offset()) * tensor.element_size()
    stored_bytes = _stored_bytes(tensor) - offset
    return _native.Array.of_dlpack(torch.utils.dlpack.to_dlpack(tensor), kind, stored_bytes)


def _stored_bytes(tensor: Tensor) -> int:
    """The size of the tensor's storage. Refuses a tensor with none, as inside `torch.vmap`."""
    try:
        return tensor.untyped_storage().nbytes()
    except NotImplementedError as error:
        mark_failed_conversion(error)
        raise


@cache
def element(kind: dtype) -> str | bytes:
    """A dtype as the native module takes it: its name, or the float32 value of each byte."""
    name = str(kind).removeprefix("torch.")
    if name in NATIVE_DTYPES:
        return name
    if not name.startswith("float8"):
        raise refused(TypeError(f"unsupported dtype {name}"))
    torch = sys.modules["torch"]
    patterns = torch.arange(256, dtype=torch.uint8, device="cpu")
    return np.array(patterns.view(kind).float().tolist(), np.float32).tobytes()


def dense_parts(tensor: Tensor) -> list[Tensor]:
    """Real, strided tensors that together hold the values of an unwrapped one."""
    parts, implied = stored_parts(tensor)
    return [*parts, zeros(implied, parts[0].dtype)] if implied else parts


def stored_parts(tensor: Tensor) -> tuple[list[Tensor], int]:
    """`dense_parts` without the zeros that a sparse tensor leaves out, and their number."""
    implied = 0
    if tensor.is_nested:
        parts = list(tensor.unbind())
    elif tensor.is_mkldnn:
        parts = [tensor.to_dense()]
    elif tensor.layout is not sys.modules["torch"].strided:
        with converting:
            parts = [(tensor.coalesce() if tensor.is_sparse else tensor).values()]
        implied = tensor.numel() - parts[0].numel()
    else:
        parts = [tensor]
    return [part.real if part.is_complex() else part for part in parts], implied


def zeros(count: int, kind: dtype) -> Tensor:
    """One expanded element on the host, which takes neither memory nor time to count."""
    zero: Tensor = sys.modules["torch"].zeros((), dtype=kind, device="cpu")
    return zero.expand(count)


def in_memory_order(tensor: Tensor) -> Tensor:
    """A view of a dense tensor with the axes sorted by stride. It is flat if there are no gaps."""
    if not tensor.is_contiguous():
        tensor = tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
    return tensor.view(-1) if tensor.ndim != 1 and tensor.is_contiguous() else tensor


def on_host(tensor: Tensor) -> Tensor:
    """A dense tensor in host memory, in its own dtype; a copy only if need be."""
    return tensor.resolve_conj().resolve_neg().cpu()


def dense(tensor: Tensor) -> Tensor:
    """The whole of an unwrapped tensor as a strided one, where it is."""
    if tensor.layout is not sys.modules["torch"].strided:
        with converting:
            tensor = tensor.to_dense()
    if tensor.is_cpu and tensor.numel():
        require_storage(tensor)
    return tensor


def require_storage(tensor: Tensor) -> None:
    """Raises if sharded training has freed a dense tensor that has elements, and left its shape."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    last = tensor.storage_offset() + sum((size - 1) * stride for size, stride in steps)
    if last * tensor.element_size() >= _stored_bytes(tensor):
        raise refused(ValueError("the tensor's storage has been freed"))


def to_numpy(tensor: Tensor) -> NDArray[Any]:
    """The tensor as an array, shared if possible. bfloat16 and float8 become float32."""
    torch = sys.modules["torch"]
    tensor = on_host(dense(unwrapped(tensor)))
    if tensor.is_floating_point() and tensor.element_size() < 4 and tensor.dtype != torch.float16:
        with converting:
            tensor = tensor.float()
    if tensor.dtype == torch.bool:  # Older numpy cannot take booleans through DLPack.
        return np.from_dlpack(tensor.view(torch.uint8)).view(np.bool_)
    return np.from_dlpack(tensor)
