"""Healthy programs that look like one of the mistakes."""

import math
from functools import partial

import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import clip_grad_norm_
from torch.optim.lr_scheduler import CosineAnnealingLR, LambdaLR
from torch.utils.checkpoint import checkpoint

from tallyboard.training import Monitor

from scoreboard.cases import healthy
from scoreboard.tasks import STEPS, Around, Images, Text, train, validation

CASES = []


def program(*notes):
    """Adds the program, which must get these notes and no warning."""
    return lambda function: CASES.append(healthy(function, notes=notes)) or function


@program()
def float32_master_copies(directory):
    task = Text().to(torch.bfloat16)
    pairs = [(p, p.detach().float().requires_grad_()) for p in task.model.parameters()]
    task.optimizer = torch.optim.AdamW([master for _, master in pairs], 1e-5)

    def step(_):
        task.model.zero_grad()
        (loss := task.loss()).backward()
        for weight, master in pairs:
            master.grad = weight.grad.float()
        task.optimizer.step()
        for weight, master in pairs:
            weight.data.copy_(master)
        return loss

    train(directory, task, step)


@program()
def ever_smaller_gradients_copied_in_by_hand(directory):
    task = Text()
    parameters = list(task.model.parameters())
    for parameter in parameters:
        parameter.grad = torch.zeros_like(parameter)

    def step(number):
        gradients = torch.autograd.grad((loss := task.loss()) / 2**number, parameters)
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad.copy_(gradient)
        task.optimizer.step()
        return loss

    train(directory, task, step, steps=20)


@program()
def head_replaced_later_with_an_optimizer_that_is_not_given(directory):
    task, others = Text(), []

    def step(number):
        if number == 30:
            task.model.head = nn.Linear(16, 20)
            others.append(task.optimize(task.model.head.parameters()))
        for optimizer in task.optimizer, *others:
            optimizer.zero_grad()
        (loss := task.loss()).backward()
        for optimizer in task.optimizer, *others:
            optimizer.step()
        return loss

    train(directory, task, step)


@program()
def parameters_of_a_loss_module(directory):
    task, temperature = Images(), nn.Parameter(torch.ones(()))
    of_loss = torch.optim.SGD([temperature], 1e-3)

    def step(_):
        of_loss.zero_grad()
        task.optimizer.zero_grad()
        (loss := task.loss(lambda inputs: task.model(inputs) * temperature)).backward()
        task.optimizer.step()
        of_loss.step()
        return loss

    train(directory, task, step, optimizer=[task.optimizer, of_loss])


@program()
def another_optimizer_that_steps_rarely_and_is_not_given(directory):
    task = Text()
    task.optimizer = task.optimize(task.model[1:].parameters())
    rare = task.optimize(task.model.body.parameters())

    def after(_, step):
        if step % 90 == 89:
            rare.step()
            rare.zero_grad()

    train(directory, task, after=after)


@program("never-stepped")
def another_optimizer_that_is_not_given_and_has_yet_to_step(directory):
    task = Images()
    task.optimizer = task.optimize(task.model[1:].parameters())
    task.optimizer_for_later = task.optimize(task.model.body.parameters())
    train(directory, task)


@program()
def updates_by_hand_beside_an_optimizer(directory):
    task = Images()
    task.optimizer = task.optimize(task.model[:-1].parameters())

    def after(*_):
        for parameter in task.model.head.parameters():
            parameter.data -= 0.02 * parameter.grad
            parameter.grad.data.zero_()

    train(directory, task, after=after)


@program("never-stepped")
def another_optimizer_that_starts_late(directory):
    task = Text()
    task.optimizer = task.optimize(task.model[1:].parameters())
    late = task.optimize(task.model.body.parameters())

    def after(_, step):
        if step > 205:
            late.step()
        late.zero_grad()

    train(directory, task, after=after, optimizer=[task.optimizer, late])


@program()
def an_optimizer_that_needs_no_gradients(directory):
    class RandomSearch(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self, closure):
            weights = self.param_groups[0]["params"]
            before, loss = nn.utils.parameters_to_vector(weights), closure()
            nn.utils.vector_to_parameters(before + torch.randn_like(before) / 100, weights)
            if closure() > loss:
                nn.utils.vector_to_parameters(before, weights)
            return loss

    task = Images()
    task.optimizer = RandomSearch(task.model.parameters(), {"lr": 0.01})
    train(
        directory,
        task,
        lambda _: task.optimizer.step(task.loss),
        skip=["gradient_norms", "batch_size"],
    )


