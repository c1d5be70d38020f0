"""The overview's numbers against torch's, and its verdict on runs that were broken on purpose."""

import html
import io
import re
import runpy
import warnings
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from tensorboard.plugin_util import markdown_to_safe_html
from torch import nn

from tallyboard import TallyboardWarning
from tallyboard._snapshot.rows import FORMAT_LOSSES
from tallyboard.training import JsonWriter, Monitor
from tallyboard.training._output import lettering

from support.watching import logged, lost_shares, measured, names_below

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "diagnose.py"))
EVERY_STEP = {"summary_interval": 1, "distribution_interval": 1}


def table(log, step, name="layers"):
    """The cells of each row, as the browser shows them."""
    page = markdown_to_safe_html(log[f"_overview/{name}/text_summary"][step].string_val[0])
    rows = [re.findall(r"<td>(.*?)</td>", row, re.S) for row in page.split("<tr>")[2:]]
    return [[html.unescape(re.sub("</?strong>", "", cell)) for cell in row] for row in rows]


def run_example(directory, fault):
    with warnings.catch_warnings(record=True, action="always") as caught:
        EXAMPLE["train"](directory, EXAMPLE["FAULTS"][fault])
    return logged(directory), [str(w.message) for w in caught if w.category is TallyboardWarning]


def test_a_healthy_run_has_no_warning_and_no_alarm(tmp_path):
    log, messages = run_example(tmp_path, "healthy")
    assert not messages
    texts = log["_overview/layers/text_summary"]
    assert list(texts) == list(log["_overview/loss"]) == list(range(0, 91, 10))
    assert not any(b"**" in text.string_val[0] for text in texts.values())
    assert log["_overview/loss"] == log["loss"]
    assert len(names_below(log, "_overview")) == 16
    assert log[f"_overview/{min(names_below(log, '_overview'))}"] == log["loss"], "the first card"


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("learning_rate_spike", "^spike at .* learning rate rose from 0.003 to 0.5 at step 55"),
        ("float16_overflow", "first layer to go wrong was 'blocks.2.mlp.up', at step 55"),
        ("stalled_scaler", "skipped 20 of .* 'blocks.1.attention.out_proj.weight' is the first"),
    ],
)
def test_the_warning_names_the_cause(tmp_path, fault, words):
    assert re.search(words, run_example(tmp_path, fault)[1][0])


@pytest.mark.parametrize(
    ("fault", "row"),
    [
        ("float16_overflow", ["NaN or infinite values", "blocks.2.mlp.up (output)", ""]),
        ("dead_relu", ["dead units", "blocks.1.mlp.relu (output)", "100%"]),
        ("outlier_channel", ["outlier channel", "blocks.1.mlp.down (output)", "in channel 17"]),
    ],
)
def test_the_first_row_names_the_cause(tmp_path, fault, row):
    check, layer, value, *_ = table(run_example(tmp_path, fault)[0], 60)[0]
    assert [check, layer] == row[:2]
    assert value.endswith(row[2])


