"""What a step of DeepSpeed's optimizer shows.

Under ZeRO, each rank has a part of every gradient, and reading one is a collective. All of that
happens inside the optimizer's step, which every rank takes. So it does not matter which ranks
report, or what is due on them.
"""

import math
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tallyboard._errors import OnceWarner
from tallyboard._snapshot.rows import GRADIENTS, WEIGHTS, Key
from tallyboard.training._probes import advice
from tallyboard.training._probes import deepspeed_tensors as tensors
from tallyboard.training._probes.changes import Change
from tallyboard.training._probes.measuring import STATISTICS, Measurement
from tallyboard.training._probes.parameters import Gradients, Parameters
from tallyboard.training._probes.unobserved import unobserved
from tallyboard.training._probes.updates import Update, UpdateProbe
from tallyboard.training._topics import NOTHING, OF_UPDATES, OF_WEIGHTS, RATIOS, Topics

_OF_GRADIENTS = frozenset({"gradients", "gradient_norms"})
_READ_TOGETHER = sorted(_OF_GRADIENTS | RATIOS | OF_WEIGHTS)
# DeepSpeed adds this to the norm that it clips by.
_CLIPPING_EPSILON = 1e-6


class _Ranks:
    """The Monitors of all ranks. Counting them in torch's store needs no collective."""

    def __init__(self) -> None:
        self._store = dist.distributed_c10d._get_default_store()
        self._key = f"tallyboard/monitors/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        self._store.add(self._key, 1)

    def are_all_here(self) -> bool:
        """Ask after a backward pass: all ranks have then got as far as making their Monitors."""
        return self._store.add(self._key, 0) == dist.get_world_size()

    def wanted_by_any(self, topics: Topics) -> Topics:
        flags = torch.tensor([each in topics for each in _READ_TOGETHER], dtype=torch.int32)
        dist.all_reduce(flags := flags.to(tensors.device()))
        return frozenset(each for each, n in zip(_READ_TOGETHER, flags.tolist(), strict=True) if n)

    def leave(self) -> None:
        with suppress(dist.DistError):  # The store may have ended with its rank.
            self._store.add(self._key, -1)


