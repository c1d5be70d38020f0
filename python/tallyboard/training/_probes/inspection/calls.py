"""The calls of all modules, which matter only if a layer gets no gradient or is an expert."""

import threading
from functools import partial

import torch
from torch import nn

from tallyboard.training._checks.mistakes.facts import LayerCall, Trace
from tallyboard.training._probes import hooks, model, nested
from tallyboard.training._probes.group import ModelGroup
from tallyboard.training._probes.inspection.contents import Contents
from tallyboard.training._probes.inspection.dataflow import Dataflow
from tallyboard.training._probes.inspection.observations import Observations, Probe, guarded

_MOST_CALLS = 20_000


class Calls(Probe):
    """Notes each call in one batch, and traces the layers that the checks ask about."""

    def __init__(
        self, root: nn.Module, contents: Contents, trace: Trace | None, seen: Observations
    ) -> None:
        self._seen, self._thread = seen, threading.get_ident()
        # A group's call is that of its first model, after which the others have yet to run.
        self._is_group = isinstance(root, ModelGroup)
        modules = model.outside_compiled(root)
        # torch leaves its fused kernel for attention in eval mode if any mode is on.
        may_trace = not any(
            isinstance(each, nn.MultiheadAttention) and not each.training for _, each in modules
        )
        self._trace, self._dataflow = trace if may_trace else None, Dataflow()
        self._sink_calls = 0
        names = {id(p): name for name, p in contents.structure.parameters().items()}
        fused = model.inside_fused_evaluation(root)
        self._handles: list[hooks.Handle] = []
        for name, module in modules:
            if not model.can_hook(module) or (
                module in fused and isinstance(root, nn.DataParallel)
            ):
                continue
            own = module.parameters() if model.is_compiled(module) else module._parameters.values()
            see = partial(self._see, name, tuple(names[id(p)] for p in own if id(p) in names))
            self._handles.append(hooks.after_forward(module, see, outside=module in fused))

    def stop_tracing(self) -> None:
        """Ends any trace, since the forward pass is over."""
        if threading.get_ident() == self._thread:
            self._dataflow.stop()

    def remove(self) -> None:
        """Removes the hooks."""
        self.stop_tracing()
        hooks.remove_all(self._handles)

    @guarded
    def _see(self, name: str, parameters: tuple[str, ...], output: object) -> None:
        inspection, trace = self._seen.inspection, self._trace
        if hooks.is_recomputed():
            return
        has_autograd = torch.is_grad_enabled() or (None if hooks.makes_gradients() else False)
        if len(inspection.calls) < _MOST_CALLS:
            first = nested.first_tensor(output)
            is_plain = first is not None and not first.is_nested and first.ndim
            rows = first.shape[:-1].numel() if first is not None and is_plain else None
            inspection.calls.append(LayerCall(name, has_autograd, parameters, rows))
        if trace is None or has_autograd is False or threading.get_ident() != self._thread:
            return
        if name in trace.sources:
            self._dataflow.mark(output, name)
        elif name in trace.sinks and self._dataflow.is_on:
            inspection.flowing = (inspection.flowing or set()) | self._dataflow.sources_of(output)
        self._sink_calls += name in trace.sinks
        if self._sink_calls >= trace.sink_calls or (not name and not self._is_group):
            self._dataflow.stop()
