"""A run with every kind of summary, in a real TensorBoard in headless Chromium.

Screenshots go to target/screenshots, to be looked at.
"""

import io
import runpy
from pathlib import Path

import matplotlib.figure
import numpy as np
import pytest
import torch
from PIL import Image

from tallyboard import SummaryWriter

from support.browser import chromium
from support.graphs import transformer
from support.server import tensorboard, wait_for

pytestmark = pytest.mark.browser
SCREENSHOTS = Path(__file__).parents[2] / "target" / "screenshots"


def log_curves(writer):
    for step in range(40):
        writer.add_scalar("loss", np.exp(-step / 10), step)
        writer.add_scalars("accuracy", {"train": step / 40, "test": step / 50}, step)
        spread = torch.randn(100_000) * (1 + step / 30) + step / 15
        writer.add_histogram("model/weights", spread, step, bins=200)
        writer.add_histogram("model/gradients_bf16", (spread / 100).bfloat16(), step)
        two_peaks = torch.randn(100_000) + step / 10 * torch.randn(100_000).sign()
        writer.add_histogram("model/activations", two_peaks, step, bins=200)
    writer.add_custom_scalars({"Training": {"Both": ["Multiline", ["loss", "accuracy"]]}})
    labels = torch.rand(500) > 0.5
    writer.add_pr_curve("classifier", labels, (0.3 * labels + 0.7 * torch.rand(500)))
    for rate, clip in [(0.1, np.inf), (0.01, 1.0)]:
        settings = {"rate": rate, "layers": [32, 64], "clip": clip}
        writer.add_hparams(settings, {"score": rate}, run_name=f"r{rate}")


def log_media(writer):
    ramp = torch.linspace(0, 1, 96)
    picture = torch.stack([ramp.expand(96, 96), ramp[:, None].expand(96, 96), torch.zeros(96, 96)])
    writer.add_image("pictures/red_rightwards_green_downwards", picture)
    writer.add_images("pictures/batch", torch.stack([picture, picture.flip(1), 1 - picture]))
    boxes = torch.tensor([[10, 20, 70, 80]])
    writer.add_image_with_boxes("pictures/boxes", picture, boxes, labels=["cat"])
    writer.add_video(
        "pictures/video", torch.stack([picture.roll(8 * t, 2) for t in range(12)])[None]
    )
    figure = matplotlib.figure.Figure()
    figure.subplots().plot(ramp**2)
    writer.add_figure("pictures/figure", figure)
    writer.add_audio("tone", torch.sin(torch.arange(44100) / 16))
    writer.add_text("notes", "A **bold** start")
    writer.add_tensor("tensor", torch.eye(2))
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 1))
    writer.add_graph(model, torch.ones(1, 4))
    sprites = torch.rand(60, 3, 1, 1).expand(60, 3, 8, 8)
    writer.add_embedding(torch.randn(60, 5), [f"point\t{i}" for i in range(60)], sprites)
    corners = torch.tensor([[[1.0, 1, 1], [-1, -1, 1], [1, -1, -1], [-1, 1, -1]]])
    faces = torch.tensor([[[0, 2, 3], [0, 3, 1], [0, 1, 2], [1, 3, 2]]])
    writer.add_mesh("tetrahedron", corners, (corners > 0).int() * 255, faces)


@pytest.fixture(scope="module")
def board(tmp_path_factory):
    root = tmp_path_factory.mktemp("logs")
    torch.manual_seed(0)
    with SummaryWriter(root / "run") as writer:
        log_curves(writer)
        log_media(writer)
    with tensorboard(root, load_fast=True) as board:
        wait_for(lambda: (board.get("plugins_listing") or {}).get("projector", {}).get("enabled"))
        yield board


@pytest.fixture(scope="module")
def browser():
    with chromium("--use-angle=swiftshader", "--enable-unsafe-swiftshader") as browser:
        yield browser


def is_drawn(element):
    """Whether the element has strongly coloured pixels, as curves and pictures do and axes not."""
    pixels = np.asarray(Image.open(io.BytesIO(element.screenshot())).convert("RGB"))
    return (np.ptp(pixels, axis=2) > 60).sum() > 100


# For each dashboard, what holds its data and how many of those there must be.
DRAWINGS = {
    "timeseries": ("line-chart", 1),
    "scalars": ("vz-line-chart2", 1),
    "custom_scalars": ("vz-line-chart2", 1),
    "histograms": ("vz-histogram-timeseries", 3),
    "distributions": ("vz-distribution-chart", 3),
    "images": ("#main-image-container img", 5),
    "pr_curves": ("vz-line-chart2", 1),
    "mesh": ("tf-mesh-loader canvas", 1),
    "projector": ("#scatter", 1),
}
TEXTS = {
    "text": ("tf-markdown-view strong", "bold"),
    "graphs": ("tf-graph-scene svg#svg", "Sequential"),
    "hparams": ("tf-hparams-table-view", "[32, 64]"),
}


