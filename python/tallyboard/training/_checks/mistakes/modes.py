"""Training mode and eval mode, each where the other belongs."""

from tallyboard.training._checks.mistakes.check import Check, Verdict, quoted, subject
from tallyboard.training._checks.mistakes.facts import Inspection

_STEPS_IN_EVAL_MODE, _STEPS_FOR_A_NOTE = 10, 3


class TrainedInEvalMode(Check):
    """No `train()` after validation. Eval mode from the start is only a note."""

    name = "trained-in-eval-mode"
    # Whether the model was in training mode at some step, and before an evaluation that came first.
    has_left_training_mode = was_evaluated_first = False
    _runs = True
    _steps = _since = 0

    def see(self, seen: Inspection) -> Verdict | None:
        if not seen.backwards:
            return None
        if seen.is_thorough:
            gradients = (backward.gradients for backward in seen.backwards)
            self._runs = bool(seen.input_checksums) or any(g and g.reached for g in gradients)
        parameters = self.history.parameters.values()
        trained = sum(each.size for each in parameters if each.is_trainable)
        # Copies of the model may do the training, or it may only judge something else.
        if not self._runs or (parameters and not trained):
            self.wants_more, self._steps = False, 0
            return None
        # A network that is mostly frozen, as under a linear probe, is kept in eval mode on purpose.
        if self.was_evaluated_first and 2 * trained > sum(each.size for each in parameters):
            self.has_left_training_mode = True
        in_eval_mode = all(backward.is_in_eval_mode for backward in seen.backwards)
        self.wants_more = in_eval_mode and not seen.was_called_in_training_mode
        if not self.wants_more:
            self.has_left_training_mode, self._steps = True, 0
            return None
        self._since, self._steps = self._since if self._steps else seen.step, self._steps + 1
        effect = "So dropout is off, and batch norm neither uses nor learns the batch's statistics"
        if not self.has_left_training_mode and self._steps >= _STEPS_FOR_A_NOTE:
            return Verdict(
                "model",
                f"the whole model has been in eval mode for all {self._steps} steps so far, as "
                f"from_pretrained leaves it. {effect}. Unless that is meant, call model.train()",
                is_note=True,
            )
        if self._steps >= _STEPS_IN_EVAL_MODE:
            return Verdict(
                "model",
                f"the model was in training mode earlier, but all of it has been in eval mode for "
                f"{self._steps} training steps, since step {self._since} or before. {effect}. Call "
                "model.train() after each validation",
            )
        return None


class ValidatedInTrainMode(Check):
    """No `eval()` before validation."""

    name = "validated-in-train-mode"

    def see(self, seen: Inspection) -> Verdict | None:
        if seen.validation is None:
            return None
        dropouts, norms, _ = seen.validation
        effects = []
        if dropouts:
            effects.append(f"Dropout in {quoted(dropouts)} makes the metrics noisy and too bad")
        if norms:
            effects.append(f"The running statistics of {quoted(norms)} learn from validation data")
        if not effects:
            return None
        return Verdict(
            subject(dropouts + norms),
            f"a validation batch ran with {len(dropouts + norms)} of the model's dropout and batch "
            f"norm layers in training mode. {'. '.join(effects)}. Call model.eval() before "
            "validation, and model.train() after it",
        )


class FrozenNormDrifts(Check):
    """A batch norm that is frozen by `requires_grad` alone."""

    name = "frozen-norm-drifts"

    def see(self, seen: Inspection) -> Verdict | None:
        trained = self.history.with_gradient
        if not (norms := [n for n in seen.drifting_norms if f"{n}.weight" not in trained]):
            return None
        return Verdict(
            subject(norms),
            f"the weights of {len(norms)} batch norms are frozen ({quoted(norms)}), but their "
            "running statistics still move, so what they compute in eval mode changes. To freeze "
            "them fully, call eval() on them after each model.train()",
        )
