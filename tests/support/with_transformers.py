"""A transformers Trainer that logs every step, so that its history can be compared with."""

import torch
import transformers


def trainer_for(directory, callbacks, kind=transformers.Trainer, searches=False, **options):
    """On one rank, an epoch has steps of 4 + 4, 4 + 4 and 4 + 2 samples, of unequal lengths."""
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        n_layer=1, n_head=1, n_embd=8, vocab_size=16, n_positions=8, bos_token_id=0, eos_token_id=0
    )
    data = [
        {"input_ids": row, "labels": row.masked_fill(torch.arange(8) > 1 + index % 7, -100)}
        for index, row in enumerate(torch.randint(16, (32, 8)))
    ]
    usual = {
        "num_train_epochs": 2,
        "gradient_accumulation_steps": 2,
        "max_grad_norm": 0.125,
        "per_device_train_batch_size": 4,
        "per_device_eval_batch_size": 4,
        "logging_steps": 1,
        "eval_strategy": "epoch",
        "save_strategy": "no",
        "learning_rate": 0.01,
        "use_cpu": True,
        "disable_tqdm": True,
        "report_to": [],
    }

    def new_model():
        return transformers.GPT2LMHeadModel(config)

    return kind(
        **({"model_init": new_model} if searches else {"model": new_model()}),
        args=transformers.TrainingArguments(str(directory), **usual | options),
        train_dataset=data[:22],
        eval_dataset=data[22:],
        callbacks=callbacks,
    )


def history(trainer, name):
    return {row["step"]: row[name] for row in trainer.state.log_history if name in row}


def training_curves(trainer):
    return {
        "loss": history(trainer, "loss"),
        "learning_rate/0": history(trainer, "learning_rate"),
        "total_gradient_norm_before_clipping": history(trainer, "grad_norm"),
        "total_gradient_norm": dict.fromkeys(history(trainer, "loss"), 0.125),
        "trainer/grad_norm": history(trainer, "grad_norm"),
    }
