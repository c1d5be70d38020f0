"""The loss scale, skipped steps, and the warning when steps keep being skipped."""

import math

import numpy as np
import pytest
import torch
from torch import nn

from tallyboard import TallyboardWarning
from tallyboard.training import Monitor

from support.watching import logged


def train(directory, overflows, steps=100, reports=1, **scaler_options):
    """Returns {step: (scale, skipped steps)} as the scaler and the weights show them."""
    model, scaler = nn.Linear(2, 1), torch.amp.GradScaler("cpu", **scaler_options)
    optimizer, truth, skipped = torch.optim.SGD(model.parameters(), 0.1), {}, 0
    with Monitor(directory, model, optimizer, scaler=scaler, summary_interval=10) as monitor:
        for step in range(steps):
            optimizer.zero_grad()
            scaler.scale(model(torch.ones(2)).sum()).backward()
            if overflows(step):
                model.weight.grad[0, 0] = math.inf
            before = model.bias.item()
            scaler.step(optimizer)
            scaler.update()
            skipped += model.bias.item() == before
            truth[step] = scaler.get_scale(), skipped
            for index in range(reports):
                monitor.on_batch_end(step * reports + index, {"loss": 1}, batch_size=1)
    return truth


def test_a_scaler_that_finds_its_level_gets_no_warning(tmp_path):
    truth = train(tmp_path, lambda step: step < 12 or step % 17 == 0, growth_interval=8)
    log = logged(tmp_path)
    assert list(log["scaler/loss_scale"]) == list(range(0, 100, 10))
    for step, scale in log["scaler/loss_scale"].items():
        assert (scale, log["scaler/skipped_steps"][step]) == truth[step]


@pytest.mark.parametrize(
    ("is_given", "is_enabled", "overflows", "warned"),
    [
        (True, True, [0, 10, 13], []),
        (False, True, [0, 10, 13], []),
        (False, True, range(5, 30), [24]),
        (False, False, [13], [13]),
    ],
)
@pytest.mark.filterwarnings("ignore::tallyboard.TallyboardWarning")
def test_the_norm_of_a_skipped_step_is_no_divergence(
    tmp_path, is_given, is_enabled, overflows, warned
):
    model, scaler = nn.Linear(2, 1), torch.amp.GradScaler("cpu", enabled=is_enabled)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    options = {"scaler": scaler if is_given else None, "summary_interval": 10}
    with Monitor(tmp_path, model, optimizer, **options) as monitor:
        for step in range(30 if is_enabled else 14):
            optimizer.zero_grad()
            scaler.scale(model(torch.ones(2)).sum()).backward()
            model.weight.grad[0, 0] = math.inf if step in overflows else 0
            scaler.unscale_(optimizer)
            norm = nn.utils.clip_grad_norm_(model.parameters(), 1)
            scaler.step(optimizer)
            scaler.update()
            monitor.on_batch_end(step, {"loss": 1, "grad_norm": norm})
    assert [each.step for each in monitor.findings if each.level == "warning"] == warned
    assert logged(tmp_path)["grad_norm"][13] == math.inf


def test_each_stall_gets_one_warning(tmp_path):
    with pytest.warns(TallyboardWarning) as caught:
        train(tmp_path, lambda step: 10 <= step < 50 or step >= 100, steps=301)
    first, second = (str(each.message) for each in caught)
    assert first == (
        "at step 29, the GradScaler skipped 20 of the last 30 steps, and its scale fell from "
        "6.55e+04 to 0.0625. Going back from the loss, 'weight' is the first whose gradient "
        "overflows. A skipped step trains nothing. Run the part that overflows in float32 or "
        "bfloat16."
    )
    assert second.startswith("at step 119, ")
    log = logged(tmp_path)
    assert (log["scaler/loss_scale"][300], log["scaler/skipped_steps"][300]) == (0, 241)


def test_micro_batches_do_not_hide_a_stall(tmp_path):
    with pytest.warns(TallyboardWarning, match="at step 116, .* skipped 20 of the last 30 steps"):
        train(tmp_path, lambda step: step >= 10, steps=30, reports=4)


def test_a_roll_back_is_no_skipped_step(tmp_path):
    scaler = torch.amp.GradScaler("cpu")
    with Monitor(tmp_path, scaler=scaler) as monitor:
        monitor.on_batch_end(500, {})
        scaler.load_state_dict({**scaler.state_dict(), "scale": 8.0})
        monitor.on_batch_end(400, {})
    assert logged(tmp_path)["scaler/skipped_steps"] == {500: 0, 400: 0}


def test_a_scale_from_a_checkpoint_is_no_skipped_step(tmp_path):
    scaler = torch.amp.GradScaler("cpu")
    with Monitor(tmp_path, scaler=scaler) as monitor:
        scaler.load_state_dict({**scaler.state_dict(), "scale": 8.0})
        monitor.on_batch_end(500, {})
    log = logged(tmp_path)
    assert (log["scaler/loss_scale"], log["scaler/skipped_steps"]) == ({500: 8}, {500: 0})


def test_a_scaler_that_is_off_logs_nothing(tmp_path):
    train(tmp_path, lambda step: False, steps=1, enabled=False)
    assert "scaler/loss_scale" not in logged(tmp_path)


def test_something_else_is_refused(tmp_path):
    with pytest.raises(TypeError, match="scaler must be a GradScaler, not a float"):
        Monitor(tmp_path, scaler=1024.0)


@pytest.mark.parametrize("scale", [2**16, np.int64(8)])
def test_a_whole_number_as_the_scale_before_its_first_use(tmp_path, scale):
    with Monitor(tmp_path, scaler=torch.amp.GradScaler("cpu", init_scale=scale)) as monitor:
        monitor.on_batch_end(0, {})
    assert logged(tmp_path)["scaler/loss_scale"] == {0: scale}
