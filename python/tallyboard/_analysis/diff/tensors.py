"""Compares the fingerprints of two runs, step after step, up to the first real change."""

import math
from collections.abc import Collection, Iterable

from tallyboard._analysis.diff import clues, rounding, selection, settings
from tallyboard._analysis.diff.coverage import Coverage
from tallyboard._analysis.diff.distances import Pair, pairs_of
from tallyboard._analysis.diff.result import (
    DIFFERENT,
    IDENTICAL,
    ROUNDING,
    SETTINGS,
    Comparison,
    Setting,
)
from tallyboard._analysis.diff.steps import Walker, common_steps
from tallyboard._analysis.diff.updates import Updates
from tallyboard._snapshot.fingerprints import INPUTS, STARTING_WEIGHTS, FingerprintedStep
from tallyboard._snapshot.rows import ACTIVATION_GRADIENTS, ACTIVATIONS, GRADIENTS, WEIGHTS

Steps = Iterable[FingerprintedStep]

_MATMUL_FORMATS = {"high": "tf32", "medium": "bfloat16"}
_MODULES_FOR_AN_OUTPUT = 4


class TensorJudge:
    """`run` gives the verdict. `noise` is a run that differs from `a` only by rounding."""

    def __init__(self, a: Steps, b: Steps, noise: Steps = (), exact: bool = False) -> None:
        self._a, self._b, self._noise, self._exact = Walker(a), Walker(b), Walker(noise), exact
        self.coverage = Coverage()
        # The last step before the drift, and the largest limit of an output up to there.
        self.last_clear_step: int | None = None
        self.output_limit = 0.0
        # The steps without fingerprints just before a real change.
        self.unseen_steps = range(0)
        # Whether a real change was first seen in a gradient that several ranks add to.
        self.may_be_another_rank = False
        self._result = Comparison()
        self._settings: dict[str, Setting] = {}
        self._updates, self._inherited = Updates(), rounding.Inherited()
        self._noise_in_weights = 0.0
        self._last: FingerprintedStep | None = None

    def run(self) -> Comparison | None:
        """None if the runs have no fingerprints of the model in common."""
        for a, b in common_steps(self._a, self._b):
            if self._result.verdict != DIFFERENT:
                self._compare(a, b)
                self._last = a
        self.coverage.lone_steps = self._a.lone, self._b.lone
        self._result.settings = list(self._settings.values())
        return self._result if self.coverage.has_the_model else None

    def _compare(self, a: FingerprintedStep, b: FingerprintedStep) -> None:
        first, second = selection.comparable(self._a, self._b)
        pairs = pairs_of(first, second)
        self.coverage.add(a.step, first, second, pairs, selection.splits_batch_differently(a, b))
        for setting in settings.differing_settings(a, b):
            self._settings.setdefault(setting.name, setting)
        if any(pair.error for pair in pairs):
            if not self._exact:
                self._set_limits(pairs, a, b)
            self._judge(pairs, a)
        has_past = self._a.previous is not None or self._b.previous is not None
        if self._result.verdict != DIFFERENT and (name := settings.changed_update(a, b, has_past)):
            self._result = Comparison(DIFFERENT, a.step, SETTINGS, name)
        if self._result.drift_step is None:
            self.last_clear_step = a.step

    def _set_limits(self, pairs: list[Pair], a: FingerprintedStep, b: FingerprintedStep) -> None:
        unit = _unit_of_arithmetic(a, b)
        inherited, noise = self._inherited, self._errors_of_noise(a.step)
        weights = _largest(pair.error for pair in pairs if pair.key.kind == WEIGHTS)
        noise_in_weights = _largest(pair.error for pair in noise if pair.key.kind == WEIGHTS)
        is_after_gap = self._last is not None and not self._a.follows(self._last)
        if is_after_gap and self._may_round_differently():
            # Steps that were not seen have changed the weights about as they are after this one.
            inherited.weights = max(inherited.weights, weights)
            self._noise_in_weights = max(self._noise_in_weights, noise_in_weights)
        unseen = _unseen_layers(pairs, a.modes)
        forward = rounding.set_limits(pairs, unit, inherited, unseen)
        if noise:
            excess = inherited.weights / self._noise_in_weights if self._noise_in_weights else 1
            rounding.follow_noise(pairs, {pair.key: pair.error for pair in noise}, unit, excess)
        self._updates.see_gradients(pairs)
        is_noisy = self._result.verdict == ROUNDING or not any(
            p.key.kind == GRADIENTS for p in pairs
        )
        is_noisy |= any(pair.error for pair in pairs if pair.key.kind != WEIGHTS)
        self._updates.judge(pairs, (self._a.weights_before(), self._b.weights_before()), is_noisy)
        has_drifted = rounding.grown(inherited.largest) >= rounding.USELESS_LIMIT
        if has_drifted and self._result.drift_step is None:
            self._result.drift_step = a.step
        if self._result.drift_step is not None:
            _excuse_drift(pairs)
        outputs = [pair for pair in pairs if pair.key.kind == ACTIVATIONS]
        activations = _largest(pair.error for pair in outputs)
        gain = max(inherited.gain, activations / max(unit, inherited.weights)) if unseen else 1
        exposure = inherited.exposure + forward
        self._inherited = rounding.Inherited(weights, activations, exposure, gain)
        self._noise_in_weights = noise_in_weights

    def _errors_of_noise(self, step: int) -> list[Pair]:
        if self._noise.seek(step) is None:
            return []
        self.coverage.noise_steps += 1
        return pairs_of(*selection.comparable(self._a, self._noise))

    def _may_round_differently(self) -> bool:
        """Runs that were identical stay so, unless something about them differs."""
        changed = (name for name in self._settings if not name.startswith(settings.RANDOM_STATE))
        return self._result.verdict == ROUNDING or any(changed)

    def _judge(self, pairs: list[Pair], a: FingerprintedStep) -> None:
        result = self._result
        if result.drift_step is None:
            limits = (pair.limit for pair in pairs if pair.key.kind == ACTIVATIONS)
            self.output_limit = max(self.output_limit, _largest(limits))
        beyond = [index for index, pair in enumerate(pairs) if pair.error > pair.limit]
        if beyond:
            result = self._result = Comparison()
            index = beyond[0] if self._exact else clues.behind_clipping(pairs, beyond[0], result)
            result.blame(DIFFERENT, clues.points(a.step, pairs), index)
            for kind, names in (INPUTS, result.inputs), (STARTING_WEIGHTS, result.starting_weights):
                names += [pairs[i].key.label for i in beyond if pairs[i].key.kind == kind]
            # A factor that all gradients share has its own hint, and is no layer's fault.
            if index != beyond[0] or not result.hints:
                result.hints[:0] = clues.where_to_look(pairs, index, self._settings)
            is_shared = a.data_parallel_ranks > 1 and pairs[index].key.kind == GRADIENTS
            self.may_be_another_rank = is_shared and not self.coverage.split
            if result.starting_weights:
                result.hints += clues.same_start(self._a.first, self._b.first)
            if self._last is not None and not self._a.follows(self._last):
                self.unseen_steps = range(self._last.step + 1, a.step)
                result.hints.append(clues.gap(self._last.step, a.step))
        elif result.verdict == IDENTICAL:
            index = next(index for index, pair in enumerate(pairs) if pair.error)
            result.blame(ROUNDING, clues.points(a.step, pairs), index)
            result.could_hide = clues.could_hide(pairs, {})
        elif result.drift_step is None:
            result.could_hide_later = clues.could_hide(pairs, result.could_hide_later)


