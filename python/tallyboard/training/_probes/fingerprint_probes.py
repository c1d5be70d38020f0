"""Records the fingerprints of a step: when they are taken, and which step they belong to."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from tallyboard._errors import OnceWarner
from tallyboard._snapshot.fingerprints import STARTING_WEIGHTS, Fingerprint, FingerprintedStep
from tallyboard._snapshot.rows import ACTIVATION_GRADIENTS, ACTIVATIONS, GRADIENTS, WEIGHTS, Key
from tallyboard.training._loop.clock import Due
from tallyboard.training._probes import advice, circumstances, fingerprint_passes, model
from tallyboard.training._probes.base import ProbeOptions
from tallyboard.training._probes.fingerprint_passes import Passes, PassProbe
from tallyboard.training._probes.fingerprint_shards import is_sharded
from tallyboard.training._probes.fingerprinting import Fingerprinting
from tallyboard.training._probes.layers import LayerHooks
from tallyboard.training._probes.optimizers import Optimizers
from tallyboard.training._probes.parameters import Parameters
from tallyboard.training._probes.step_hooks import StepHooks
from tallyboard.training._topics import FINGERPRINTS, OF_WEIGHTS, Topics

_OF_PARAMETERS = STARTING_WEIGHTS, GRADIENTS, WEIGHTS
# These topics read the same tensors.
_SHARING = OF_WEIGHTS | {"activations", "gradients", "gradient_norms"}


class _OptimizerHooks(StepHooks):
    """Calls two functions with the optimizer: before its step, and once it has its gradients."""

    def __init__(
        self, optimizer: Any, before: Callable[[Any], None], read: Callable[[Any], None]
    ) -> None:
        super().__init__(optimizer)
        self._before, self._read = before, read
        # Whether a step has come due since it last stepped; whether it has since the last report.
        self.is_awaited = self.has_stepped = False

    def _begin(self, has_closure: bool) -> None:
        self._before(self.optimizer)

    def _on_closure(self) -> None:
        pass

    def _read_gradients(self) -> None:
        self._read(self.optimizer)

    def _end(self) -> None:
        self.has_stepped = True


class FingerprintProbes:
    """A step that is due is followed until each optimizer has stepped, over several reports."""

    def __init__(
        self,
        root: nn.Module,
        layers: LayerHooks,
        parameters: Parameters,
        optimizers: Optimizers,
        options: ProbeOptions,
        warner: OnceWarner,
    ) -> None:
        own = options.fingerprints
        assert own is not None
        self._root, self._parameters, self._optimizers = root, parameters, optimizers
        self._options, self._shared, self._warner = options, own.shared, warner
        self._prints = Fingerprinting(own.shared, _OF_PARAMETERS)
        self._passes = PassProbe(root, layers, self._prints, options, own, self._on_first_pass)
        self._hooks: dict[int, _OptimizerHooks] = {}
        self._output_gradients = own.output_gradients
        self._needs_start = True
        # The step that has the starting weights.
        self._first_step: int | None = None
        # Whether a step came due before the hooks were there. The next one takes its place.
        self._is_owed = False
        self._is_expected = self._is_wanted = False
        self._due_step: int | None = None
        self._reported_step: int | None = None
        # The last record, without its tensors, and the calls of its step so far.
        self._last: FingerprintedStep | None = None
        self._calls: Counter[tuple[str, str]] = Counter()
        self._clear()

    def _clear(self) -> None:
        """Starts on the next report."""
        self._record = FingerprintedStep(0)
        self._settings: circumstances.LaterSettings = {}
        self._updates: Counter[str] = Counter()
        self._has_start = self._stepped_before_pass = self._is_late = False
        for each in self._hooks.values():
            each.has_stepped = False

    @property
    def is_overdue(self) -> bool:
        """Whether something of a due step has yet to be seen."""
        return self._is_owed or any(each.is_awaited for each in self._hooks.values())

    def restart(self) -> None:
        """Takes the starting weights again, for training that has gone back to a checkpoint."""
        self._needs_start, self._last = True, None

    def arm(self, expected: Topics) -> None:
        """Adds or removes the hooks. The other probes must have been armed."""
        self._is_expected = self._is_owed or not expected.isdisjoint(FINGERPRINTS)
        may_go_on = self.is_overdue and self._reported_step == self._due_step
        self._shared.clear()
        self._shared.is_on = self._is_expected and not expected.isdisjoint(_SHARING)
        if self._shared.is_on:  # Our hooks must come after theirs.
            self._passes.arm(False)
            for each in self._hooks.values():
                each.set_hooks(False)
        gradients = self._output_gradients
        if gradients is None:
            gradients = self._needs_start or (may_go_on and self._due_step == self._first_step)
        self._passes.arm(self._is_expected or may_go_on, gradients)
        self._follow_optimizers()

    def _follow_optimizers(self) -> None:
        """Moves the hooks to the optimizers that are in use now."""
        old, self._hooks = self._hooks, {}
        for probe in () if self._optimizers.are_deepspeeds else self._optimizers.probes:
            each = old.pop(id(probe.optimizer), None)
            each = each or _OptimizerHooks(probe.optimizer, self._before_step, self._read_gradients)
            each.set_hooks(self._is_expected or each.is_awaited)
            self._hooks[id(probe.optimizer)] = each
        for each in old.values():
            each.close()

    def pause(self, paused: bool) -> None:
        """Ignores the passes that follow, or heeds them again."""
        self._passes.paused = paused

    def abandon(self) -> None:
        """Ignores the optimizers too, for a Monitor that was never closed."""
        for each in self._hooks.values():
            each.paused = True

    def forget_forward(self) -> None:
        """Drops what was seen of passes that no training report belongs to."""
        self._passes.forget()

    def submit(self, due: Due, step: int) -> None:
        """Starts on the weights, if this report is recorded."""
        hooks, is_due = self._hooks.values(), not due.scheduled.isdisjoint(FINGERPRINTS)
        if begins := (is_due or self._is_owed) and self._is_expected:
            self._due_step = step
        self._is_owed = (is_due or self._is_owed) and not begins
        self._is_wanted = step == self._due_step or any(each.is_awaited for each in hooks)
        follows_record = self._last is not None and self._last.step == self._reported_step
        self._is_late = follows_record and self._stepped_before_pass and self._passes.seen.has_begun
        self._reported_step = step
        has_stepped = any(each.has_stepped for each in hooks)
        for each in hooks:
            is_done = each.has_stepped and not (begins and self._is_late)
            each.is_awaited = (begins or each.is_awaited) and not is_done
        if not self._is_wanted:
            return
        if hooks:
            self._add_start()
        else:
            self._read_gradients(None)
        if has_stepped or not hooks:
            self._add(WEIGHTS, self._chosen_parameters())

    def take(self, step: int) -> list[FingerprintedStep]:
        """The records of this report."""
        seen, record, settings = self._passes.take(), self._record, self._settings
        is_late, has_start = self._is_late, self._has_start
        self._clear()
        if not self._is_wanted:
            self._prints.discard(lambda _key: True)
            return []
        self._is_wanted = False
        if has_start:
            self._needs_start, self._first_step = False, step
        parameters = self._parameters
        outcomes = self._prints.take(parameters.devices or () if parameters.are_sharded else None)
        if not self._options.writes:
            return []
        record.step, record.forward_passes = step, max(seen.entries.values(), default=0)
        record.tensors = _finished(self._usable(outcomes), seen)
        record.optimizer = {name: v() if callable(v) else v for name, v in settings.items()}
        record.environment = circumstances.environment(parameters.devices or ())
        record.environment["autocast"] = seen.autocast
        if seen.scale is not None:
            record.environment["loss_scale"] = seen.scale()
        ranks = circumstances.data_parallel_ranks(self._root, parameters.local().values())
        record.data_parallel_ranks = ranks
        self._warn_of_gaps(record, seen)
        records = [record]
        if is_late and self._last is not None:
            records.insert(0, _take_update(record, self._last.step))
        return [self._numbered(each) for each in records if each.tensors]

    def close(self) -> None:
        """Removes the hooks."""
        self._passes.close()
        for each in self._hooks.values():
            each.close()

    def _on_first_pass(self) -> None:
        if self._options.writes:
            self._record.modes = model.modes(self._root)
            if self._parameters.devices is None:
                self._parameters.current()
            self._record.random_state = circumstances.random_state(self._parameters.devices or ())
        if not self._needs_start:
            return
        # The pass will change buffers. Parameters wait for the optimizer if there is one, since
        # by now FSDP2 has gathered and cast them, and lazy modules have yet to make them.
        self._add(STARTING_WEIGHTS, self._parameters.selected(model.buffers(self._root)))
        if not self._hooks:
            self._has_start = False
            self._add_start()

    def _add_start(self) -> None:
        if self._needs_start and not self._has_start:
            self._has_start = True
            self._add(STARTING_WEIGHTS, self._chosen_parameters())

    def _before_step(self, optimizer: Any) -> None:
        self._add_start()
        self._stepped_before_pass |= not self._passes.seen.has_begun
        prefix = f"{[*self._hooks].index(id(optimizer))}/" if len(self._hooks) > 1 else ""
        for name, value in circumstances.of_optimizer(optimizer).items():
            self._settings.setdefault(prefix + name, value)

    def _read_gradients(self, optimizer: Any) -> None:
        self._stepped_before_pass &= not self._passes.seen.has_begun  # A closure has run one.
        chosen = self._chosen_parameters()
        if len(self._hooks) > 1:
            own = {*map(id, self._hooks[id(optimizer)].own_parameters())}
            chosen = {name: p for name, p in chosen.items() if id(p) in own}
        gradients = {name: g for name, p in reversed(chosen.items()) if (g := p.grad) is not None}
        self._updates.update(gradients.keys())
        self._add(GRADIENTS, gradients)
        self._shared.clear()

    def _chosen_parameters(self) -> dict[str, Tensor]:
        found = self._parameters.current()
        return {} if self._is_deepspeed() else self._parameters.selected(found)

    def _add(self, kind: str, values: Mapping[str, Tensor]) -> None:
        if not self._options.writes:
            values = {name: each for name, each in values.items() if is_sharded(each)}
        calls = self._updates if kind == GRADIENTS else {}
        self._prints.add({Key(kind, n, calls.get(n, 1)): each for n, each in values.items()})

    def _is_deepspeed(self) -> bool:
        return self._parameters.are_deepspeeds or self._optimizers.are_deepspeeds

    def _usable(self, outcomes: Mapping[Key, Fingerprint | Exception]) -> dict[Key, Fingerprint]:
        """One warning for each kind and cause, since a cause may hold for every layer."""
        for key, outcome in outcomes.items():
            if isinstance(outcome, Exception):
                message = f"{key.tag!r} has none, nor has any other of its kind where {outcome}"
                self._warner.warn("fingerprints", f"{key.kind}: {outcome}", message)
        return {key: each for key, each in outcomes.items() if not isinstance(each, Exception)}

    def _warn_of_gaps(self, record: FingerprintedStep, seen: Passes) -> None:
        has_gradients = any(key.kind == GRADIENTS for key in record.tensors)
        causes = {
            advice.DEEPSPEED_FINGERPRINTS: self._is_deepspeed(),
            advice.UNSEEN_FINGERPRINTS: has_gradients and not (seen.has_outputs or self._last),
            advice.FINGERPRINTS_WITHOUT_OPTIMIZER: seen.has_trained
            and not (has_gradients or self._hooks or self._is_deepspeed()),
        }
        for message in filter(causes.get, causes):
            self._warner.warn("fingerprints", message, message)

    def _numbered(self, record: FingerprintedStep) -> FingerprintedStep:
        """A further report of a step goes on counting that step's calls."""
        if self._last is not None and self._last.step == record.step:
            record.part = self._last.part + 1
            record.tensors = {
                key._replace(call=key.call + self._calls[_counted_as(key)]): each
                for key, each in record.tensors.items()
            }
        else:
            self._calls = Counter()
        self._last = FingerprintedStep(record.step, part=record.part)
        for kind, name, call in record.tensors:
            if kind != ACTIVATION_GRADIENTS:
                self._calls[kind, name] = call
        return record


