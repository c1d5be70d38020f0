"""Each mistake that one rank can make, in a convolutional network and in a transformer."""

import copy
from functools import partial

import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.checkpoint import checkpoint

from scoreboard.cases import mistake, name_of
from scoreboard.tasks import Apply, Around, Images, Text, train, validation

CASES = []


def named(check, subject="", tasks=(Images, Text)):
    """Adds the program, once for each task."""

    def add(program):
        for task in tasks:
            name = f"{name_of(program)}, {task.__name__.lower()}"
            run = partial(lambda task, directory: program(directory, task()), task)
            CASES.append(mistake(check, run, name, subject=subject))
        return program

    return add


@named("optimizer-mismatch", "head")
def model_copied_after_the_optimizer_was_made(directory, task):
    task.model = copy.deepcopy(task.model)
    train(directory, task, steps=20)


@named("optimizer-mismatch", "head", [Text])
def checkpoint_loaded_by_assignment(directory, task):
    task.model.load_state_dict(copy.deepcopy(task.model.state_dict()), assign=True)
    train(directory, task, steps=20)


@named("not-optimized", "head")
def head_replaced(directory, task):
    task.model.head = copy.deepcopy(task.model.head)
    train(directory, task)


@named("not-optimized", "head")
def head_replaced_on_a_frozen_model(directory, task):
    task.model.requires_grad_(False)
    task.model.head = copy.deepcopy(task.model.head).requires_grad_()
    train(directory, task)


@named("not-optimized", "head")
def head_replaced_later(directory, task):
    def replace(_, step):
        if step == 30:
            task.model.head = copy.deepcopy(task.model.head)

    train(directory, task, after=replace)


@named("not-optimized", "head", [Text])
def checkpoint_loaded_later_by_assignment(directory, task):
    def load(_, step):
        if step == 30:
            task.model.load_state_dict(copy.deepcopy(task.model.state_dict()), assign=True)

    train(directory, task, after=load)


@named("not-optimized", "neck", [Text])
def group_forgotten_and_optimizer_not_given(directory, task):
    task.optimizer = task.optimize(p for n, p in task.model.named_parameters() if "neck" not in n)
    train(directory, task, optimizer=None, skip="gradient_norms")


@named("not-optimized", "body", [Images])
def unfrozen_later(directory, task):
    task.model.body.requires_grad_(False)
    task.optimizer = task.optimize(p for p in task.model.parameters() if p.requires_grad)
    train(directory, task, after=lambda _, step: task.model.body.requires_grad_(step >= 50))


@named("not-optimized", "head", [Images])
def optimizer_replaced_by_one_without_the_head(directory, task):
    task.old_optimizer = task.optimizer
    task.optimizer = task.optimize(task.model[:-1].parameters())
    train(directory, task)


@named("hidden-parameter", "neck.layer[0]")
def layers_in_a_plain_list(directory, task):
    task.model.neck = Around([task.model.neck], lambda layers, inputs: layers[0](inputs))
    task.optimizer = task.optimize(task.model.parameters())
    train(directory, task)


@named("hidden-parameter", "neck.layer", [Images])
def parameter_converted_on_assignment(directory, task):
    weight = nn.Parameter(torch.randn(64, 16, dtype=torch.float64) / 8).to(torch.float32)
    task.model.neck = Around(weight, lambda weight, inputs: inputs @ weight)
    task.optimizer = task.optimize(task.model.parameters())
    train(directory, task)


@named("no-gradient", "body")
def stray_detach(directory, task):
    task.model.body = Around(task.model.body, lambda body, inputs: body(inputs).tanh().detach())
    train(directory, task)


@named("no-gradient", "head")
def whole_model_frozen(directory, task):
    task.model.requires_grad_(False)
    task.model.body.register_forward_hook(lambda _, __, output: output.requires_grad_())
    train(directory, task, steps=30)


@named("no-gradient", "neck.mix", [Text])
def residual_branch_detached(directory, task):
    task.model.neck.drop = Apply(lambda branch: branch.data)
    train(directory, task)


@named("no-gradient", "neck")
def reentrant_checkpoint_behind_frozen_layers(directory, task):
    task.model.body.requires_grad_(False)
    task.model.neck = Around(task.model.neck, partial(checkpoint, use_reentrant=True))
    train(directory, task)


@named("no-gradient", "body", [Images])
def features_rounded(directory, task):
    task.model.body.append(Apply(torch.round))
    train(directory, task)


@named("no-gradient", "head", [Images])
def no_backward(directory, task):
    def step(_):
        loss = task.loss()
        task.optimizer.step()
        return loss

    train(directory, task, step)


@named("no-gradient", "head", [Text])
def loss_cut_from_its_graph(directory, task):
    loss = task.loss
    task.loss = lambda: torch.tensor(loss().item(), requires_grad=True)
    train(directory, task, steps=40)


@named("never-stepped")
def no_step(directory, task):
    def step(_):
        task.optimizer.zero_grad()
        (loss := task.loss()).backward()
        return loss

    train(directory, task, step)


@named("never-stepped", tasks=[Text])
def accumulation_that_never_ends(directory, task):
    def step(_):
        (loss := task.loss()).backward()
        return loss

    train(directory, task, step)


