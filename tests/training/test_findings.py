"""Each check gives a Finding, which is listed, stored, and raised if it is a warning."""

import json
import math
import pickle
import struct
import warnings

import pytest
import torch
from torch import nn

from tallyboard import TallyboardWarning, reader
from tallyboard._snapshot import stored_findings
from tallyboard.training import Finding, Monitor
from tallyboard.training._output.files import RunFiles

from support.commands import tallyboard
from support.watching import logged, shown

CALM = [2 + 0.1 * math.sin(step) for step in range(40)]


def run(directory, losses, steps=None, **options):
    """The closed Monitor, and the texts of the warnings."""
    with (
        warnings.catch_warnings(record=True, action="always") as caught,
        Monitor(directory, **options) as monitor,
    ):
        for step, loss in zip(steps or range(len(losses)), losses, strict=True):
            monitor.on_batch_end(step, {"loss": loss})
    return monitor, [str(each.message) for each in caught]


def read(directory, **options):
    columns = reader.findings(directory, **options)
    return list(map(Finding, *(columns[name].tolist() for name in Finding._fields)))


def test_findings_are_listed_stored_and_raised(tmp_path):
    monitor, messages = run(tmp_path, [*CALM, 30, *CALM, math.nan, math.nan])
    assert [each[:4] for each in monitor.findings] == [
        ("spikes", "note", "loss", 40),
        ("divergence", "warning", "loss", 81),
    ]
    assert messages == [monitor.findings[1].message]
    assert read(tmp_path) == monitor.findings == pickle.loads(pickle.dumps(monitor.findings))
    assert reader.findings(tmp_path)["run"].tolist() == ["train", "train"]
    assert not [tag for tag in shown(tmp_path) if "tallyboard" in tag]


@pytest.mark.parametrize("has_trained", [False, True])
def test_an_evaluation_has_findings_too(tmp_path, has_trained):
    with Monitor(tmp_path) as monitor:
        if has_trained:
            monitor.on_batch_end(3, {"loss": 1})
        with pytest.warns(TallyboardWarning):
            monitor.on_batch_end(3, {"loss": math.nan}, train=False)
    assert [each.subject for each in read(tmp_path)] == ["validation/loss"]
    assert (tmp_path / "train").exists() == has_trained
    assert len(json.loads(tallyboard("diagnose", tmp_path, "--json").out)) == 1


def test_a_finding_is_stored_before_it_is_raised(tmp_path):
    with pytest.raises(FloatingPointError) as error:
        run(tmp_path, [1, math.nan], on_divergence="raise")
    assert [each.message for each in read(tmp_path)] == [str(error.value)]


def test_skip_silences_a_check(tmp_path):
    monitor, messages = run(tmp_path, [*CALM, 30, math.nan], skip=["divergence", "spikes"])
    assert monitor.findings == messages == read(tmp_path) == []
    assert "(turned off with skip): divergence, spikes" in tallyboard("diagnose", tmp_path).out
    with pytest.raises(ValueError, match="did you mean 'dead-units'"):
        Monitor(tmp_path, skip=["dead_units"])
    with pytest.raises(ValueError, match="needs the check 'divergence'"):
        Monitor(tmp_path, skip=["divergence"], on_divergence="raise")


def test_a_roll_back_hides_no_finding_and_a_new_job_supersedes_them(tmp_path):
    monitor, _ = run(tmp_path, [1, 1, 1, math.nan, 1, math.inf], steps=[0, 1, 2, 3, 1, 2])
    assert [each.step for each in read(tmp_path)] == [3, 2]
    run(tmp_path, CALM)
    with pytest.warns(TallyboardWarning, match="superseded"):
        assert read(tmp_path) == []
    assert read(tmp_path, superseded=True) == monitor.findings


@pytest.mark.parametrize("delay", range(5))
def test_a_spike_just_after_a_roll_back(tmp_path, delay):
    falling = [loss * 0.99**step for step, loss in enumerate(CALM * 8)]
    again = falling[10:20]
    steps = [*range(len(falling)), *range(10, 20)]
    assert run(tmp_path / "calm", falling + again, steps)[0].findings == []
    again[delay] = 50
    monitor, _ = run(tmp_path, falling + again, steps)
    assert [(each.check, each.step) for each in monitor.findings] == [("spikes", 10 + delay)]


def test_rewrite_keeps_them(tmp_path):
    monitor, _ = run(tmp_path / "old", [1, math.nan])
    options = "--tags", "loss", "--thin", "*", "100"
    assert tallyboard("rewrite", tmp_path / "old", tmp_path / "new", *options).status == 0
    assert read(tmp_path / "new") == monitor.findings != []


