"""A model's parameters and layers, under the names they have without torch's wrappers."""

from collections.abc import Callable, Iterator
from itertools import chain
from operator import methodcaller

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from tallyboard.training._probes import deepspeed_tensors, hooks
from tallyboard.training._probes.group import ONLY_MODEL, entry_of
from tallyboard.training._probes.selection import Selection

_WRAPPER_NAMES = {"_orig_mod", "_checkpoint_wrapped_module", ONLY_MODEL}
_REPLICATORS = (nn.DataParallel, nn.parallel.DistributedDataParallel)
_CHANNELS_FIRST = nn.modules.conv._ConvNd, nn.modules.batchnorm._NormBase, nn.GroupNorm


class Structure:
    """One walk through a model. It can tell cheaply whether another is needed."""

    def __init__(self, model: nn.Module) -> None:
        walked = self.modules = _walk(model)
        self._tables = [module._modules for _, module in walked]
        self._parameter_tables = [(f"{path}." * bool(path), m._parameters) for path, m in walked]
        self._children = self._current_children()
        # It outlasts this object without keeping the modules alive.
        self.id = hash(tuple(map(id, self._children)))

    def has_changed(self) -> bool:
        """Whether the model has other modules than it had when this object was made."""
        return self._current_children() != self._children

    def parameters(self) -> dict[str, Tensor]:
        """Each parameter that has values now. A tied one comes once, under its first name."""
        found: dict[str, Tensor] = {}
        seen = set()
        for prefix, table in self._parameter_tables:
            for name, parameter in table.items():
                if parameter is None or id(parameter) in seen:
                    continue
                if type(parameter) is nn.Parameter or not is_lazy(parameter):
                    seen.add(id(parameter))
                    found[prefix + name] = parameter
        return found

    def _current_children(self) -> list[nn.Module | None]:
        return [*chain.from_iterable(map(methodcaller("values"), self._tables))]


def check(model: nn.Module) -> None:
    """Raises unless the model's parameters can be read truthfully."""
    # FSDP1's shards are plain tensors, which would be logged as if they were whole.
    if any("_fsdp_wrapped_module" in module._modules for module in model.modules()):
        raise TypeError("a FullyShardedDataParallel model cannot be watched; use fully_shard")


def layers(
    model: nn.Module, selection: Selection, evaluating: bool = False, through_compiled: bool = False
) -> dict[str, nn.Module]:
    """The selected modules whose outputs are logged.

    These are the modules that have no children or have parameters of their own, and the containers
    that `include` names. A compiled part is a layer too. The layers inside it come only with
    `through_compiled`, since an ordinary hook there would break its graph. A parametrization,
    such as `weight_norm`, is no layer: what it puts out is a weight.
    """
    is_whole = _is_compiled_or_fused if evaluating else is_compiled
    found: dict[str, nn.Module] = {}
    walked = _walk(model, _is_scripted if through_compiled else is_whole, parametrizations=False)
    for path, module in walked:
        name = path or "output"
        has_parameters = module._parameters or _is_parametrized(module)
        wanted = has_parameters or not module._modules or selection.names(name)
        if (wanted or is_whole(module)) and can_hook(module) and selection.has(name):
            # A wrapper and the module inside it have one name, and the outer one is kept.
            found.setdefault(name, module)
    return found


def outside_compiled(model: nn.Module) -> list[tuple[str, nn.Module]]:
    """Each module by name, containers too. A compiled part comes without the modules inside it."""
    return _walk(model, is_compiled, parametrizations=False)


def names(model: nn.Module, through_compiled: bool) -> Iterator[str]:
    """The names that a pattern can select."""
    walked = _walk(model, _is_scripted if through_compiled else is_compiled)
    yield from (path or "output" for path, _ in walked)
    yield from Structure(model).parameters()


def modes(model: nn.Module) -> dict[str, bool]:
    """Whether each module is in training mode."""
    return {path: bool(module.training) for path, module in _walk(model)}


