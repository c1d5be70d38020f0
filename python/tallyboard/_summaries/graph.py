"""The graph of a torch model, from torch's tracer."""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any


def trace(model: Any, inputs: Any, verbose: bool, strict: bool) -> tuple[Any, Any]:
    """The GraphDef and RunMetadata of one forward pass. The model is left as it was."""
    import torch
    from tensorboard.compat.proto.config_pb2 import RunMetadata
    from tensorboard.compat.proto.graph_pb2 import GraphDef
    from torch.utils.tensorboard._pytorch_graph import parse

    model = _uncompiled(model)
    with ExitStack() as restoring:
        if not isinstance(model, torch.jit.ScriptFunction):
            _make_traceable(model, restoring)
            restoring.enter_context(_evaluating(model))
        # The check would run the model, and the hooks that log from it, twice more.
        traced = torch.jit._trace.trace(model, inputs, strict=strict, check_trace=False)
    graph = traced.graph
    torch._C._jit_pass_inline(graph)
    if verbose:
        print(graph)
    return (
        GraphDef(node=parse(graph, traced, inputs), versions={"producer": 22}),
        # TensorBoard shows no graph without a device.
        RunMetadata(step_stats={"dev_stats": [{"device": "/device:CPU:0"}]}),
    )


def _uncompiled(model: Any) -> Any:
    return getattr(model, "_orig_mod", model)


def _make_traceable(model: Any, restoring: ExitStack) -> None:
    """Sets aside what the tracer refuses. Forward hooks stay: they may be part of the model."""
    for module in list(model.modules()):
        if _uncompiled(module) is not module:
            continue
        state = vars(module)
        for name in ("_backward_hooks", "_backward_pre_hooks"):
            if state.get(name):
                _replace(state, name, OrderedDict(), restoring)
        if state.get("_compiled_call_impl") is not None:
            _replace(state, "_compiled_call_impl", None, restoring)
        if hasattr(getattr(module, "forward", None), "_torchdynamo_orig_callable"):
            _replace(state, "forward", _uncompiled_forward(module), restoring)
        for name, child in list(module._modules.items()):
            if (plain := _uncompiled(child)) is not child:
                _replace(module._modules, name, plain, restoring)


def _uncompiled_forward(module: Any) -> Any:
    forward = module.forward._torchdynamo_orig_callable
    # Compiled by a decorator in the class, it is still unbound.
    return forward if "forward" in vars(module) else partial(forward, module)


def _replace(mapping: Any, key: str, value: object, restoring: ExitStack) -> None:
    if key in mapping:
        restoring.callback(mapping.__setitem__, key, mapping[key])
    else:
        restoring.callback(mapping.pop, key)
    mapping[key] = value


@contextmanager
def _evaluating(model: Any) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    model.train(False)
    try:
        yield
    finally:
        # Through `train`, which modules override. Parents come first, and children correct them.
        for module, training in modes:
            if module.training != training:
                module.train(training)
        for module, training in modes:
            module.training = training