def record(version=1, **changes):
    fields = {"check": "c", "level": "note", "subject": "s", "step": 1, "message": "m"} | changes
    body = {"findings": [fields], "checked": ["c"], "skipped": [], "later": 1}
    return struct.pack("<I", version) + json.dumps(body).encode()


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (record(2), "of version 2, which needs a later tallyboard"),
        *[
            (damaged, "with damaged contents")
            for damaged in [
                b"",
                record()[:-9],
                record()[:4] + b"[]",
                record()[:4] + b"\xff",
                record(step="1"),
                record(step=2**63),
                record(level="fatal"),
                record(message=None),
            ]
        ],
    ],
)
def test_a_record_that_cannot_be_read_costs_only_itself(tmp_path, content, words):
    files = RunFiles(str(tmp_path), None, {})
    for each in (content, record(later=1)):
        files.add_bytes(stored_findings.TAG, "tallyboard", each, 1)
    files.close()
    with pytest.warns(TallyboardWarning, match=f"skipped 1 record of findings {words}"):
        assert read(tmp_path) == [Finding("c", "note", "s", 1, "m")]
    assert f"not checked (unreadable): 1 record {words}" in tallyboard("diagnose", tmp_path).out


def train(directory, model, inputs_at, steps=12, before=lambda step: None, kind="SGD", **options):
    optimizer = getattr(torch.optim, kind)(model.parameters(), 0.01)
    with (
        warnings.catch_warnings(record=True, action="always") as caught,
        Monitor(directory, model, optimizer, **options) as monitor,
    ):
        for step in range(steps):
            before(step)
            optimizer.zero_grad()
            (loss := model(inputs_at(step)).square().mean()).backward()
            optimizer.step()
            monitor.on_batch_end(step, {"loss": loss})
    return monitor.findings, [str(each.message) for each in caught]


@pytest.mark.parametrize("interval", [1, 100])
def test_one_nan_gives_one_finding_and_the_overview_names_its_source(tmp_path, interval):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 1))

    def spoil(step):
        if step == 8:
            model[1].weight.data[0, 0] = math.nan

    options = {"distribution_interval": interval, "flight_recorder": 8}
    [finding], messages = train(
        tmp_path, model, lambda step: torch.ones(2, 4) + step / 100, before=spoil, **options
    )
    assert messages == [finding.message]
    assert finding.subject.endswith(", 1")
    table = logged(tmp_path)["_overview/layers/text_summary"][9].string_val[0].decode()
    assert table.splitlines()[2].startswith("| **NaN or infinite values** | **1** |")


@pytest.mark.parametrize("input_factor", [1, 6])
def test_a_spike_and_a_layer_alarm_give_one_warning(tmp_path, input_factor):
    """With the large input, the recorder blames the first layer, and the weights know better."""
    model = nn.Sequential(nn.Linear(4, 16), nn.Linear(16, 16), nn.Linear(16, 1))

    def spoil(step):
        model[1].weight.data *= 100 if step == 20 else 1

    def inputs_at(step):
        return torch.randn(64, 4) * (input_factor if step == 20 else 1)

    options = {"distribution_interval": 5, "flight_recorder": 16}
    # SGD would follow the huge gradient, and make every layer jump.
    findings, messages = train(tmp_path, model, inputs_at, 21, spoil, "Adam", **options)
    [warning] = [each for each in findings if each.level == "warning"]
    assert (warning.subject.split(", ")[-1], [warning.message]) == ("1", messages)
    assert "spikes" in [each.check for each in findings]


def test_an_embedding_with_spoiled_rows_is_no_witness(tmp_path):
    """The NaN comes from the last layer, and the next batch uses other rows of the embedding."""
    model = nn.Sequential(nn.Embedding(20, 4), nn.Linear(4, 4), nn.Linear(4, 1))
    factor = [1.0]
    model[2].register_full_backward_hook(lambda _, inputs, __: (inputs[0] * factor[0],))

    def spoil(step):
        factor[0] = math.nan if step == 9 else 1.0

    options = {"before": spoil, "distribution_interval": 10}
    [finding], _ = train(
        tmp_path, model, lambda step: torch.tensor([step]), skip=["spikes"], **options
    )
    assert finding[:4] == ("divergence", "warning", "loss", 10)


def test_the_share_of_unchanged_weights(tmp_path):
    model = nn.Linear(64, 64).bfloat16()
    before = [parameter.clone() for parameter in model.parameters()]
    inputs = torch.randn(8, 64).bfloat16()
    train(tmp_path, model, lambda _: inputs, steps=1, distribution_interval=1)
    same = [
        old.eq(new).flatten().double() for old, new in zip(before, model.parameters(), strict=True)
    ]
    assert 0.2 < (total := torch.cat(same).mean().item()) < 0.99
    assert logged(tmp_path)["unchanged_share"] == {0: pytest.approx(total)}
    rows = reader.layers(tmp_path)
    assert rows["unchanged_share"][rows["kind"] == "weights"].tolist() == [s.mean() for s in same]
