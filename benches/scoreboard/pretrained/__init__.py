"""Fine-tunes of pretrained models: each once as it is, and twice with a fault in one layer."""

import warnings
from functools import partial

import torch

from tallyboard import TallyboardWarning, reader
from tallyboard.training import Monitor
from tallyboard.training._output.markdown import escaped

from scoreboard.cases import Case, healthy, name_of
from scoreboard.pretrained import faults, models

_HEALTHY_STEPS, _FAULTY_STEPS, _BREAKS_AT, _INTERVAL = 31, 13, 6, 3
_FAULTS = {
    models.minilm: {
        "encoder.layer.2.intermediate.dense": faults.one_channel_times_500,
        "encoder.layer.4.attention.self.value": faults.output_times_100,
    },
    models.distilgpt2: {
        "transformer.h.3.mlp.c_proj": faults.one_channel_times_500,
        "transformer.h.4.attn.c_proj": faults.output_channel_times_500,
    },
    models.distilbert: {
        "distilbert.transformer.layer.3.ffn.lin2": faults.one_channel_times_500,
        "distilbert.transformer.layer.1.sa_layer_norm": faults.weights_times_20,
    },
    models.t5_small: {
        "encoder.block.3.layer.1.DenseReluDense.wo": faults.one_channel_times_500,
        "decoder.block.2.layer.1.EncDecAttention.v": faults.weights_zeroed,
    },
    models.smollm2_with_lora: {
        "base_model.model.model.layers.15.mlp.down_proj": faults.one_channel_times_500,
        "base_model.model.model.layers.7.self_attn.v_proj.lora_A.default": faults.weights_times_20,
    },
    models.resnet_18: {
        "resnet.encoder.stages.1.layers.1.layer.0.convolution": faults.one_channel_times_500,
        "resnet.encoder.stages.2.layers.0.layer.1.convolution": faults.one_weight_nan,
    },
    models.resnet_50: {
        "resnet.encoder.stages.2.layers.3.layer.1.normalization": faults.one_channel_times_500,
        "resnet.encoder.stages.1.layers.2.layer.0.convolution": faults.output_times_100,
    },
    models.dinov2_small: {
        "dinov2.encoder.layer.6.mlp.fc2": faults.one_channel_times_500,
        "dinov2.encoder.layer.3.mlp.fc1": faults.weights_zeroed,
    },
    models.whisper_tiny: {
        "model.encoder.layers.2.fc2": faults.one_channel_times_500,
        "model.decoder.layers.1.fc1": faults.weights_times_20,
    },
    models.wav2vec2: {
        "wav2vec2.encoder.layers.5.feed_forward.output_dense": faults.one_channel_times_500,
        "wav2vec2.feature_extractor.conv_layers.3.conv": faults.weights_times_20,
    },
}


def fine_tune(build, directory, steps=_HEALTHY_STEPS, layer=None, fault=None):
    """Returns the Monitor's findings."""
    model, loss_of_a_batch, learning_rate = build()
    trained = [each for each in model.train().parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(trained, learning_rate, fused=True)
    options = {"distribution_interval": _INTERVAL, "flight_recorder": 20}
    with Monitor(directory, model, optimizer, **options) as monitor:
        for step in range(steps):
            if fault is not None and step == _BREAKS_AT:
                with torch.no_grad():
                    fault(model.get_submodule(layer))
            optimizer.zero_grad()
            (loss := loss_of_a_batch()).backward()
            norm = torch.nn.utils.clip_grad_norm_(trained, 1.0)
            optimizer.step()
            monitor.on_batch_end(step, {"loss": loss, "gradient_norm": norm})
    return monitor.findings


def _blame(build, layer, fault, directory):
    """The fault must get one warning, which names the layer. So must the last table's first row."""
    with warnings.catch_warnings(action="ignore", category=TallyboardWarning):
        findings = fine_tune(build, directory, _FAULTY_STEPS, layer, fault)
    alarms = [each for each in findings if each.level == "warning"]
    names = {layer, f"activations/{layer}"}
    if (
        len(alarms) != 1
        or alarms[0].step < _BREAKS_AT
        or names.isdisjoint(alarms[0].subject.split(", "))
    ):
        return "; ".join(each.message for each in alarms) or "no warning"
    table = reader.texts(directory, tags="_overview/layers/*")["value"][-1]
    first_row = table.splitlines()[2]
    return None if f"**{escaped(layer)}" in first_row else f"the table begins with {first_row}"


def _cases(build):
    name = name_of(build)
    yield healthy(partial(fine_tune, build), name, row="Healthy fine-tunes", small=False)
    for layer, fault in _FAULTS[build].items():
        run = partial(_blame, build, layer, fault)
        yield Case("Faults in one layer", f"{name}: {name_of(fault)}", run, small=False)


CASES = [case for build in _FAULTS for case in _cases(build)]