@pytest.fixture
def dashboard(browser, board, name):
    page = browser.new_page(viewport={"width": 1500, "height": 900})
    page.set_default_timeout(60_000)
    page.goto(f"{board.url}#{name}")
    yield page.frame_locator("iframe").frame_locator("iframe") if name == "projector" else page
    page.screenshot(path=SCREENSHOTS / f"{name}.png")
    page.close()


@pytest.mark.parametrize("name", DRAWINGS)
def test_drawings(dashboard, name):
    selector, count = DRAWINGS[name]
    for index in range(count):
        element = dashboard.locator(selector).nth(index)
        assert wait_for(lambda element=element: is_drawn(element), seconds=30)


@pytest.mark.parametrize("name", TEXTS)
def test_texts(dashboard, name):
    selector, text = TEXTS[name]
    found = (
        dashboard.locator(selector)
        .get_by_text(text)
        .or_(dashboard.locator(selector, has_text=text))
    )
    assert wait_for(found.count, seconds=30)


@pytest.mark.parametrize("name", ["hparams"])
def test_an_infinite_hyperparameter_beside_a_finite_one(dashboard, name):
    table = dashboard.locator("tf-hparams-table-view")
    for text in ("inf", "1.0000"):
        assert wait_for(table.get_by_text(text, exact=True).count, seconds=30)


@pytest.mark.parametrize(
    ("name", "exported", "groups"),
    [
        (
            "Bert",
            False,
            ["BertModel[bert]", "BertEncoder[encoder]", "ModuleList[layer]", "BertLayer[0]"],
        ),
        ("GPT2", False, ["GPT2Model[transformer]", "ModuleList[h]", "GPT2Block[0]"]),
        ("Llama", False, ["LlamaModel[model]", "ModuleList[layers]", "LlamaDecoderLayer[0]"]),
        ("Llama", True, ["LlamaModel[model]", "LlamaDecoderLayer[layers.0]"]),
    ],
)
def test_a_graph_opens_module_by_module(browser, tmp_path, name, exported, groups):
    model, inputs = transformer(name)
    path = type(model).__name__
    if exported:
        model = torch.export.export(model.eval(), (), inputs | {"use_cache": False})
    with SummaryWriter(tmp_path / "run") as writer:
        writer.add_graph(model, inputs)
    with tensorboard(tmp_path, load_fast=True) as board:
        wait_for(lambda: board.get("plugin/graphs/info"))
        page = browser.new_page(viewport={"width": 1500, "height": 1300})
        page.goto(f"{board.url}#graphs")
        for group in [*groups, None]:
            page.locator(f'g.node[data-name="{path}"] > .nodeshape').dispatch_event("dblclick")
            path = f"{path}/{group}" if group else path + "/"
            page.locator(f'g.node.meta[data-name^="{path}"]').first.wait_for(state="attached")
        page.locator("tf-graph-controls").get_by_text("Fit to screen").click()
        page.wait_for_timeout(1500)
        page.screenshot(path=SCREENSHOTS / f"graph-{name}{'-exported' * exported}.png")
        assert page.locator(f'g.node.meta[data-name^="{path}"][data-name*="Attention"]').count()
        page.close()


def test_the_overview_is_what_opens_first(browser, tmp_path):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "diagnose.py"))
    with pytest.warns(UserWarning, match="blocks.1.mlp.relu"):
        example["train"](tmp_path, example["dead_relu"])
    with tensorboard(tmp_path, load_fast=True) as board:
        wait_for(lambda: (board.get("plugins_listing") or {}).get("text", {}).get("enabled"))
        page = browser.new_page(viewport={"width": 1320, "height": 650})
        page.goto(board.url)
        cards = page.locator("card-view")
        picture = cards.nth(1).locator("img")
        assert wait_for(lambda: is_drawn(picture), seconds=30)
        cards.nth(0).locator("line-chart").wait_for()
        page.wait_for_timeout(1500)
        page.screenshot(path=SCREENSHOTS / "overview.png")
        shown, made = picture.evaluate("image => [image.height, image.naturalHeight]")
        assert shown == made, "a picture that is scaled has broken labels"
        titles = [cards.nth(index).locator("tb-truncated-path").inner_text() for index in (0, 1)]
        assert [title.split("/")[-1].strip() for title in titles] == ["_loss", "heat_map"]
        page.goto(f"{board.url}#text")
        first_row = page.locator("tf-markdown-view tbody tr").first
        assert "blocks.1.mlp.relu" in first_row.inner_text()
        page.screenshot(path=SCREENSHOTS / "overview-table.png")
        page.close()


@pytest.mark.parametrize("name", ["audio"])
def test_audio(dashboard, name):
    player = dashboard.locator("audio").first
    player.evaluate("audio => audio.load()")
    assert wait_for(lambda: player.evaluate("audio => audio.duration || 0"), seconds=30) == 1
