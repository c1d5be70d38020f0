"""Each technique trains bit for bit alike under a Monitor, and each logged number is true.

DDP and FSDP2 go through the same comparison in on_four_ranks.py.
"""

from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    CheckpointImpl,
    checkpoint_wrapper,
)
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import create_selective_checkpoint_contexts

from tallyboard.training import Monitor, get_event_storage

from support.watching import (
    INTERVALS,
    NESTEROV,
    Technique,
    assert_harmless_and_true,
    logged,
    network,
)


def checkpointed(**options):
    def wrap(model):
        model.block = checkpoint_wrapper(model.block, **options)
        return model

    return wrap


def selective(*saved):
    return checkpointed(context_fn=partial(create_selective_checkpoint_contexts, list(saved)))


def compiled(model):
    torch.compiler.reset()
    return torch.compile(model, backend="aot_eager", fullgraph=True)


def block_compiled_in_place(model):
    torch.compiler.reset()
    model.block.compile(backend="aot_eager", fullgraph=True)
    return model


def block_with_compiled_forward(model):
    torch.compiler.reset()
    model.block.forward = torch.compile(model.block.forward, backend="eager", fullgraph=True)
    return model


aten = torch.ops.aten
FUSED = partial(torch.optim.AdamW, lr=0.01, fused=True)
FUSED_NESTEROV = partial(NESTEROV, foreach=None, fused=True)
BLOCKS = {"flat": "flat", "first": "first", "block": "block.drop", "last": "last"}
TECHNIQUES = {
    "plain": Technique(),
    "checkpointing": Technique(checkpointed()),
    "reentrant checkpointing": Technique(checkpointed(checkpoint_impl=CheckpointImpl.REENTRANT)),
    "selective checkpointing of max": Technique(selective(aten.max.default)),
    "selective checkpointing of copies": Technique(selective(aten._to_copy.default)),
    "autocast": Technique(autocast=True),
    "GradScaler": Technique(scales=True),
    "GradScaler, no clipping": Technique(scales=True, clips=False),
    "GradScaler, fused": Technique(scales=True, optimizer=FUSED),
    "GradScaler, fused, no clipping": Technique(scales=True, clips=False, optimizer=FUSED),
    "GradScaler, fused Nesterov": Technique(scales=True, clips=False, optimizer=FUSED_NESTEROV),
    "closure": Technique(closure="positional", optimizer=NESTEROV),
    "closure by keyword": Technique(closure="keyword", optimizer=NESTEROV),
    "foreach": Technique(optimizer=NESTEROV),
    "fused": Technique(optimizer=FUSED),
    "accumulation": Technique(micro_batches=3),
    "in-place activations": Technique(in_place=True),
    "compiled": Technique(compiled, visible={"output": "last"}),
    "block compiled in place": Technique(block_compiled_in_place, visible=BLOCKS),
    "block with a compiled forward": Technique(block_with_compiled_forward, visible=BLOCKS),
}


@pytest.mark.parametrize("name", TECHNIQUES)
@pytest.mark.parametrize(
    "options", [{}, {"on_device": True, "announces": True}], ids=["host", "device"]
)
def test_technique(tmp_path, name, options):
    assert_harmless_and_true(tmp_path, TECHNIQUES[name], **options)


class DispatchSpy(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.seen.append(function)
        return function(*args, **(kwargs or {}))


class FunctionSpy(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        # Reading an attribute, or the number in a metric, is no operation on a tensor.
        if function.__name__ not in ("__get__", "item"):
            self.seen.append(function.__name__)
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    "further",
    [
        {},
        {"on_device": True},
        {"flight_recorder": 4, "activation_gradients": True, "calls_per_layer": 2},
        {"flight_recorder": 4, "inside_compiled": True},
    ],
)
@pytest.mark.parametrize("kind", [DispatchSpy, FunctionSpy])
def test_no_mode_sees_an_operation_of_ours(tmp_path, kind, further):
    def operations(watches):
        model, spy = network(in_place=False), kind()
        optimizer, spy.seen = torch.optim.SGD(model.parameters()), []
        options = {**INTERVALS, "scaler": torch.amp.GradScaler("cpu"), **further}
        with Monitor(tmp_path, model, optimizer, **options) as monitor:
            if not watches:
                monitor.close()
            with spy:
                for step in range(8):
                    if watches:
                        monitor.on_batch_start(step)
                    optimizer.zero_grad()
                    (loss := model.train()(torch.ones(5, 1, 2, 3)).sum()).backward()
                    monitor.before_clipping()
                    optimizer.step()
                    if watches:
                        get_event_storage().put_histogram("put", loss)
                        # The spike makes the recorder write its steps out.
                        monitor.on_batch_end(step, {"loss": loss, "count": 1 + 99 * (step == 6)})
                        monitor.on_batch_start(step, train=False)
                    model.eval()(torch.ones(5, 1, 2, 3))
                    if watches:
                        monitor.on_batch_end(step, {"loss": loss}, train=False)
        return spy.seen

    assert operations(watches=True) == operations(watches=False)
    assert {"put", "inputs", "activations/last", "update_ratio/last.bias"} <= set(logged(tmp_path))
    assert ("flight_recorder/rms/last" in logged(tmp_path)) == ("flight_recorder" in further)


def test_watching_an_evaluation_keeps_its_fused_kernel(tmp_path):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model, inputs = nn.Sequential(nn.Linear(8, 8), layer).eval(), torch.randn(3, 5, 8)
    with torch.no_grad():
        unwatched = model(inputs)
        with Monitor(
            tmp_path, model, distribution_interval=2, skip="gradients", summary_interval=None
        ) as monitor:
            monitor.on_batch_start(0)
            monitor.on_batch_end(0, {})
            monitor.on_batch_start(0, train=False)
            with torch.profiler.profile() as profile:
                assert torch.equal(model(inputs), unwatched)
            monitor.on_batch_end(0, {}, train=False)
    assert "aten::_transformer_encoder_layer_fwd" in {event.name for event in profile.events()}
    assert logged(tmp_path, "validation")["activations/1"][0].max == unwatched.max()
    assert layer._compiled_call_impl is None