@pytest.mark.parametrize("summary_interval", [1, 1000])
@pytest.mark.parametrize("micro_batches", [1, 2])
def test_each_curve_is_the_worst_of_all_layers(tmp_path, summary_interval, micro_batches):
    model = nn.Sequential(nn.Linear(6, 20), nn.ReLU(), nn.Linear(20, 10))
    model[0].bias.data[:5] = -100
    optimizer, sizes = torch.optim.SGD(model.parameters(), 0.01), []
    intervals = {"summary_interval": summary_interval, "distribution_interval": 1}
    with Monitor(tmp_path, model, optimizer, **intervals) as monitor:
        for step, scale in enumerate([1, 7]):
            inputs, before = scale * torch.randn(32, 6), [p.clone() for p in model.parameters()]
            with torch.no_grad():
                outputs = [model[:end](inputs) for end in (1, 2, 3)]
            sizes.append(torch.stack([output.square().mean().sqrt() for output in outputs]))
            optimizer.zero_grad()
            for index in range(1, micro_batches + 1):
                monitor.on_batch_start(step)
                (model(inputs).square().mean() * 1e-4**step).backward()
                if index == micro_batches:
                    optimizer.step()
                monitor.on_batch_end(step, {})
    # The weights are logged with the step's first report.
    new = [p.detach() for p in model.parameters()]
    weights, gradients = new if micro_batches == 1 else before, [p.grad for p in model.parameters()]
    peaks = [output.abs().amax(0).sort(descending=True)[0] for output in outputs]
    matrices = torch.stack([gradient.square().mean().sqrt() for gradient in gradients[::2]])
    expected = {
        "largest_magnitude": max(each.abs().max() for each in outputs + weights + gradients),
        "growth": (sizes[1] / sizes[0]).max(),
        "zeros": (outputs[1] == 0).float().mean(),
        "dead_units": 5 / 20,
        "outlier_channel": max(each[0] / each[len(each) // 10] for each in peaks),
        "vanishing_gradient": matrices.min() / matrices.max(),
        "update_ratio": max((n - o).norm() / n.norm() for n, o in zip(new[::2], before[::2])),  # noqa: B905
    }
    shares = np.max([lost_shares(each) for each in outputs + weights + gradients], axis=0)
    expected |= {f"share_{name}": share for name, share in zip(FORMAT_LOSSES, shares, strict=True)}
    log = logged(tmp_path)
    for name, value in expected.items():
        assert log[f"_overview/worst_{name}"][1] == pytest.approx(float(value), rel=1e-4), name
    assert list(log["update_ratio/0.weight"]) == ([0, 1] if summary_interval == 1 else [0])


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("scale", [1e-7, 1, 3e4])
def test_the_shares_are_those_of_real_casts(dtype, scale):
    values = (torch.randn(3, 30_001) * torch.randn(3, 30_001).mul(3).exp() * scale / 100).to(dtype)
    values[0, :1000], values[1, :3] = 0, torch.tensor([-0.0, torch.nan, torch.inf])
    for each in (values, values.T, values[:, ::2], values.to_sparse()):
        found = measured(each).precision
        assert found.losses == pytest.approx(lost_shares(each.to_dense()), rel=1e-12)
        assert (
            found.zero_share
            == (each.to_dense() == 0).sum().item() / (~each.to_dense().isnan()).sum().item()
        )


def test_the_shares_are_exact_at_each_limit():
    limits = torch.tensor([2.0**-25, 65520, 7 * 2**14 / (448 * 2**10), 7 * 2**14 / (57344 * 2**17)])
    near = [limits.nextafter(limits * side) for side in (0, 1, 2)]
    values = torch.cat([*near, torch.tensor([7.0 * 2**14])])
    assert measured(values).precision.losses == lost_shares(values)


def test_the_channels_of_a_convolution_are_its_second_axis(tmp_path):
    model = nn.Sequential(nn.Conv1d(2, 10, 1), nn.ReLU())
    model[0].bias.data[3] = 1000
    with Monitor(tmp_path, model, include=["*"], skip="gradient_norms", **EVERY_STEP) as monitor:
        model(torch.randn(4, 2, 30)).sum().backward()
        monitor.on_batch_end(0, {})
    check, layer, value, _, others = table(logged(tmp_path), 0)[0]
    assert (check, layer) == ("outlier channel", "0 (output)")
    assert value.endswith("in channel 3")
    assert re.search(r"1 \(output\): \S+ in channel 3", others)


class Adapted(nn.Module):
    """A frozen layer with a low-rank adapter, whose second matrix starts at zero."""

    def __init__(self):
        super().__init__()
        self.base = nn.Linear(16, 16).requires_grad_(False)
        self.adapter = nn.Sequential(
            nn.Linear(16, 4), nn.Linear(4, 16, bias=False), nn.Dropout(0.1)
        )
        nn.init.zeros_(self.adapter[1].weight)

    def forward(self, values):
        return self.base(values) + self.adapter(values)


@pytest.mark.parametrize("skip", [[], ["activations"], ["gradients"], ["update_ratios"]])
@pytest.mark.parametrize(("interval", "warm_up"), [(1, 1e-6), (200, 1)])
def test_an_adapter_that_starts_at_zero_raises_no_alarm(tmp_path, skip, interval, warm_up):
    optimizer = torch.optim.Adam((model := Adapted()).parameters(), 1e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, warm_up, total_iters=4)
    options = {"distribution_interval": interval, "skip": skip}
    with Monitor(tmp_path, model, optimizer, **options) as monitor:
        for step in range(max(interval + 1, 5)):
            optimizer.zero_grad()
            (model(torch.randn(32, 16) + 1) - 3).square().mean().backward()
            optimizer.step()
            schedule.step()
            monitor.on_batch_end(step, {})
    log = logged(tmp_path)
    if not skip:  # The values are logged as they are.
        first = [log[f"_overview/worst_{name}"][0] for name in ("zeros", "update_ratio")]
        assert (*first, log["_overview/worst_vanishing_gradient"][0]) == (1, 1, 0)
    assert not any(b"**" in t.string_val[0] for t in log["_overview/layers/text_summary"].values())


@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_gradient_that_is_only_rounding_noise_has_no_underflow(tmp_path, is_frozen):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 2, 1))
    model[0].weight.requires_grad_(not is_frozen)
    with Monitor(tmp_path, model, **EVERY_STEP) as monitor:
        model(torch.randn(4, 3, 9, 9)).square().mean().backward()
        monitor.on_batch_end(0, {})
    log = logged(tmp_path)
    assert lost_shares(model[0].bias.grad)[0] > 0.5
    assert log["_overview/worst_share_float16_underflow"][0] < 0.05
    assert "0.bias" not in str(table(log, 0, "number_formats"))


