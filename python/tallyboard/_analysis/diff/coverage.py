"""Which fingerprints were compared, and which were not."""

from collections.abc import Iterator

from tallyboard._analysis.diff.distances import Pair, Tensors
from tallyboard._analysis.diff.steps import StepRange
from tallyboard._reading.listener import counted, some
from tallyboard._snapshot.fingerprints import INPUTS, STARTING_WEIGHTS
from tallyboard._snapshot.rows import ACTIVATION_GRADIENTS, ACTIVATIONS, GRADIENTS, WEIGHTS

_NOUNS = {
    INPUTS: "input",
    ACTIVATIONS: "layer output",
    ACTIVATION_GRADIENTS: "output gradient",
    GRADIENTS: "gradient",
    WEIGHTS: "weight",
    STARTING_WEIGHTS: "starting weight",
}
_IMPLIED_BY = {ACTIVATION_GRADIENTS: ACTIVATIONS, GRADIENTS: WEIGHTS, STARTING_WEIGHTS: WEIGHTS}


class Coverage:
    """Its size depends on the model, and not on the number of steps."""

    def __init__(self) -> None:
        self.steps = StepRange()
        self.lone_steps = StepRange(), StepRange()
        self.noise_steps = 0
        # Why only weights and gradients were compared.
        self.split = ""
        self.has_the_model = False
        self._tensors = 0
        self._kinds: set[str] = set()
        self._names: dict[str, dict[str, None]] = {STARTING_WEIGHTS: {}, WEIGHTS: {}}
        # For each place where tensors were found unmatched, their names by kind.
        self._lone: dict[tuple[str, str], dict[str, None]] = {}

    def add(self, step: int, a: Tensors, b: Tensors, pairs: list[Pair], split: str) -> None:
        """Takes the tensors of a step, and those of them that were compared."""
        self.steps.add(step, step)
        self.split = self.split or split
        self._tensors += len(pairs)
        self._kinds.update(pair.key.kind for pair in pairs)
        self.has_the_model = bool(self._kinds - {INPUTS})
        for kind, names in self._names.items():
            names.update({pair.key.name: None for pair in pairs if pair.key.kind == kind})
        if len(pairs) == len(a) == len(b):
            return
        compared = {pair.key for pair in pairs}
        names_a, names_b = ({key[:2] for key in tensors} for tensors in (a, b))
        for side, tensors, others in ("A", a, names_b), ("B", b, names_a):
            for key in tensors:
                if key not in compared:
                    is_in_both = key[:2] in others
                    where = "with other numbers of calls" if is_in_both else f"only in {side}"
                    self._lone.setdefault((where, key.kind), {})[key.name] = None

    def compared(self) -> str:
        """In a few words."""
        tensors = counted(self._tensors, "tensor")
        if self.steps.count == 1:
            return f"{tensors} of {self.steps}"
        return f"{tensors} of {self.steps.count:,} steps ({self.steps.first} to {self.steps.last})"

    def not_compared(self) -> Iterator[str]:
        """A line for each reason."""
        if self.split:
            yield (
                f"inputs, outputs and curves, since each covers another part of the batch "
                f"({self.split}): only weights and gradients were compared"
            )
        for side, steps in zip("AB", self.lone_steps, strict=True):
            if steps.count:
                count = counted(steps.count, "fingerprinted step")
                yield f"{count} only in {side} ({steps.listed()})"
        started, trained = self._names[STARTING_WEIGHTS], self._names[WEIGHTS]
        if trained and (buffers := [name for name in started if name not in trained]):
            names = some(buffers, len(buffers))
            yield f"{counted(len(buffers), 'buffer')} after the start: {names}"
        for (where, kind), lone in self._lone.items():
            listed = self._lone.get((where, _IMPLIED_BY.get(kind, "")), {})
            if rest := [name for name in lone if name not in listed]:
                noun = _NOUNS.get(kind, kind)
                yield f"{counted(len(rest), noun)} {where}: {some(rest, len(rest))}"

    def lone_names(self, side: str) -> list[str]:
        """All inputs, layers and parameters that only "A" or only "B" has."""
        kinds = INPUTS, ACTIVATIONS, WEIGHTS
        return [name for kind in kinds for name in self._lone.get((f"only in {side}", kind), ())]