def _counted_as(key: Key) -> tuple[str, str]:
    return ACTIVATIONS if key.kind == ACTIVATION_GRADIENTS else key.kind, key.name


def _finished(prints: dict[Key, Fingerprint], seen: Passes) -> dict[Key, Fingerprint]:
    """Puts the starting weights first, and makes an output's gradient independent of its hook.

    That may have seen the gradient of a linear layer's flat product, and a GradScaler's factor.
    A gradient that came in several passes is left out, since only its last part was kept.
    """
    for key, passes in seen.backward_passes.items():
        if passes > 1:
            prints.pop(key, None)
    scale = (seen.scale and seen.scale()) or 1
    for key, each in prints.items():
        if key.kind == ACTIVATION_GRADIENTS:
            output = prints.get(Key(ACTIVATIONS, key.name, key.call), each)
            shape = output.shape if math.prod(output.shape) == math.prod(each.shape) else each.shape
            prints[key] = each._replace(
                shape=shape, sketch=each.sketch / scale, norm=each.norm / scale
            )
    return {key: each for key, each in prints.items() if key.kind == STARTING_WEIGHTS} | prints


def _take_update(record: FingerprintedStep, step: int) -> FingerprintedStep:
    """Moves an update to the step before, for a loop that reports before its optimizer steps."""
    moved = [key for key in record.tensors if key.kind not in fingerprint_passes.KINDS]
    update = FingerprintedStep(step, {key: record.tensors.pop(key) for key in moved})
    update.optimizer, record.optimizer = record.optimizer, {}
    update.data_parallel_ranks = record.data_parallel_ranks
    return update