def test_a_gradient_that_vanishes(tmp_path):
    model = nn.Sequential(*(each for _ in range(12) for each in (nn.Linear(8, 8), nn.Sigmoid())))
    with Monitor(tmp_path, model, **EVERY_STEP) as monitor:
        model(torch.randn(32, 8)).sum().backward()
        monitor.on_batch_end(0, {})
    assert table(logged(tmp_path), 0)[0][:2] == ["vanishing gradient", "0.weight (gradient)"]


@pytest.mark.parametrize("name", ["a|b", "*x*_y_", "<b>z</b>", "[l](u)`c`", "&amp;\\", "größe #1"])
def test_a_name_stays_text(tmp_path, name):
    model = nn.Sequential(OrderedDict({name: nn.Linear(2, 2)}))
    model[0].weight.data[0, 0] = 1e6
    with Monitor(tmp_path, model, **EVERY_STEP) as monitor:
        model(torch.ones(1, 2)).sum().backward()
        monitor.on_batch_end(0, {})
    log = logged(tmp_path)
    assert table(log, 0)[0][:2] == ["largest magnitude", f"{name} (output)"]
    assert table(log, 0, "number_formats")[1][1] == f"activations/{name}: 50%"


def test_the_picture_shows_the_blamed_layer_among_many(tmp_path):
    model = nn.Sequential(*(nn.Identity() for _ in range(300)), nn.Linear(2, 2))
    options = {"summary_interval": None, "distribution_interval": 1, "skip": ["gradients"]}
    monitor = Monitor(tmp_path, model, include=["*[0-4]"], **options)
    with pytest.warns(TallyboardWarning, match="at step 99, .* '300'"), monitor:  # noqa: PT031
        for step in range(100):
            model[300].bias.data[0] = 1e5 if step == 99 else 0
            model(torch.ones(1, 2))
            monitor.on_batch_end(step, {})
    encoded = logged(tmp_path)["_overview/heat_map"][99].encoded_image_string
    pixels = np.asarray(Image.open(io.BytesIO(encoded)))
    is_red, is_reddish = (pixels == (200, 20, 30)).all(axis=2), pixels[..., 0] > pixels[..., 1]
    label = lettering.line("300", 12)[:-1] > 0
    windows = np.lib.stride_tricks.sliding_window_view(
        is_reddish[39:, 2 : 2 + label.shape[1]], label.shape
    )
    assert (windows == label).all(axis=(2, 3)).sum() == 1
    assert is_red[:, -5].any(), "the last step is alarming"
    assert not is_red[39:180, 30:280].any()


def test_a_pytree_has_an_overview_of_its_weights(tmp_path):
    tree = {"dense": {"kernel": np.ones((4, 4), np.float32), "count": np.arange(3)}}
    monitor = Monitor(tmp_path, tree, **EVERY_STEP)
    with pytest.warns(TallyboardWarning, match="'dense/kernel' is 500"), monitor:  # noqa: PT031
        for step in range(2):
            monitor.on_batch_end(step, {})
            tree["dense"]["kernel"] *= 500
    first_row = table(logged(tmp_path), 1)[0]
    assert first_row[:3] == ["growth since the start", "dense/kernel (weights)", "500x"]


def test_other_writers_get_no_text_and_the_overview_can_be_skipped(tmp_path):
    for name, skip in {"with": (), "without": ["overview"]}.items():
        model, directory = nn.Linear(2, 2), tmp_path / name
        options = {"extra_writers": lambda run, d=directory: [JsonWriter(d / run / "log.json")]}
        with Monitor(directory, model, skip=skip, **options, **EVERY_STEP) as monitor:
            model(torch.ones(1, 2)).sum().backward()
            monitor.on_batch_end(0, {"training_loss": 1, "loss_scale": 2})
    assert logged(tmp_path / "with")["_overview/loss"] == {0: 1}
    assert "_overview/heat_map" in (tmp_path / "with/train/log.json").read_text()
    assert not names_below(logged(tmp_path / "without"), "_overview")
