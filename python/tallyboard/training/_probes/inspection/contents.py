"""A model's modules and parameters, sorted by what an inspection asks of them."""

from collections.abc import Collection, Iterator
from typing import Any

from torch import Tensor, nn

from tallyboard.training._checks.mistakes.facts import Parameter
from tallyboard.training._probes import model

_OWN_ATTRIBUTES = frozenset(vars(nn.Module()))
_DEEPEST_CONTAINER, _LONGEST_CONTAINER = 3, 1000


class Contents:
    """One walk through a model. It holds the modules, so it is dropped between inspections."""

    def __init__(self, root: nn.Module) -> None:
        self.structure = model.Structure(root)
        self.modules = self.structure.modules
        self.dropouts = [(name, each) for name, each in self.modules if _drops_out(each)]
        self.norms = [(name, each) for name, each in self.modules if _keeps_statistics(each)]
        self._with_parameters = [each for _, each in self.modules if each._parameters]
        # A wrapper and the module inside it have one name, and the inner one is kept.
        self._by_name = dict(self.modules)

    def is_in_eval_mode(self) -> bool:
        """Whether the mode matters, and all that it matters to or that trains is in eval mode."""
        sensitive = self.dropouts + self.norms
        if not sensitive or any(each.training for _, each in sensitive):
            return False
        # A trainer's own module may be in training mode, around a model that is not.
        return not any(each.training and model.is_trained(each) for each in self._with_parameters)

    def describe(self, name: str, parameter: Tensor) -> Parameter:
        """The facts of a parameter that the model holds."""
        owner = name.rpartition(".")[0]
        layer = f".{owner}".partition(".parametrizations.")[0][1:] or name
        return _described(parameter, layer, self._by_name[owner], is_hidden=False)

    def find_hidden(self, wanted: Collection[int]) -> dict[str, tuple[Tensor, Parameter]]:
        """Those of the tensors with the `id`s `wanted` that a module keeps in a plain attribute."""
        found = {}
        for path, module in self.modules:
            for name, parameter, owner in _unregistered(module, path, _DEEPEST_CONTAINER):
                if id(parameter) in wanted:
                    layer = name if owner is module else name.rpartition(".")[0]
                    found[name] = parameter, _described(parameter, layer, owner, is_hidden=True)
        return found


def _described(parameter: Tensor, layer: str, owner: nn.Module, is_hidden: bool) -> Parameter:
    trains, is_short = parameter.requires_grad, parameter.itemsize == 2
    return Parameter(layer, parameter.numel(), trains, is_short, is_hidden, not owner.training)


def _unregistered(module: nn.Module, path: str, depth: int) -> Iterator[tuple[str, Any, nn.Module]]:
    attributes = vars(module)
    for key in sorted(attributes.keys() - _OWN_ATTRIBUTES):
        if isinstance(attributes[key], (list, tuple, dict, Tensor)):
            yield from _within(attributes[key], f"{path}.{key}".lstrip("."), module, depth)


def _within(
    value: Any, name: str, owner: nn.Module, depth: int
) -> Iterator[tuple[str, Any, nn.Module]]:
    if isinstance(value, nn.Parameter):
        yield name, value, owner
    elif isinstance(value, Tensor):
        # `nn.Parameter(...).to(device)` gives a plain tensor, which a module does not register.
        if type(node := value.grad_fn).__name__ == "ToCopyBackward0" and node is not None:
            source = getattr(node.next_functions[0][0], "variable", None)
            if isinstance(source, nn.Parameter):
                yield name, source, owner
    elif isinstance(value, nn.Module):
        for path, inner in value.named_modules(prefix=name):
            yield from ((n, p, inner) for n, p in inner.named_parameters(path, recurse=False))
    elif depth and isinstance(value, (list, tuple, dict)) and len(value) <= _LONGEST_CONTAINER:
        for key, member in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _within(member, f"{name}[{key!r}]", owner, depth - 1)


def _drops_out(module: nn.Module) -> bool:
    if isinstance(module, nn.modules.dropout._DropoutNd):
        return module.p > 0
    if isinstance(module, nn.RNNBase):
        return module.dropout > 0 and module.num_layers > 1
    return isinstance(module, nn.MultiheadAttention) and module.dropout > 0


def _keeps_statistics(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.batchnorm._NormBase) and module.track_running_stats