def _largest(errors: Iterable[float]) -> float:
    return max(filter(math.isfinite, errors), default=0.0)


def _unit_of_arithmetic(*steps: FingerprintedStep) -> float:
    """A float32 tensor may have been computed in a narrower format."""
    formats = set()
    for step in steps:
        environment = step.environment
        formats |= {tensor.dtype for tensor in step.tensors.values()}
        formats.add(str(environment.get("autocast")))
        formats.add(_MATMUL_FORMATS.get(str(environment.get("float32_matmul_precision")), ""))
        if environment.get("tf32_matmul") or environment.get("tf32_convolution"):
            formats.add("tf32")
    return rounding.unit_of(formats)


def _unseen_layers(pairs: list[Pair], modules: Collection[str]) -> int:
    """How many layers there are for each output that is compared, or 0 if most have their own."""
    trained = {pair.key.layer for pair in pairs if pair.key.kind == WEIGHTS}
    seen = {pair.key.name for pair in pairs if pair.key.kind == ACTIVATIONS}
    if 2 * len(trained & seen) < len(trained):
        return math.ceil(len(trained) / max(len(seen), 1))
    # A Monitor's `include` leaves out a layer's weights too. Many modules are never called.
    leaves = {*modules} - {name.rpartition(".")[0] for name in modules}
    each = len(leaves) // max(len(seen), 1)
    return each if each >= _MODULES_FOR_AN_OUTPUT else 0


def _excuse_drift(pairs: list[Pair]) -> None:
    """Drift explains any error, but not other inputs, another shape or weights that are NaN."""
    for pair in pairs:
        if pair.key.kind in (ACTIVATIONS, ACTIVATION_GRADIENTS, GRADIENTS) or (
            pair.key.kind != INPUTS and math.isfinite(pair.error)
        ):
            pair.limit = math.inf
