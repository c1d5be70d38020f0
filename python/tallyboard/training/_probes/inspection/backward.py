"""Follows backward passes and optimizers' steps, while batches are inspected."""

import sys
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import clip_grad
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tallyboard._input.dynamo import untraced
from tallyboard.training._checks.mistakes.facts import (
    Backward,
    Gradients,
    Later,
    Optimizer,
    Parameter,
    Request,
)
from tallyboard.training._probes import hooks
from tallyboard.training._probes.inspection import graph, values
from tallyboard.training._probes.inspection.contents import Contents
from tallyboard.training._probes.inspection.interception import EVAL_FRAME, Interception
from tallyboard.training._probes.inspection.observations import Observations, Probe, guarded
from tallyboard.training._probes.inspection.steps import StepFollower, witnesses

# Of one batch. The graphs of further micro-batches would show nothing new.
_MOST_GRAPHS, _MOST_BACKWARDS = 4, 4096
# A program may have an optimizer for each parameter.
_MOST_FOLLOWED = 8
_CLIPPING = "_clip_grads_with_norm_"
# Each call of a compiled function passes its compiler through this, before any guard is checked.
_ENTERING_COMPILED = "_callback_from_stance"


class BackwardProbe(Probe):
    """Lasts for one run of inspected batches."""

    def __init__(
        self,
        seen: Observations,
        contents: Contents,
        given: Callable[[], list[Any]],
        found: "weakref.WeakSet[Any]",
        hidden: dict[str, tuple[Tensor, Parameter]],
    ) -> None:
        """`found` gains the optimizers that the Monitor was not given, and `hidden` parameters."""
        self._seen, self.contents, self._given = seen, contents, given
        self._found, self._hidden = found, hidden
        self._request: Request | None = None
        self.stop_tracing: Callable[[], None] = lambda: None
        self._followers: dict[int, StepFollower] = {}
        self._witnesses: list[Tensor] = []
        self._searched: set[int] = set()
        # Of the outermost pass that is under way: the witnesses' norm before it, and its graphs.
        self._before: Later | None = None
        self._graphs: list[graph.Graph] = []
        self._search: list[hooks.Handle] = []
        self.interceptions: list[hooks.Handle] = [
            Interception(torch.autograd, "_engine_run_backward", self._begin, self._end),
            Interception(torch.amp.GradScaler, "unscale_", self._unscale),
        ]
        self._clipping: list[hooks.Handle] = []
        if hasattr(clip_grad, _CLIPPING):  # A loop may zero the gradients right after it.
            self._clipping.append(Interception(clip_grad, _CLIPPING, None, self.look_back))
        self.interceptions += self._clipping
        if hasattr(frames := sys.modules.get(EVAL_FRAME), _ENTERING_COMPILED):
            self.interceptions.append(Interception(frames, _ENTERING_COMPILED, self._make_way))

    def arm(self, request: Request) -> None:
        """Prepares for a batch."""
        self._request = request
        self._follow_optimizers()
        if not request.looks_for_optimizers:
            hooks.remove_all(self._search)
        elif not self._search:
            self._search.append(register_optimizer_step_pre_hook(self._find_optimizer))

    @guarded
    def look_back(self) -> None:
        """Looks at the last step's gradients, if something has been done to them since."""
        for follower in () if hooks.is_recording() else self._followers.values():
            follower.look_at_leftover(only_if_changed=True)

    def describe_optimizers(self, parameters: dict[str, Tensor]) -> list[Optimizer]:
        """Which of the parameters each known optimizer holds."""
        names, described = {id(p): name for name, p in parameters.items()}, []
        for each in self._optimizers():
            held = [names.get(id(p)) for p in _held_by(each)]
            own = frozenset(name for name in held if name is not None)
            described.append(Optimizer(id(each), type(each).__name__, own, held.count(None)))
        return described

    def remove(self) -> None:
        """Removes all hooks."""
        hooks.remove_all(self.interceptions)
        hooks.remove_all(self._search)
        while self._followers:
            self._followers.popitem()[1].close()

    def _optimizers(self) -> list[Any]:
        known = {id(each): each for each in (*self._given(), *self._found)}
        return [each for each in known.values() if each.param_groups]

    def _follow_optimizers(self) -> None:
        current = {id(each): each for each in self._optimizers()[:_MOST_FOLLOWED]}
        for key in self._followers.keys() - current.keys():
            self._followers.pop(key).close()
        for key in current.keys() - self._followers.keys():
            follower = self._followers[key] = StepFollower(current[key], self._seen, self._tensors)
            follower.set_hooks(True)

    def _tensors(self) -> Iterable[Tensor]:
        return self.contents.structure.parameters().values()

    def _find_optimizer(self, optimizer: Any, _args: object, _kwargs: object) -> None:
        if not torch.compiler.is_compiling():
            self._note_optimizer(optimizer)

    @untraced
    @guarded
    def _note_optimizer(self, optimizer: Any) -> None:
        if id(optimizer) not in self._followers and optimizer not in self._found:
            own = {*map(id, self._tensors()), *(id(p) for p, _ in self._hidden.values())}
            if not own.isdisjoint(map(id, _held_by(optimizer))):
                self._found.add(optimizer)
            elif witnesses(_held_by(optimizer)):
                self._seen.inspection.has_foreign_step = True

    def _make_way(self, args: tuple[Any, ...], _kwargs: object) -> None:
        """A trace would make Dynamo compile again, and it would not compile wrapped clipping."""
        if args and args[0] is not None:  # `torch.compiler.disable` passes None.
            self.stop_tracing()
            hooks.remove_all(self._clipping)

    @guarded
    def _unscale(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        given = kwargs.get("optimizer", args[-1])
        follower = self._followers.get(id(getattr(given, "optimizer", given)))
        scale = getattr(args[0], "_scale", None)
        if follower is not None and scale is not None and not hooks.is_recording():
            follower.before_unscaling(scale)

    @guarded
    def _begin(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        request, backwards = self._request, self._seen.inspection.backwards
        if hooks.is_recomputed():  # A reentrant checkpoint runs a pass within the pass.
            if self._graphs:
                self._graphs.append(graph.walk(args[0]))
            return
        self._before, self._graphs = None, []
        if request is None or not kwargs.get("accumulate_grad") or hooks.is_recording():
            return
        self.stop_tracing()
        self._follow_optimizers()
        for follower in self._followers.values():
            follower.before_backward()
        if len(backwards) < _MOST_BACKWARDS:
            self._before = self._norm()
        if request.is_thorough and len(backwards) < _MOST_GRAPHS:
            self._graphs = [graph.walk(args[0])]

    @guarded
    def _end(self) -> None:
        if hooks.is_recomputed() or self._before is None:
            return
        before, graphs, self._before, self._graphs = self._before, self._graphs, None, []
        for follower in self._followers.values():
            follower.after_backward()
        gradients = self._gradients(graphs) if graphs else None
        self._witnesses = self._witnesses or witnesses(self._tensors())
        if self._witnesses or (gradients is not None and gradients.reached):
            backward = Backward(before, self._norm(), self.contents.is_in_eval_mode(), gradients)
            self._seen.inspection.backwards.append(backward)

    def _norm(self) -> Later:
        return values.joint_norm(self._seen, [p.grad for p in self._witnesses])

    def _gradients(self, graphs: list[graph.Graph]) -> Gradients:
        parameters = self.contents.structure.parameters()
        leaves = {id(p): p for each in graphs for p in each.leaves if isinstance(p, nn.Parameter)}
        self._look_for_hidden(leaves.keys() - map(id, parameters.values()))
        parameters |= {name: parameter for name, (parameter, _) in self._hidden.items()}
        present = {name: p for name, p in parameters.items() if p.is_leaf and p.grad is not None}
        settled = self._request.settled if self._request else frozenset()
        unsettled = {name: p for name, p in present.items() if name not in settled}
        return Gradients(
            reached=frozenset(name for name, p in parameters.items() if id(p) in leaves),
            present=frozenset(present),
            norms=values.gradient_norms(self._seen, unsettled),
            squashed_twice=graphs[0].squashed_twice,
        )

    def _look_for_hidden(self, strangers: set[int]) -> None:
        if strangers - self._searched:
            self._searched |= strangers
            self._hidden.update(self.contents.find_hidden(strangers))


def _held_by(optimizer: Any) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
