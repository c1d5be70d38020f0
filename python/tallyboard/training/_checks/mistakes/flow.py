"""Layers that no gradient reaches, whether by a mistake or by design."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator

from tallyboard.training._checks.mistakes.check import Check, Verdict, quoted, subject
from tallyboard.training._checks.mistakes.facts import Inspection, LayerCall, Trace
from tallyboard.training._checks.mistakes.history import History

# The container of some experts, and one's number or name.
_EXPERT = re.compile(r"(.*experts)\.([^.]+)")
# A gradient behind a layer that starts at zero, as in LoRA, is zero for the first few steps.
_ZEROS_BEFORE_TRACING = 4
_MOST_TRACES = 3
# A program may step without gradients once, to wind its scheduler forward.
_EMPTY_STEPS = 4
# An expert is starved if it gets less than this part of an even share, and that is so many rows.
_STARVED, _LEAST_EVEN_SHARE = 0.02, 50
_STEPS_FOR_A_NOTE = 3


class Flow:
    """Which layers get no gradient, whether they run, and whether later layers use their output."""

    def __init__(self, history: History) -> None:
        self._history = history
        self.ran: set[str] = set()
        self.ran_with_autograd: set[str] = set()
        self.ran_in_checkpoint: set[str] = set()
        # The layers whose output has been seen to go into one that learns.
        self.feeding: set[str] = set()
        self.rows = Counter[str]()
        self.trace: Trace | None = None
        self._traced: set[str] = set()
        self._traces = 0
        # For each parameter: the ages at which backward gave it zeros, and others more.
        self._zero_ages: dict[str, list[int]] = {}

    def see(self, seen: Inspection) -> None:
        """Takes in the layers' calls, and decides what to trace."""
        if seen.flowing is not None and self.trace is not None:
            self.feeding |= seen.flowing
            self._traced |= self.trace.sources
            self._traces += 1
        if not seen.calls:
            return
        order: list[LayerCall] = []
        for call, has_autograd in _with_autograd(seen.calls):
            if call.rows == 0:
                continue
            self.ran.add(call.name)
            if has_autograd:
                self.ran_with_autograd.add(call.name)
                self.rows[call.name] += call.rows or 0
                order.append(call)
                if call.has_autograd is None:
                    self.ran_in_checkpoint.add(call.name)
        self.trace = self._next_trace(order) if self._traces < _MOST_TRACES else None

    def see_values(self, seen: Inspection) -> None:
        """Takes in the gradients that are zero."""
        for backward in seen.backwards:
            if (gradients := backward.gradients) is not None and backward.after() > 0:
                for name in gradients.norms.keys() & gradients.reached:
                    if gradients.norms[name]() == 0:
                        ages = self._zero_ages.setdefault(name, [])
                        ages[_ZEROS_BEFORE_TRACING:] = [seen.age]

    def missing(self) -> list[str]:
        """The trainable parameters that have never had a gradient, and that nothing has moved."""
        history = self._history
        others = history.with_gradient | history.moved
        names = [name for name in history.trainable() if name not in others]
        if not names or not (copies := _modules_around(history.moved - history.with_gradient)):
            return names
        # An average of the weights moves with no gradient, and some of its tensors hardly at all.
        copies -= _modules_around(history.with_gradient)
        return [name for name in names if copies.isdisjoint(_modules_around([name]))]

    def zeroed(self) -> list[str]:
        """The trainable parameters whose gradient has only ever been zero, several times."""
        history = self._history
        return [
            name
            for name, ages in self._zero_ages.items()
            if len(ages) >= _ZEROS_BEFORE_TRACING
            and name not in history.with_nonzero_gradient
            and (parameter := history.parameters.get(name)) is not None
            and parameter.is_trainable
        ]

    def zero_for(self, name: str) -> int:
        """For how many steps the parameter's gradient has been seen to be zero."""
        ages = self._zero_ages.get(name, [0])
        return ages[-1] - ages[0]

    def dead_layers(self) -> dict[str, list[str]]:
        """The layers of which no parameter gets anything, with their trainable parameters."""
        if not (dead := {*self.missing(), *self.zeroed()}):
            return {}
        layers = self._history.by_layer(self._history.trainable())
        return {layer: names for layer, names in layers.items() if dead.issuperset(names)}

    def experts(self) -> dict[str, list[str]]:
        """The experts in each container of them."""
        found: dict[str, dict[str, None]] = {}
        for parameter in self._history.parameters.values():
            if "experts." in parameter.layer and (match := _EXPERT.match(parameter.layer)):
                found.setdefault(match[1], {})[match[0]] = None
        return {container: [*experts] for container, experts in found.items()}

    @property
    def wants_layers(self) -> bool:
        """Whether the calls of the layers would tell anything."""
        has_suspects = self.missing() or self.zeroed() or self.experts()
        return bool(self._history.with_gradient and has_suspects)

    def _next_trace(self, order: list[LayerCall]) -> Trace | None:
        dead, learning = self.dead_layers(), self._history.with_gradient - {*self.zeroed()}
        # A layer's last call counts: a GAN's critic runs before the generator, and again after it.
        places = [
            place for place, call in enumerate(order) if learning.intersection(call.parameters)
        ]
        sinks = [order[place].name for place in places]
        earlier = [call.name for call in order[: max(places, default=0)]]
        sources = frozenset(name for name in earlier if name in dead and not _EXPERT.match(name))
        return Trace(sources, frozenset(sinks), len(sinks)) if sources - self._traced else None