@program()
def updates_by_hand_alone(directory):
    task = Images()

    def step(_):
        task.model.zero_grad()
        (loss := task.loss()).backward()
        for parameter in task.model.parameters():
            parameter.data -= 0.05 * parameter.grad
        return loss

    train(directory, task, step, optimizer=None)


@program()
def teacher_that_is_only_in_eval_mode(directory):
    task, teacher = Images(), Images().model.eval()
    task.model.teacher_outside = [teacher]

    def loss():
        inputs, _ = task.batch()
        return functional.cross_entropy(task.model(inputs), teacher(inputs).softmax(-1))

    task.loss = loss
    train(directory, task)


def _gan(directory, watched):
    generator = nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 2))
    critic = nn.Sequential(nn.Linear(2, 16), nn.LeakyReLU(), nn.Linear(16, 1))
    both = nn.ModuleDict({"generator": generator, "critic": critic})
    optimizers = {name: torch.optim.Adam(each.parameters(), 1e-3) for name, each in both.items()}
    model = both if watched == "both" else both[watched]
    with Monitor(directory, model, optimizers.get(watched, [*optimizers.values()])) as monitor:
        for step in range(STEPS):
            fake, real = generator(torch.randn(32, 4)), torch.randn(32, 2) / 2 + 1
            critic.zero_grad()
            loss = functional.softplus(torch.cat([critic(fake.detach()), -critic(real)])).mean()
            loss.backward()
            optimizers["critic"].step()
            if step % 8 == 7:
                generator.zero_grad()
                functional.softplus(-critic(fake)).mean().backward()
                optimizers["generator"].step()
            monitor.on_batch_end(step, {"loss": loss}, batch_size=32)


for _watched in ("generator", "critic", "both"):
    CASES.append(healthy(partial(_gan, watched=_watched), f"a GAN, with a Monitor on {_watched}"))


@program("frozen")
def backbone_under_no_grad(directory):
    task = Images()
    task.model.body = Around(task.model.body, torch.no_grad()(lambda body, inputs: body(inputs)))
    train(directory, task)


@program()
def linear_probe_on_a_detached_backbone_in_eval_mode(directory):
    task = Images()
    task.model.body = Around(task.model.body.eval(), lambda body, inputs: body(inputs).detach())
    train(directory, task)


@program("frozen")
def checkpointed_backbone_under_no_grad(directory):
    task = Text()
    task.model.body.requires_grad_(False)
    inner = Around(task.model.neck, partial(checkpoint, use_reentrant=True))
    task.model.neck = Around(inner, torch.no_grad()(lambda neck, inputs: neck(inputs)))
    train(directory, task)


def _pooled(pooler, states):
    return (states, pooler(states[:, 0]).tanh())[0]


@program("unused")
def pooler_whose_output_nothing_uses(directory):
    task = Text()
    task.model.norm = nn.Sequential(task.model.norm, Around(nn.Linear(16, 16), _pooled))
    task.optimizer = task.optimize(task.model.parameters())
    train(directory, task)


@program("unused", "frozen")
def trainable_pooler_on_a_frozen_backbone(directory):
    task = Text()
    task.model[:3].requires_grad_(False)
    task.model.norm = nn.Sequential(task.model.norm, Around(nn.Linear(16, 16), _pooled))
    task.optimizer = task.optimize(task.model.parameters())
    train(directory, task)


class _Mixture(nn.Module):
    """Its router never picks the last expert, and seldom the one before."""

    def __init__(self):
        super().__init__()
        self.router, self.spare_head = nn.Linear(16, 4), nn.Linear(16, 2)
        self.experts = nn.ModuleList(nn.Linear(16, 16) for _ in range(4))

    def forward(self, states):
        flat = states.flatten(0, 1)
        weights, chosen = (self.router(flat) - torch.tensor([0, 0, 2, 1e3])).softmax(-1).max(-1)
        mixed = torch.zeros_like(flat)
        for number, expert in enumerate(self.experts):
            rows = chosen == number
            mixed[rows] = expert(flat[rows]) * weights[rows, None]
        return states + mixed.view_as(states)


