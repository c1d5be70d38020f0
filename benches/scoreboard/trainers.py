"""Programs that reach the Monitor through the callbacks for Lightning and transformers."""

import copy

import lightning
import torch
import transformers
from torch import nn
from torch.utils.data import DataLoader

from tallyboard.integrations import lightning as for_lightning
from tallyboard.integrations import transformers as for_transformers

from scoreboard.cases import healthy, mistake
from scoreboard.examples import example
from scoreboard.tasks import Apply, Images
from support import with_lightning, with_transformers

CASES = []


def program(check=None, subject="", notes=(), small=True):
    def add(run):
        if check:
            CASES.append(mistake(check, run, subject=subject, small=small))
        else:
            CASES.append(healthy(run, notes=notes, small=small))
        return run

    return add


class Classifier(lightning.LightningModule):
    """As is usual, its own `forward` is never called."""

    def __init__(self):
        super().__init__()
        self.task = Images()
        self.net = self.task.model

    def training_step(self, batch):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("val_loss", self.training_step(batch), batch_size=16)

    def configure_optimizers(self):
        return self.task.optimize(self.parameters())


def fit(directory, module, epochs=3, **options):
    loaders = (DataLoader([module.task.batch() for _ in range(n)], None) for n in (12, 2))
    usual = {"accumulate_grad_batches": 1, "gradient_clip_val": None, "logger": False}
    callbacks = [for_lightning.MonitorCallback(directory)]
    options = usual | {"max_epochs": epochs, "enable_checkpointing": False} | options
    with_lightning.trainer_for(directory, callbacks, **options).fit(module, *loaders)


@program()
def the_lightning_tests_own_fit(directory):
    trainer = with_lightning.trainer_for(directory, [for_lightning.MonitorCallback()], max_epochs=4)
    trainer.fit(with_lightning.Model(), *with_lightning.loaders())


@program()
def lightning_with_accumulation_clipping_and_validation(directory):
    fit(directory, Classifier(), epochs=8, accumulate_grad_batches=3, gradient_clip_val=0.1)


@program()
def lightning_with_a_scaler(directory):
    plugin = lightning.pytorch.plugins.MixedPrecision(
        "16-mixed", "cpu", torch.amp.GradScaler("cpu")
    )
    fit(directory, Classifier(), plugins=[plugin], gradient_clip_val=0.1)


@program("softmax-twice")
def lightning_with_a_softmax(directory):
    module = Classifier()
    module.net.append(nn.Softmax(-1))
    fit(directory, module, epochs=1)


@program("not-optimized", "net.head")
def lightning_with_a_forgotten_head(directory):
    module = Classifier()
    module.configure_optimizers = lambda: module.task.optimize(module.net[:-1].parameters())
    fit(directory, module)


@program("no-gradient", "net.body.0")
def lightning_with_a_detach_in_training_step(directory):
    class Detaching(Classifier):
        def training_step(self, batch):
            features = self.net.body(batch[0]).detach()
            return nn.functional.cross_entropy(self.net[1:](features), batch[1])

    fit(directory, Detaching())


@program("gradients-not-cleared")
def lightning_by_hand_with_no_zero_grad(directory):
    class Manual(Classifier):
        def training_step(self, batch):
            self.manual_backward(loss := super().training_step(batch))
            self.optimizers().step()
            return loss.detach()

    module = Manual()
    module.automatic_optimization = False
    fit(directory, module, epochs=1, limit_val_batches=0)


@program("validated-in-train-mode", "net.drop")
def lightning_with_its_eval_turned_off(directory):
    module = Classifier()
    module.on_validation_model_eval = lambda: None
    fit(directory, module, epochs=1)


@program("trained-in-eval-mode")
def lightning_with_an_eval_of_its_own_at_each_epochs_end(directory):
    module = Classifier()
    module.on_train_epoch_end = module.eval
    fit(directory, module)


def trainer(directory, **options):
    callbacks = [for_transformers.MonitorCallback(directory)]
    made = with_transformers.trainer_for(directory, callbacks, logging_steps=1000, **options)
    made.remove_callback(transformers.PrinterCallback)
    return made


@program()
def the_transformers_tests_own_fit(directory):
    trainer(directory, num_train_epochs=8, eval_on_start=True).train()


@program(notes=["unused"])
def bert_with_its_pooler_and_checkpointing(directory):
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
            config = transformers.BertConfig(vocab_size=16, num_attention_heads=1, **sizes)
            self.bert, self.head = transformers.BertModel(config), nn.Linear(8, 16)
            self.bert.gradient_checkpointing_enable({"use_reentrant": True})

        def forward(self, input_ids, labels):
            logits = self.head(self.bert(input_ids).last_hidden_state)
            return {"loss": nn.functional.cross_entropy(logits.transpose(1, 2), labels)}

    def with_tagger(model, **arguments):
        return transformers.Trainer(Tagger(), **arguments)

    trainer(directory, kind=with_tagger, num_train_epochs=8).train()


@program("updates-lost")
def transformers_in_bfloat16_at_a_small_rate(directory):
    made = trainer(directory, learning_rate=5e-6, num_train_epochs=4)
    made.model.to(torch.bfloat16)
    made.train()


@program("no-gradient", "transformer.h.0")
def transformers_with_reentrant_checkpointing_behind_frozen_embeddings(directory):
    made = trainer(directory, num_train_epochs=8)
    made.model.gradient_checkpointing_enable({"use_reentrant": True})
    for embedding in (made.model.transformer.wte, made.model.transformer.wpe):
        embedding.requires_grad_(False)
    # transformers guards against this mistake, by making the embeddings' output need a gradient.
    made.model.transformer.drop = Apply(torch.Tensor.detach)
    made.train()


@program("optimizer-mismatch")
def transformers_with_the_optimizer_of_a_copy(directory):
    made = trainer(directory)
    made.optimizer = torch.optim.AdamW(copy.deepcopy(made.model).parameters())
    made.train()


@program("learning-rate-zero")
def transformers_with_a_schedule_that_is_never_above_zero(directory):
    made = trainer(directory, num_train_epochs=6)
    made.create_optimizer()
    made.lr_scheduler = transformers.get_linear_schedule_with_warmup(made.optimizer, 0, -1)
    made.train()


def _fine_tune(directory):
    example("fine_tune").fine_tune(str(directory))


CASES.append(healthy(_fine_tune, "examples/fine_tune.py", small=False))
