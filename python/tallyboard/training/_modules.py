"""A model's parameters and layers, under the names they have without torch's wrappers."""

from collections.abc import Iterator

from torch import Tensor, nn

_WRAPPER_NAMES = {"_orig_mod", "_checkpoint_wrapped_module"}
_REPLICATORS = (nn.DataParallel, nn.parallel.DistributedDataParallel)


def check(model: object) -> None:
    """Raises unless the model's parameters can be read truthfully."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"a torch module is expected as the model, not {type(model).__name__}")
    # FSDP1's shards are plain tensors, which would be logged as if they were whole.
    if any("_fsdp_wrapped_module" in module._modules for module in model.modules()):
        raise TypeError("a FullyShardedDataParallel model cannot be watched; use fully_shard")


def parameters(model: nn.Module) -> dict[str, Tensor]:
    """Each parameter that has values. A tied one comes once, under its first name."""
    found: dict[str, Tensor] = {}
    seen = set()
    for path, module in _walk(model, "", set(), into_compiled=True):
        for name, parameter in module._parameters.items():
            if parameter is None or id(parameter) in seen or nn.parameter.is_lazy(parameter):
                continue
            seen.add(id(parameter))
            found[_join(path, name)] = parameter
    return found


def layers(model: nn.Module) -> dict[str, nn.Module]:
    """The modules whose outputs are the activations: those with no children or own parameters.

    A compiled part is one layer, since a hook inside it would break its graph or never run.
    """
    return {
        path or "output": module
        for path, module in _walk(model, "", set(), into_compiled=False)
        if can_hook(module) and (_is_compiled(module) or module._parameters or not module._modules)
    }


def can_hook(module: nn.Module) -> bool:
    """Whether the module's own hooks run as plain Python, unlike after `module.compile()`."""
    return module._compiled_call_impl is None and not hasattr(module, "_c")  # TorchScript has _c.


def _is_compiled(module: nn.Module) -> bool:
    return "_orig_mod" in module._modules or not can_hook(module)


def _walk(
    module: nn.Module, path: str, seen: set[int], into_compiled: bool
) -> Iterator[tuple[str, nn.Module]]:
    seen.add(id(module))
    yield path, module
    if not into_compiled and _is_compiled(module):
        return
    for name, child in module._modules.items():
        if child is not None and id(child) not in seen:
            wrapped = name in _WRAPPER_NAMES or isinstance(module, _REPLICATORS)
            yield from _walk(child, path if wrapped else _join(path, name), seen, into_compiled)


def _join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name
