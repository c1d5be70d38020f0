"""Calls from inside `torch.compile` log as they do outside, and Dynamo never enters tallyboard."""

import warnings
from pathlib import Path

import onnx
import pytest
import torch
from matplotlib.figure import Figure
from torch._dynamo import symbolic_convert

import tallyboard

from support.events import read_values
from support.originals import BOTH, TORCH, assert_same_directories, name_of
from support.processes import python

PACKAGE = str(Path(tallyboard.__file__).parent)
MODEL, FIGURE = torch.nn.Linear(4, 2), Figure((1, 1))
# Each takes a writer, a tensor of shape (3, 4, 4), and a directory with graph files.
CALLS = {
    "add_scalar": lambda w, x, _: (w.add_scalar("a", x.mean(), 1), w.add_scalar("b", 1.0, 2)),
    "add_scalars": lambda w, x, _: w.add_scalars("m", {"a": x.mean()}),
    "add_histogram": lambda w, x, _: (
        w.add_histogram("h", x),
        w.add_histogram("sum", tallyboard.histogram(x) + tallyboard.histogram(x * 2)),
        w.add_scalar("mean", tallyboard.histc(x).mean),
    ),
    "add_histograms": lambda w, x, _: w.add_histograms({"a": {"b": x}}),
    "add_histogram_raw": lambda w, x, _: w.add_histogram_raw("r", 0, 1, 2, 3, 4, x[0, 0], x[0, 1]),
    "add_image": lambda w, x, _: w.add_image("i", x),
    "add_images": lambda w, x, _: w.add_images("i", x[None]),
    "add_image_with_boxes": lambda w, x, _: w.add_image_with_boxes("b", x, x[0]),
    "add_figure": lambda w, x, _: w.add_figure("f", FIGURE),
    "add_video": lambda w, x, _: w.add_video("v", x[None, None]),
    "add_audio": lambda w, x, _: w.add_audio("s", x.flatten()),
    "add_text": lambda w, x, _: w.add_text("t", "text"),
    "add_tensor": lambda w, x, _: w.add_tensor("t", x),
    "add_mesh": lambda w, x, _: w.add_mesh("m", x[:, :, :3]),
    "add_embedding": lambda w, x, _: w.add_embedding(x[:, 0], [1, 2, 3], x[:, None]),
    "add_pr_curve": lambda w, x, _: w.add_pr_curve("p", x > 0.5, x),
    "add_pr_curve_raw": lambda w, x, _: w.add_pr_curve_raw("p", *x[0], *x[1, :2]),
    "add_hparams": lambda w, x, _: w.add_hparams(
        {"a": 1}, {"m": x.mean()}, **{"name" if hasattr(w, "logdir") else "run_name": "sub"}
    ),
    "add_graph": lambda w, x, _: w.add_graph(MODEL, x),
    "add_onnx_graph": lambda w, x, files: w.add_onnx_graph(f"{files}/model.onnx"),
    "add_openvino_graph": lambda w, x, files: w.add_openvino_graph(f"{files}/net.xml"),
    "add_custom_scalars": lambda w, x, _: w.add_custom_scalars({}),
    "add_custom_scalars_multilinechart": lambda w, x, _: w.add_custom_scalars_multilinechart(["a"]),
    "add_custom_scalars_marginchart": lambda w, x, _: w.add_custom_scalars_marginchart("abc"),
}


@pytest.fixture
def traced(monkeypatch):
    """The files of all that Dynamo traces or inlines. Any warning fails the test."""
    files, kind = set(), symbolic_convert.InstructionTranslatorBase
    run = kind.run
    monkeypatch.setattr(kind, "run", lambda self: files.add(self.f_code.co_filename) or run(self))
    torch.compiler.reset()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield files
    tallyboard.uninstall()
    assert [str(warning.message) for warning in caught] == []
    assert __file__ in files
    assert [file for file in files if file.startswith(PACKAGE)] == []


def compiled(function):
    return torch.compile(function, backend="eager")


@pytest.mark.parametrize("flavour", BOTH, ids=name_of)
@pytest.mark.parametrize("installed", [False, True])
def test_every_method(traced, tmp_path, flavour, installed):
    onnx.save(onnx.helper.make_model(onnx.GraphProto()), tmp_path / "model.onnx")
    (tmp_path / "net.xml").write_text("<net><layers/><edges/></net>")
    if installed:
        tallyboard.install()
    kind = (flavour.theirs if installed else flavour.ours).SummaryWriter
    x = torch.rand(3, 4, 4)
    with kind(tmp_path / "compiled") as inside, kind(tmp_path / "eager") as outside:
        # `install()` wraps all methods alike. A new method that is not in CALLS fails here.
        names = [name for name in dir(kind) if name.startswith("add_")]
        for name in ["add_scalar", "add_image", "add_histograms"] if installed else names:
            compiled(CALLS[name])(inside, x, str(tmp_path))
            CALLS[name](outside, x, str(tmp_path))
    assert_same_directories(tmp_path / "compiled", tmp_path / "eager")


@pytest.mark.parametrize("flavour", BOTH, ids=name_of)
def test_a_subclass_blocks_and_the_life_cycle(traced, tmp_path, flavour):
    class Doubling(flavour.ours.SummaryWriter):
        def add_image(self, tag, image):
            super().add_image(tag, image * 2)

    @compiled
    def step(x):
        writer = Doubling(str(tmp_path))
        # At a graph break in a loop, Dynamo gives up on the caller and compiles what that calls.
        for _ in range(2):
            writer.add_image("i", x.sin())
            with writer.batch():
                writer.add_histogram("h", x.cos())
        if flavour is not TORCH:
            with writer.use_metadata(global_step=0):
                writer.add_scalars("m", {"a": x.mean()})
        writer.flush()
        writer.close()

    step(torch.zeros(3, 2, 2))
    assert [value.tag for _, value in read_values(tmp_path)] == ["i", "h", "i", "h"]


def test_a_block_in_a_compiled_function(traced, writer, tmp_path):
    @compiled
    def step(x):
        with writer.batch():
            writer.add_scalar("a", x.sum())
        return x + 1

    assert step(torch.ones(2)).tolist() == [2, 2]
    assert [value.simple_value for _, value in read_values(tmp_path)] == [2]


@pytest.mark.slow
def test_dynamo_is_not_imported_for_it_and_may_come_later(tmp_path):
    code = f"""if True:
        import sys, tallyboard
        writer = tallyboard.SummaryWriter(sys.argv[1])
        import torch
        writer.add_histogram("h", torch.ones(1))
        assert "torch._dynamo" not in sys.modules
        def step(x):
            for _ in range(2):
                torch._dynamo.graph_break()
                writer.add_image("i", x)
                writer.add_histogram("h", tallyboard.histogram(x))
        step, files = torch.compile(step, backend="eager"), set()
        kind = torch._dynamo.symbolic_convert.InstructionTranslatorBase
        run, kind.run = kind.run, lambda self: files.add(self.f_code.co_filename) or run(self)
        step(torch.ones(3, 2, 2))
        assert files and not [file for file in files if file.startswith({PACKAGE!r})], files
    """
    result = python("-W", "error::UserWarning", "-c", code, tmp_path)
    assert result.returncode == 0, result.stderr
    assert len(read_values(tmp_path)) == 5