class _OfFlow(Check):
    def __init__(self, history: History, flow: Flow) -> None:
        super().__init__(history)
        self._flow = flow


class NoGradient(_OfFlow):
    """A stray `detach`, a reentrant checkpoint, no `backward`, or a model that is all frozen."""

    name = "no-gradient"
    _batches_with_a_step = 0

    def see_values(self, seen: Inspection) -> Verdict | None:
        history, flow = self.history, self._flow
        self._batches_with_a_step += bool(seen.steps)
        if not (history.with_gradient or history.is_training):
            return self._of_the_whole_model(seen.age) if seen.is_thorough else None
        if not (seen.is_thorough and flow.feeding and history.is_training):
            return None
        set_aside = history.set_aside()
        layers = {
            layer: names
            for layer, names in flow.dead_layers().items()
            # A layer that is in no optimizer that steps is not meant to train, or not yet.
            if layer in flow.feeding
            and (history.stepped.issuperset(names) or not history.optimized)
            and set_aside.isdisjoint(names)
            and min(map(self._dead_for, names)) >= history.patience
        }
        if not layers:
            return None
        names = [name for each in layers.values() for name in each]
        what, fix = "no gradient", "Look for a detach(), .data or torch.tensor() behind them"
        if history.with_gradient.issuperset(names):
            what = "only zeros as gradients"
            fix = "Look behind them for round(), sign(), a factor of 0 or units that are all dead"
        elif not flow.ran_in_checkpoint.isdisjoint(layers):
            fix = (
                "They run in a reentrant checkpoint, which needs an input that requires a "
                "gradient. Pass use_reentrant=False"
            )
        return Verdict(
            subject(layers),
            f"the layers {quoted(layers)} ({history.share_of(names)}) run, and later layers learn "
            f"from their output, but they have had {what} for {min(map(self._dead_for, names))} "
            f"steps. They learn nothing. {fix}. If they are meant to stay as they are, call "
            "requires_grad_(False) on them",
        )

    def _of_the_whole_model(self, age: int) -> Verdict | None:
        history = self.history
        trainable = history.trainable()
        names = [name for name in trainable or history.parameters if name in history.stepped]
        # Frozen parameters get no checksums.
        steps = history.still_for(names) if trainable else age
        if not names or steps < history.patience or self._batches_with_a_step < _EMPTY_STEPS:
            return None
        if trainable:
            message = (
                f"none of its {len(names)} parameters has had a gradient or has changed in {steps} "
                "steps. The model learns nothing. Call loss.backward() before step(), and look for "
                "a detach(), .item() or torch.tensor() on the way to the loss"
            )
        else:
            message = (
                f"all {len(history.parameters)} parameters of the model have requires_grad=False, "
                f"and none has had a gradient in {steps} steps. The model learns nothing. Unfreeze "
                "the parameters that are to train, or load the adapter as trainable"
            )
        return Verdict(subject(history.by_layer(names)), f"the optimizer steps, but {message}")

    def _dead_for(self, name: str) -> int:
        if name in self.history.with_gradient:  # Weight decay moves it all the same.
            return self._flow.zero_for(name)
        return self.history.still_for([name])


