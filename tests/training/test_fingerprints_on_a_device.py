"""Fingerprints of tensors on a device, counted by one that stands in for a GPU."""

import copy

import pytest
import torch
from torch import nn

from tallyboard.training import Monitor
from tallyboard.training._probes import fingerprint_operations
from tallyboard.training._probes.fingerprinting import fingerprint_of

from support import stand_in
from support.fingerprints import assert_same, reference, steps_of

pytestmark = pytest.mark.slow


def train(directory, model, **options):
    """What the device was asked for in each step."""
    optimizer, counts = torch.optim.SGD(model.parameters(), 2**-4), []
    words = torch.arange(48).to(model[0].weight.device)
    with Monitor(directory, model, optimizer, **options) as monitor:
        for step in range(3):
            with stand_in.counting() as in_step:
                optimizer.zero_grad()
                (loss := model(words).square().mean()).backward()
                optimizer.step()
            with stand_in.counting() as in_report:
                monitor.on_batch_end(step, {"loss": loss})
            stand_in.catch_up()
            counts.append((in_step, in_report))
    return counts


@stand_in.isolated
def test_they_are_taken_on_the_device_with_no_further_wait(tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(50, 128), nn.Linear(128, 256), nn.ReLU(), nn.Linear(256, 50))
    on_device = [copy.deepcopy(model).to(stand_in.DEVICE) for _ in range(3)]
    options = {"summary_interval": 2, "fingerprint_interval": 2, "activation_gradients": True}
    without = train(tmp_path / "without", on_device[0], summary_interval=2)
    counts = train(tmp_path / "device", on_device[1], **options)
    alone = train(tmp_path / "alone", on_device[2], **options | {"summary_interval": None})
    train(tmp_path / "host", model, **options)
    found, expected = steps_of(tmp_path / "device"), steps_of(tmp_path / "host")
    for step in (0, 2):
        assert list(found[step].tensors) == list(expected[step].tensors)
        for key, each in expected[step].tensors.items():
            assert_same(found[step].tensors[key], each, key)
        (in_step, in_report), usual = counts[step], without[step][1]
        assert (in_step.waits, in_step.bytes, alone[step][0].waits) == (0, 0, 0)
        assert alone[step][1].waits <= in_report.waits == usual.waits
        assert in_report.bytes - usual.bytes == 68 * 8 * len(found[step].tensors)
    assert found[0].environment["device"] == "standin"
    assert counts[1][0].launches == without[1][0].launches


@pytest.mark.parametrize("lacks", [None, "float64", "memory"])
@stand_in.isolated
def test_large_tensors_go_piece_by_piece(lacks):
    fingerprint_operations.PIECE = 5000
    values = torch.randn(30, 7, 333)
    forms = [values, values.bfloat16(), values > 0, (values * 9).int()]
    pairs = [(each.to(stand_in.DEVICE).permute(1, 2, 0), each.permute(1, 2, 0)) for each in forms]
    stand_in.abilities.float64 = lacks != "float64"
    if lacks == "memory":
        stand_in.abilities.largest_allocation = 30_000
    for on_device, on_host in pairs:
        with stand_in.counting() as seen:
            assert_same(fingerprint_of(on_device), reference(on_host))
        assert (seen.waits == 1) == (lacks is None)
        assert seen.largest <= 64 * 1024 * 8  # The projection.