@named("gradients-not-cleared")
def no_zero_grad(directory, task):
    task.optimizer.zero_grad = lambda: None
    train(directory, task, steps=20)


@named("gradients-not-cleared", tasks=[Text])
def no_zero_grad_with_accumulation_and_clipping(directory, task):
    def step(number):
        (loss := task.loss()).backward()
        if number % 8 == 7:
            clip_grad_norm_(task.model.parameters(), 1.0)
            task.optimizer.step()
        return loss

    train(directory, task, step, steps=60)


@named("cleared-before-step")
def zero_grad_after_backward(directory, task):
    def step(_):
        (loss := task.loss()).backward()
        task.optimizer.zero_grad(set_to_none=isinstance(task, Images))
        task.optimizer.step()
        return loss

    train(directory, task, step, steps=40)


@named("cleared-before-step", "SGD", [Images])
def zero_grad_after_backward_for_one_of_two_optimizers(directory, task):
    task.optimizer = torch.optim.Adam(task.model.head.parameters())
    other = task.optimize(task.model[:-1].parameters())

    def step(_):
        loss = task.step()
        other.zero_grad()
        other.step()
        return loss

    train(directory, task, step, optimizer=[task.optimizer, other])


@named("clipped-after-step")
def clipping_last(directory, task):
    def step(_):
        (loss := task.loss()).backward()
        task.optimizer.step()
        clip_grad_norm_(task.model.parameters(), 0.25)
        task.optimizer.zero_grad(set_to_none=isinstance(task, Images))
        return loss

    train(directory, task, step, steps=20)


@named("clipped-after-step", tasks=[Images])
def clipping_after_the_report(directory, task):
    train(directory, task, steps=20, after=lambda *_: clip_grad_norm_(task.model.parameters(), 0.1))


def _scaled_step(task, scaler, clip):
    task.optimizer.zero_grad()
    scaler.scale(loss := task.loss()).backward()
    clip(task.model.parameters(), 1.0)
    scaler.step(task.optimizer)
    scaler.update()
    return loss


@named("clipped-while-scaled")
def no_unscale(directory, task):
    scaler = torch.amp.GradScaler("cpu")
    step = partial(_scaled_step, task, scaler, clip_grad_norm_)
    train(directory, task, lambda _: step(), steps=20, scaler=scaler)


@named("clipped-while-scaled", tasks=[Text])
def values_clipped_for_a_fused_step_and_scaler_not_given(directory, task):
    task.optimizer = torch.optim.AdamW(task.model.parameters(), fused=True)
    step = partial(_scaled_step, task, torch.amp.GradScaler("cpu"), clip_grad_value_)
    train(directory, task, lambda _: step(), steps=20)


@named("learning-rate-zero")
def warm_up_never_advanced(directory, task):
    LambdaLR(task.optimizer, lambda step: min(1, step / 20))
    train(directory, task, steps=60)


@named("learning-rate-zero", tasks=[Text])
def schedule_ends_early(directory, task):
    schedule = LambdaLR(task.optimizer, lambda step: max(0, 1 - step / 70))
    train(directory, task, after=lambda *_: schedule.step())


@named("trained-in-eval-mode")
def no_train_after_validation(directory, task):
    tell = "batches" if isinstance(task, Images) else "never"
    train(directory, task, steps=120, after=validation(task, restore=False, tell=tell))


@named("validated-in-train-mode", "drop")
def no_eval(directory, task):
    tell = "batches" if isinstance(task, Images) else "announced"
    train(directory, task, steps=50, after=validation(task, evaluate=False, tell=tell))


@named("validated-in-train-mode", "body.1", [Images])
def no_eval_and_one_report_for_each_evaluation(directory, task):
    train(directory, task, steps=90, after=validation(task, evaluate=False, tell="once"))


@named("softmax-twice", "loss")
def softmax_before_cross_entropy(directory, task):
    task.model.append(nn.Softmax(-1))
    train(directory, task, steps=10)


@named("softmax-twice", "loss", [Images])
def sigmoid_before_a_loss_with_logits(directory, task):
    def loss():
        inputs, labels = task.batch()
        probabilities = task.model(inputs).sigmoid()[:, 0]
        return functional.binary_cross_entropy_with_logits(probabilities, (labels > 1).float())

    task.loss = loss
    train(directory, task, steps=10)


@named("updates-lost")
def bfloat16_at_a_small_rate(directory, task):
    task.optimizer = torch.optim.AdamW(task.to(torch.bfloat16).model.parameters(), 1e-5)
    train(directory, task, steps=110)


@named("updates-lost", tasks=[Text])
def bfloat16_with_a_warm_up_and_a_decay(directory, task):
    task.optimizer = torch.optim.AdamW(task.to(torch.bfloat16).model.parameters(), 2e-5)
    schedule = LambdaLR(task.optimizer, lambda step: min(step / 30, (300 - step) / 270))
    train(directory, task, after=lambda *_: schedule.step())


@named("float16-epsilon", "Adam")
def adam_in_float16(directory, task):
    task.optimizer = torch.optim.Adam(task.to(torch.float16).model.parameters())
    train(directory, task, steps=10)
