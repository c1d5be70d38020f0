"""Faults to put into one layer. The last two leave its weights as they are."""

import torch
from transformers.pytorch_utils import Conv1D

_CHANNEL = 5


def one_channel_times_500(layer):
    (layer.weight.T if isinstance(layer, Conv1D) else layer.weight)[_CHANNEL].mul_(500)


def weights_times_20(layer):
    layer.weight.mul_(20)


def weights_zeroed(layer):
    layer.weight.zero_()


def one_weight_nan(layer):
    layer.weight.view(-1)[0] = torch.nan


def output_times_100(layer):
    layer.register_forward_hook(lambda _layer, _inputs, output: 100 * output, prepend=True)


def output_channel_times_500(layer):
    """For a layer whose channels are its output's last axis."""

    def scale(_layer, _inputs, output):
        return torch.where(torch.arange(output.shape[-1]) == _CHANNEL, 500 * output, output)

    layer.register_forward_hook(scale, prepend=True)