def buffers(model: nn.Module) -> dict[str, Tensor]:
    """The buffers that a checkpoint would hold."""
    return {
        f"{path}.{name}" if path else name: buffer
        for path, module in _walk(model)
        for name, buffer in module._buffers.items()
        if not (buffer is None or is_lazy(buffer) or name in module._non_persistent_buffers_set)
    }


def without_wrappers(model: nn.Module) -> nn.Module:
    """The module whose `forward` a call of the model comes to."""
    return [module for path, module in _walk(model) if not path][-1]


def parts(model: nn.Module) -> dict[str, nn.Module]:
    """The outermost modules in a model that can be called, and hooked with no effect on it."""

    def is_whole(module: nn.Module) -> bool:
        return module is not inner and not isinstance(module, (nn.ModuleList, nn.ModuleDict))

    inner = without_wrappers(model)
    if any(_is_compiled_or_fused(module) for path, module in _walk(model) if not path):
        return {}
    walked = _walk(inner, is_whole, parametrizations=False)
    return {path: m for path, m in walked if is_whole(m) and can_hook(m) and not is_fused(m)}


def can_hook(module: nn.Module) -> bool:
    """Whether the module runs as Python, unlike one of TorchScript, which has `_c`."""
    return "_c" not in vars(entry_of(module))


def inside_fused_evaluation(model: nn.Module) -> set[nn.Module]:
    """The modules that torch evaluates together by one kernel, unless one of them has a hook."""
    fused = (module for _, module in _walk(model, _is_compiled_or_fused) if is_fused(module))
    return {member for module in fused for member in module.modules()}


def channel_axis(layer: nn.Module) -> int | None:
    """The axis of the channels in a layer's output, if its type says."""
    if isinstance(layer, _CHANNELS_FIRST):
        return 1
    return -1 if isinstance(layer, (nn.Linear, nn.Embedding, nn.LayerNorm)) else None


def is_trained(layer: nn.Module) -> bool:
    """Whether the layer has trainable parameters of its own."""
    own = layer.parameters() if _is_parametrized(layer) else layer._parameters.values()
    return any(parameter is not None and parameter.requires_grad for parameter in own)


def is_compiled(module: nn.Module) -> bool:
    """Whether the module's own call is that of a compiler or of TorchScript."""
    if "_orig_mod" in module._modules or hooks.is_compiled_in_place(module):
        return True
    marks = getattr(module.forward, "__dict__", ())
    compiled_forward = "_torchdynamo_orig_callable" in marks and "_torchdynamo_disable" not in marks
    return compiled_forward or _is_scripted(module)


def is_fused(module: nn.Module) -> bool:
    """Whether torch evaluates the module in one kernel, unless it finds a hook in it."""
    return isinstance(module, nn.TransformerEncoderLayer)


def _is_parametrized(module: nn.Module) -> bool:
    return "parametrizations" in module._modules


def _is_scripted(module: nn.Module) -> bool:
    return "_c" in vars(module)


def _is_compiled_or_fused(module: nn.Module) -> bool:
    return is_fused(module) or is_compiled(module)


def _walk(
    model: nn.Module,
    is_whole: Callable[[nn.Module], bool] | None = None,
    parametrizations: bool = True,
) -> list[tuple[str, nn.Module]]:
    """Each module once, parents first, without those inside a module that `is_whole`."""
    found, seen, waiting = [], set(), [("", model)]
    while waiting:
        path, module = entry = waiting.pop()
        if id(module) in seen:
            continue
        seen.add(id(module))
        found.append(entry)
        if not module._modules or (is_whole and is_whole(module)):
            continue
        replicates, prefix = isinstance(module, _REPLICATORS), f"{path}." if path else ""
        for name, child in reversed(list(module._modules.items())):
            if child is not None and (parametrizations or name != "parametrizations"):
                wrapped = replicates or name in _WRAPPER_NAMES
                wrapped = wrapped or (name == "module" and deepspeed_tensors.is_engine(module))
                waiting.append((path if wrapped else prefix + name, child))
    return found