@program("unused")
def experts_and_a_head_that_do_not_run(directory):
    task = Text()
    task.model.neck = _Mixture()
    task.optimizer = task.optimize(task.model.parameters())
    train(directory, task)


class _LoRA(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base
        self.a = nn.Linear(base.in_features, 2, bias=False)
        self.b = nn.Linear(2, base.out_features, bias=False)
        nn.init.zeros_(self.b.weight)

    def forward(self, inputs):
        return self.base(inputs) + self.b(self.a(inputs))


@program("frozen")
def lora_with_a_warm_up_from_zero_and_accumulation(directory):
    task = Text()
    task.model.requires_grad_(False)
    task.model.neck.attend, task.model.head = _LoRA(task.model.neck.attend), _LoRA(task.model.head)
    task.optimizer = task.optimize(p for p in task.model.parameters() if p.requires_grad)
    schedule = LambdaLR(task.optimizer, lambda step: min(1, step / 10))

    def step(number):
        (loss := task.loss()).backward()
        if number % 4 == 3:
            task.optimizer.step()
            schedule.step()
            task.optimizer.zero_grad()
        return loss

    train(directory, task, step)


@program()
def an_image_is_trained_by_an_optimizer_that_is_not_given(directory):
    task, image = Images(), torch.randn(1, 1, 6, 6, requires_grad=True)
    task.optimizer = torch.optim.Adam([image])
    task.loss = lambda: -task.model.eval()(image)[0, 0]
    train(directory, task, optimizer=None, skip="gradient_norms")


@program()
def accumulation_over_256_steps(directory):
    task = Images()

    def step(number):
        ((loss := task.loss()) / 256).backward()
        if number % 256 == 255:
            task.optimizer.step()
            task.optimizer.zero_grad(set_to_none=False)
        return loss

    train(directory, task, step, steps=530)


def _scaled(directory, scaler, clip):
    task = Images()

    def step(_):
        task.optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = task.loss()
        scaler.scale(loss).backward()
        clip(task)
        scaler.step(task.optimizer)
        scaler.update()
        return loss

    task.optimizer = torch.optim.Adam(task.model.parameters())
    train(directory, task, step, steps=110, scaler=scaler)


@program()
def steps_that_a_scaler_skips(directory):
    _scaled(directory, torch.amp.GradScaler("cpu", init_scale=2.0**26), lambda _: None)


@program()
def clipping_that_is_always_active(directory):
    def clip(task):
        scaler.unscale_(task.optimizer)
        clip_grad_norm_(task.model.parameters(), 1e-4)

    _scaled(directory, scaler := torch.amp.GradScaler("cpu"), clip)


@program()
def clipping_to_a_limit_that_is_scaled_too(directory):
    def clip(task):
        clip_grad_norm_(task.model.parameters(), 0.1 * scaler.get_scale())

    _scaled(directory, scaler := torch.amp.GradScaler("cpu"), clip)


@program()
def averaging_before_unscaling(directory):
    def average(task):
        for parameter in task.model.parameters():
            parameter.grad /= 4096

    _scaled(directory, torch.amp.GradScaler("cpu"), average)


@program()
def clearing_between_forward_and_backward(directory):
    task = Text()

    def step(_):
        loss = task.loss()
        task.optimizer.zero_grad(set_to_none=False)
        loss.backward()
        task.optimizer.step()
        return loss

    train(directory, task, step, steps=110)


@program()
def bad_batches_dropped_now_and_then(directory):
    task = Images()

    def step(number):
        (loss := task.loss()).backward()
        if number < 4 or number % 10 == 0:
            task.optimizer.zero_grad()
        task.optimizer.step()
        task.optimizer.zero_grad()
        return loss

    train(directory, task, step)


@program()
def backbone_held_back_while_the_head_warms_up(directory):
    task = Text()
    optimizers = [task.optimize(part.parameters()) for part in (task.model[2:], task.model[:2])]

    def step(number):
        task.model.zero_grad()
        (loss := task.loss()).backward()
        if number < 120:
            optimizers[1].zero_grad()
        for optimizer in optimizers:
            optimizer.step()
        return loss

    train(directory, task, step, optimizer=optimizers)


@program("batch-repeats")
def closures_of_lbfgs(directory):
    task = Images()
    batch = [torch.cat(parts) for parts in zip(*(task.batch() for _ in range(4)), strict=True)]
    task.batch, task.model.drop = lambda: batch, nn.Identity()
    task.optimizer = torch.optim.LBFGS(task.model.parameters(), 0.1, max_iter=3)

    def closure():
        task.optimizer.zero_grad()
        (loss := task.loss()).backward()
        return loss

    train(directory, task, lambda _: task.optimizer.step(closure), steps=20)


@program()
def norm_read_after_the_step_and_zeroing_in_place(directory):
    task = Text()

    def step(_):
        (loss := task.loss()).backward()
        clip_grad_norm_(task.model.parameters(), 0.1)
        task.optimizer.step()
        clip_grad_norm_(task.model.parameters(), math.inf)
        task.optimizer.zero_grad(set_to_none=False)
        return loss

    train(directory, task, step, steps=110)


@program()
def warm_up_and_decay_to_zero_with_a_frozen_group(directory):
    task = Text()
    groups = [task.model[:1].parameters(), task.model[1:].parameters()]
    task.optimizer = task.optimize([{"params": groups[0], "lr": 0}, {"params": groups[1]}])
    schedule = LambdaLR(task.optimizer, lambda step: max(0, min(step / 20, (195 - step) / 175)))
    train(directory, task, after=lambda *_: schedule.step())


@program()
def cycles_that_touch_zero_at_each_logged_step(directory):
    task = Images()
    schedule = LambdaLR(task.optimizer, lambda step: step % 50 / 50)
    train(directory, task, after=lambda *_: schedule.step())


@program("frozen")
def frozen_batch_norm(directory):
    task = Images()
    norm, validate = task.model.body[1].requires_grad_(False).eval(), validation(task)
    train(directory, task, after=lambda *when: (validate(*when), norm.eval()))


@program("frozen-norm-drifts")
def batch_norm_frozen_by_requires_grad_alone(directory):
    task = Images()
    task.model.body.requires_grad_(False)
    train(directory, task, steps=10)


@program("frozen-norm-drifts")
def batch_norm_in_a_frozen_transformer(directory):
    task = Text()
    task.model.norm = nn.BatchNorm1d(8)
    task.model[:-1].requires_grad_(False)
    train(directory, task, steps=10)


@program("batch-repeats")
def one_batch_learnt_by_heart(directory):
    task = Text()
    task.batch = partial(tuple, task.batch())
    train(directory, task, steps=110)


@program("trained-in-eval-mode")
def eval_mode_from_the_start(directory):
    task = Text()
    task.model.eval()
    train(directory, task, after=validation(task, restore=False))


for _tell in ("announced", "batches", "once", "never"):

    def _validated(directory, tell=_tell):
        task = Images()
        train(directory, task, after=validation(task, tell=tell, every=25))

    CASES.append(healthy(_validated, f"validation of which the Monitor is told: {_tell}"))


@program()
def validation_in_training_mode_with_no_such_layers(directory):
    task = Text()
    task.model.neck.drop.p = 0
    train(directory, task, steps=90, after=validation(task, evaluate=False))


@program()
def only_the_validation_of_an_average_is_reported(directory):
    task = Images()
    average = torch.optim.swa_utils.AveragedModel(task.model, use_buffers=True).eval()
    with Monitor(directory, task.model, task.optimizer) as monitor:
        for epoch in range(10):
            for _ in range(5):
                task.step()
            average.update_parameters(task.model)
            with torch.no_grad():
                monitor.on_batch_end(epoch, {"loss": task.loss(average)}, train=False)


@program()
def monte_carlo_dropout_with_skip(directory):
    task = Text()
    validate = validation(task, evaluate=False)
    train(directory, task, steps=90, after=validate, skip="validated-in-train-mode")


@program()
def softmax_then_log_then_nll(directory):
    task = Images()

    def loss():
        inputs, labels = task.batch()
        return functional.nll_loss(task.model(inputs).softmax(-1).log(), labels)

    task.loss = loss
    train(directory, task, steps=10)


@program()
def detector_that_joins_probabilities_and_logits(directory):
    task = Images()

    def loss():
        inputs, labels = task.batch()
        outputs = task.model(inputs)
        joined = torch.cat([outputs[:, :2].sigmoid(), outputs[:, 2:]], 1)
        of_class = functional.binary_cross_entropy_with_logits(joined[:, 2], (labels > 1).float())
        return of_class + (joined[:, 0] - labels / 4).square().mean()

    task.loss = loss
    train(directory, task, steps=10)


@program()
def log_softmax_twice(directory):
    task = Text()
    task.model.append(nn.LogSoftmax(-1))
    train(directory, task, steps=10)


class _Rounding(torch.optim.Optimizer):
    """Sign descent in bfloat16, which loses nothing."""

    def __init__(self, parameters, is_stochastic):
        super().__init__(parameters, {"lr": 1e-5})
        self.is_stochastic = is_stochastic

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            carried = self.state[weight].get("carried", 0)
            exact = weight.float() + carried - 1e-5 * weight.grad.float().sign()
            if self.is_stochastic:
                bits = exact.view(torch.int32)
                weight.copy_(
                    ((bits + torch.randint_like(bits, 1 << 16)) & -65536).view(exact.dtype)
                )
            else:
                self.state[weight]["carried"] = exact - weight.copy_(exact).float()


for _name, _is_stochastic in {"stochastic rounding": True, "Kahan sums": False}.items():

    def _rounded(directory, is_stochastic=_is_stochastic):
        task = Text().to(torch.bfloat16)
        task.optimizer = _Rounding(task.model.parameters(), is_stochastic)
        train(directory, task, steps=110)

    CASES.append(healthy(_rounded, _name))


@program()
def bfloat16_with_a_long_warm_up_and_unused_embedding_rows(directory):
    task = Text()
    task.model.body = nn.Embedding(2000, 16)
    nn.init.normal_(task.model.body.weight, std=0.02)
    task.optimizer = task.optimize(task.to(torch.bfloat16).model.parameters())
    schedule = LambdaLR(task.optimizer, lambda step: min(1, (step / 150) ** 3))
    train(directory, task, after=lambda *_: schedule.step())


@program()
def bfloat16_with_a_warm_up_by_hand_and_a_decay(directory):
    task = Images().to(torch.bfloat16)
    task.optimizer = torch.optim.Adam(task.model.parameters(), 1e-6)

    def after(_, step):
        task.optimizer.param_groups[0]["lr"] = 1e-6 if step < 30 or step > 150 else 3e-3

    train(directory, task, after=after)


@program()
def float16_with_a_large_epsilon(directory):
    task = Text().to(torch.float16)
    task.optimizer = torch.optim.Adam(task.model.parameters(), 1e-3, eps=1e-3)
    train(directory, task, steps=60)


@program("optimizer-state-lost")
def resumed_without_the_optimizers_state(directory):
    train(directory, Text(), start=5000, steps=10)


@program("optimizer-state-lost")
def resumed_without_the_momentum(directory):
    train(directory, Images(), start=300, steps=10)


@program("input-scale")
def images_up_to_255(directory):
    task = Images()
    batch = task.batch
    task.batch = lambda: [t.sigmoid() * 255 if t.ndim == 4 else t for t in batch()]
    train(directory, task, steps=10)


@program("input-scale")
def validation_that_is_not_normalised(directory):
    task = Images()
    batch = task.batch
    task.batch = lambda: [t if task.model.training or t.ndim < 4 else t * 9 for t in batch()]
    train(directory, task, steps=50, after=validation(task))


def _to_convergence(directory, kind, dtype):
    task = kind().to(dtype)
    batches = [task.batch() for _ in range(4)]
    task.batch = lambda: batches[int(torch.randint(4, ()))]
    schedule, validate = CosineAnnealingLR(task.optimizer, 2000), validation(task, every=200)
    train(directory, task, steps=2000, after=lambda *when: (schedule.step(), validate(*when)))


for _kind, _dtype in (Images, torch.float32), (Text, torch.float32), (Images, torch.bfloat16):
    _name = f"from scratch until it converges, {_kind.__name__.lower()} in {_dtype}"
    CASES.append(healthy(partial(_to_convergence, kind=_kind, dtype=_dtype), _name, small=False))