class DeepSpeedProbe(UpdateProbe):
    """Reads the gradients before DeepSpeed's step, and unscales and clips them as it will."""

    def __init__(
        self, optimizer: Any, parameters: Parameters, has_recorder: bool, warner: OnceWarner
    ) -> None:
        super().__init__(optimizer, parameters, None)
        self._has_recorder, self._warner = has_recorder, warner
        self._obstacle = tensors.obstacle(optimizer)
        trained = self.own_parameters()
        self._has_weights = any(map(tensors.is_partitioned, parameters.local().values()))
        self.followed_topics = OF_UPDATES | OF_WEIGHTS if self._has_weights else OF_UPDATES
        is_shared = (
            any(map(tensors.has_partitioned_gradient, trained)) and dist.get_world_size() > 1
        )
        self._ranks = _Ranks() if is_shared and self._obstacle is None else None
        self._has_stepped = False

    def own_parameters(self) -> list[Tensor]:
        """The model's parameters that the optimizer updates."""
        return tensors.trained_parameters(self.optimizer)

    def set_hooks(self, wanted: bool) -> None:
        """A rank that shares gradients keeps its hook, since another rank may need its part."""
        super().set_hooks(wanted or self._ranks is not None)

    def close(self) -> None:
        """Removes all hooks."""
        ranks, self._ranks = self._ranks, None
        super().close()
        if ranks is not None:
            ranks.leave()

    def _around_step(self, step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        update = Update(NOTHING if self.paused else self._topics, self._step)
        topics = unobserved(self._topics_to_read, update.topics)
        before = unobserved(self._read_before_step, update, topics)
        result = step(*args, **kwargs)
        # DeepSpeed skips a step whose gradients are not finite. What was due waits for the next.
        if not getattr(self.optimizer, "overflow", False):
            unobserved(self._read_after_step, update, topics, before)
            self._finished = update
        return result

    def _topics_to_read(self, own: Topics) -> Topics:
        if not self._has_stepped:
            self._has_stepped = True
            if self._ranks is not None and not self._ranks.are_all_here():
                self._obstacle = "unless each rank has one open Monitor"
            self._warn_of_gaps()
        if self._obstacle is not None:
            return NOTHING
        wanted = own if self._parameters.writes else NOTHING
        return wanted if self._ranks is None else self._ranks.wanted_by_any(wanted)

    def _warn_of_gaps(self) -> None:
        if not self._parameters.writes:
            return
        if self._obstacle is not None:
            missing = ", update ratios or weights" if self._has_weights else " or update ratios"
            message = f"under DeepSpeed, no gradients{missing} are logged {self._obstacle}"
            self._warner.warn("gradients", "deepspeed", message)
        elif self._has_recorder:
            self._warner.warn("flight_recorder", "deepspeed", advice.DEEPSPEED_RECORDER)

    def _read_before_step(self, update: Update, topics: Topics) -> dict[str, Tensor]:
        """Starts on the gradients, and returns a copy of this rank's part of the weights."""
        trained = self._owned(self._parameters.local()) if topics else {}
        if topics & _OF_GRADIENTS:
            self._read_gradients_into(update, trained)
        chosen = self._parameters.selected(trained) if topics & RATIOS else {}
        parts = tensors.master_weights(self.optimizer, [*chosen.values()])
        return {name: part.clone() for name, part in zip(chosen, parts, strict=True)}

    def _read_gradients_into(self, update: Update, trained: dict[str, Tensor]) -> None:
        """One gradient at a time is gathered, so clipping takes a second pass."""
        factor = 1 / getattr(self.optimizer, "loss_scale", 1)
        if (most := self.optimizer.clip_grad) > 0:
            wholes = (tensors.whole_gradient(parameter) for parameter in trained.values())
            norm = factor * math.hypot(*_norms(each for each in wholes if each is not None))
            update.norm_before_clipping = norm
            factor /= max((norm + _CLIPPING_EPSILON) / most, 1)
        chosen, selected, others = (
            self._parameters.selected(trained),
            self._new_measurement(),
            self._new_measurement(),
        )
        request = self._parameters.with_histogram if "gradients" in update.topics else STATISTICS
        is_wanted = self._parameters.writes and update.topics & _OF_GRADIENTS
        for name, parameter in trained.items():
            if (gradient := tensors.whole_gradient(parameter)) is not None and is_wanted:
                values = {Key(GRADIENTS, name): gradient.float() * factor}
                if name in chosen:
                    selected.add(values, request)
                else:
                    others.add(values, STATISTICS)
        update.gradients = Gradients(selected, others)

    def _read_after_step(self, update: Update, topics: Topics, before: dict[str, Tensor]) -> None:
        self._read_rates(update)
        parameters = self._parameters.local() if topics else {}
        if before:
            parts = tensors.master_weights(self.optimizer, [parameters[name] for name in before])
            pairs = zip(before.values(), parts, strict=True)
            norms = _norms(old.sub_(new) for old, new in pairs)
            if self._ranks is not None:
                squares = torch.tensor(norms, dtype=torch.float64).square().to(tensors.device())
                dist.all_reduce(squares)
                norms = squares.sqrt().tolist()
            update.changes = dict(zip(before, map(Change, norms), strict=True)).copy
        if self._has_weights and topics & (OF_WEIGHTS | RATIOS):
            update.weights = weights = self._new_measurement()
            request = self._parameters.with_histogram if "weights" in update.topics else STATISTICS
            for name, parameter in self._parameters.selected(parameters).items():
                with tensors.whole_weight(parameter) as values:
                    if self._parameters.writes:
                        weights.add({Key(WEIGHTS, name): values}, request)

    def _new_measurement(self) -> Measurement:
        return self._parameters.measure(WEIGHTS, {}, STATISTICS, self._step)


def _norms(values: Iterable[Tensor]) -> list[float]:
    """All are queued before the first is waited for."""
    norms = [torch.linalg.vector_norm(each, dtype=torch.float64) for each in values]
    return [norm.item() for norm in norms]