class Frozen(_OfFlow):
    """Which layers do not train."""

    name = "frozen"

    def see(self, seen: Inspection) -> Verdict | None:
        history, flow = self.history, self._flow
        is_known = flow.ran or not flow.missing() or seen.age > _STEPS_FOR_A_NOTE
        if not (seen.is_thorough and history.with_gradient and is_known):
            return None
        # A GAN may freeze each network while the other one trains.
        kept_still = history.parameters.keys() - history.with_gradient - {*history.trainable()}
        frozen = [name for name in history.parameters if name in kept_still]
        without_autograd = flow.ran - flow.ran_with_autograd
        idle = [n for n in flow.missing() if history.parameters[n].layer in without_autograd]
        if not (layers := history.by_layer(frozen + idle)):
            return None
        causes = ["have requires_grad=False"] * bool(frozen) + ["run under no_grad"] * bool(idle)
        whole = history.by_layer(history.parameters)
        parts = [
            part
            for layer, names in layers.items()
            for part in ([layer] if len(names) == len(whole[layer]) else names)
        ]
        return Verdict(
            subject(layers),
            f"the parameters of {quoted(parts)} ({history.share_of(frozen + idle)}) "
            f"{' or '.join(causes)}, so they do not train. Unless that is meant, unfreeze them",
        )


class Unused(_OfFlow):
    """Trainable layers that never ran or whose output nothing used, and starved experts."""

    name = "unused"

    def see_values(self, seen: Inspection) -> Verdict | None:
        history, flow = self.history, self._flow
        steps = _STEPS_FOR_A_NOTE if history.is_over else history.patience
        if not (seen.is_thorough and history.with_gradient and seen.age > steps):
            return None
        explained = flow.feeding | (flow.ran - flow.ran_with_autograd)
        names = [
            name
            for name in flow.missing()
            if history.parameters[name].layer not in explained
            and history.still_for([name]) >= steps
        ]
        layers, starved = history.by_layer(names), dict(self._starved())
        sentences = []
        if names:
            cause = "they never ran, or nothing was seen to use their output"
            sentences.append(
                f"{quoted(names)} ({history.share_of(names)}) had no gradient in the "
                f"{history.still_for(names)} steps so far: {cause}. Unless that is meant, use them "
                "in forward() or remove them"
            )
        if starved:
            sentences.append(
                f"{quoted(starved)} got at most {max(starved.values()):.2%} of their layer's "
                "tokens, and so hardly learn. A loss that balances the router's load would help"
            )
        return Verdict(subject({**layers, **starved}), ". ".join(sentences)) if sentences else None

    def _starved(self) -> Iterator[tuple[str, float]]:
        rows = self._flow.rows
        for experts in self._flow.experts().values():
            total = sum(rows[expert] for expert in experts)
            if (even := total / len(experts)) >= _LEAST_EVEN_SHARE:
                yield from ((e, rows[e] / total) for e in experts if rows[e] < _STARVED * even)


def _with_autograd(calls: list[LayerCall]) -> list[tuple[LayerCall, bool]]:
    """Where a checkpoint hides whether autograd was on, the module around it tells."""
    known: dict[str, bool] = {}
    found = []
    for call in reversed(calls):
        name = call.name
        if call.has_autograd is not None:
            known[name] = call.has_autograd
        while name and name not in known:
            name = name.rpartition(".")[0]
        found.append((call, known.get(name, True)))
    return found[::-1]


def _modules_around(parameters: Iterable[str]) -> set[str]:
    return {name[:end] for name in parameters for end, letter in enumerate(name) if letter == "."}
