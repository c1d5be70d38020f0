"""Media that breaks the originals, and the limits."""

import io
import subprocess
import sys
import threading
import tracemalloc
import wave

import fsspec
import numpy as np
import psutil
import pytest
import torch
from google.protobuf import text_format
from PIL import Image, ImageSequence
from tensorboard.compat.proto.graph_pb2 import GraphDef
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData
from tensorboard.plugins.projector.projector_config_pb2 import ProjectorConfig
from tensorboard.util.tensor_util import make_ndarray
from torch.utils.tensorboard._utils import _prepare_video

from tallyboard import SummaryWriter, TallyboardWarning, tensorboardx

from support.events import (
    event_files,
    only_value,
    read_events,
    read_scalars,
    read_values,
    run_directories,
)
from support.originals import decoded, other_files
from support.server import tensorboard, wait_for


@pytest.fixture(params=[SummaryWriter, tensorboardx.SummaryWriter], ids=["torch", "tensorboardX"])
def kind(request):
    return request.param


@pytest.fixture
def either(kind, tmp_path):
    with kind(tmp_path) as writer:
        yield writer


def only_image(directory):
    return decoded(only_value(directory).image.encoded_image_string)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.half, torch.float, torch.double])
def test_pixels_are_clipped(either, tmp_path, dtype):
    row = torch.tensor([[1.2, -0.2, 0.5, np.inf, -np.inf, np.nan, 1e30]], dtype=torch.double)
    with pytest.warns(TallyboardWarning, match="from -inf to inf"):
        either.add_image("x", row.to(dtype), dataformats="HW")
    assert only_image(tmp_path)[0, :, 0].tolist() == [255, 0, 127, 255, 0, 0, 255]


def test_a_batch_of_rgba_images(either, tmp_path):
    either.add_images("x", torch.arange(36, dtype=torch.uint8).reshape(9, 4, 1, 1))
    assert only_image(tmp_path).shape == (2, 8, 4)
    assert only_image(tmp_path).ravel().tolist() == [*range(36), *[0] * 28]


def test_a_large_image_keeps_its_pixels(writer, tmp_path):
    image = torch.randint(256, (3, 700, 1500), generator=torch.manual_seed(0), dtype=torch.uint8)
    writer.add_image("x", image)
    np.testing.assert_array_equal(only_image(tmp_path), image.clone().permute(1, 2, 0))
    image.untyped_storage().resize_(0)  # As sharded training does.
    with pytest.raises(ValueError, match="freed"):
        writer.add_image("x", image)


def huge(*shape):
    return torch.zeros((), dtype=torch.bfloat16).expand(shape)


@pytest.mark.parametrize(
    "log",
    [
        lambda w: w.add_image("big", huge(3, 16_384, 16_385)),
        lambda w: w.add_image("big", np.broadcast_to(0.0, (1, 10**6, 10**6))),
        lambda w: w.add_images("big", huge(10**7, 3, 32, 32)),
        lambda w: w.add_image_with_boxes("big", huge(3, 9, 9), np.ones((1, 4)), rescale=1e5),
        lambda w: w.add_video("big", huge(1, 10**6, 3, 100, 100)),
        lambda w: w.add_video("big", huge(1, 1, 3, 1, 70_000)),
        lambda w: w.add_audio("big", huge(10**12)),
        lambda w: w.add_mesh("big", huge(1, 10**12, 3)),
        lambda w: w.add_embedding(np.eye(2), label_img=huge(2, 3, 1, 10**6), tag="big"),
    ],
)
def test_oversized_input_is_refused(either, tmp_path, log):
    with pytest.raises(ValueError, match=r"'big'.* over the limit"):
        log(either)
    assert read_values(tmp_path) == other_files(tmp_path) == []


def test_a_meta_tensor_gives_a_warning(either, tmp_path):
    with pytest.warns(TallyboardWarning, match="'x'.*meta device"):
        either.add_image("x", torch.ones(3, 2, 2, device="meta"))
    assert read_values(tmp_path) == []


@pytest.mark.filterwarnings("ignore:.*a corner is NaN")
def test_boxes_of_a_diverged_detector(either, tmp_path):
    boxes = np.array([[np.nan, 1, 5, 5], [-np.inf, 4, 1e30, 1e30]])
    with pytest.warns(TallyboardWarning, match="1 labels for 2 boxes"):
        either.add_image_with_boxes("x", np.zeros((3, 9, 9)), boxes, labels=["a"])
    red = only_image(tmp_path)[..., 0] > 0
    assert red[4].all()
    assert red.sum() == 2 * 9


def test_a_figure_is_closed_if_asked(either):
    from matplotlib import pyplot

    pyplot.switch_backend("svg")
    figure = pyplot.figure(figsize=(1, 1))
    canvas = figure.canvas
    either.add_figure("x", figure, close=False)
    assert pyplot.fignum_exists(figure.number)
    assert figure.canvas is canvas
    either.add_figure("x", figure)
    assert not pyplot.fignum_exists(figure.number)


def gif(directory):
    return Image.open(io.BytesIO(only_value(directory).image.encoded_image_string))


def frames(directory):
    images = ImageSequence.Iterator(gif(directory))
    return np.array([np.asarray(frame.convert("RGB")) for frame in images])


@pytest.mark.parametrize(("clips", "channels"), [(1, 3), (2, 1), (3, 3), (4, 3), (7, 1), (9, 3)])
def test_a_video_has_the_originals_frames(either, tmp_path, clips, channels):
    video = np.random.default_rng(0).integers(0, 256, (clips, 5, channels, 4, 6), np.uint8)
    either.add_video("x", video, fps=10)
    expected = np.rint(_prepare_video(video) * 255).repeat(3 // channels, axis=3)
    np.testing.assert_array_equal(frames(tmp_path), expected)
    assert (gif(tmp_path).info["duration"], gif(tmp_path).info["loop"]) == (100, 0)
    image = only_value(tmp_path).image
    assert (image.height, image.width) == expected.shape[1:3]


def test_a_fast_video_of_many_colours(tmp_path):
    video = np.random.default_rng(0).random((3, 40, 50, 3, 1))
    with tensorboardx.SummaryWriter(tmp_path) as writer:
        writer.add_video("a b", video, fps=1000, dataformats="THWCN")
        with pytest.raises(ValueError, match="fps"):
            writer.add_video("x", video, fps=0, dataformats="THWCN")
    assert (only_value(tmp_path).tag, gif(tmp_path).info["duration"]) == ("a_b", 20)
    assert np.abs(frames(tmp_path) - video[..., 0] * 255).mean() < 16


def test_a_long_still_video(writer, tmp_path):
    video = np.zeros((1, 100, 1, 2, 2))
    video[:, -1] = 1
    writer.add_video("x", video, fps=0.1)
    assert frames(tmp_path)[:, 0, 0, 0].tolist() == [0, 255]


def sound(directory):
    with wave.open(io.BytesIO(only_value(directory).audio.encoded_audio_string)) as file:
        samples = np.frombuffer(file.readframes(file.getnframes()), np.int16)
        return samples.reshape(-1, file.getnchannels()) / 32768


@pytest.mark.parametrize("arrange", [lambda x: x, lambda x: x.T, lambda x: x.T[None].half()])
def test_stereo(either, tmp_path, arrange):
    stereo = torch.tensor([[0, 0.5], [1, -1], [0.25, 0]])
    either.add_audio("x", arrange(stereo))
    np.testing.assert_allclose(sound(tmp_path), stereo, atol=1e-4)
    audio = only_value(tmp_path).audio
    assert (audio.num_channels, audio.length_frames) == (2, 3)


def test_loud_sound_is_clipped(either, tmp_path):
    with pytest.warns(TallyboardWarning, match="clipped"):
        either.add_audio("x", [3, -np.inf, np.nan])
    np.testing.assert_allclose(sound(tmp_path).ravel(), [1, -1, 0], atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.half, torch.bfloat16])
def test_tensorboard_can_decode_small_tensor_types(writer, tmp_path, dtype):
    writer.add_tensor("x", torch.tensor([[1, 200], [0, 3]], dtype=dtype))
    stored = only_value(tmp_path).tensor
    if dtype == torch.bfloat16:  # Without TensorFlow, TensorBoard has no such type.
        values = torch.tensor(stored.half_val, dtype=torch.int16).view(dtype).reshape(2, 2)
    else:
        values = make_ndarray(stored)
    assert values.tolist() == [[1, 200], [0, 3]]


def test_predictions_out_of_range_are_reported(either, tmp_path):
    with pytest.warns(TallyboardWarning, match="3 predictions"):
        either.add_pr_curve("x", [1, 1, 1, 1], [0.5, np.nan, -3, 9], num_thresholds=3)
    assert make_ndarray(only_value(tmp_path).tensor)[0].tolist() == [1, 1, 0]


def listed(directory):
    text = (directory / "projector_config.pbtxt").read_text()
    return text_format.Parse(text, ProjectorConfig()).embeddings


@pytest.mark.parametrize(
    ("labels", "header", "lines"),
    [
        (["a\tb", "c\r\nd", " "], None, ["a\\tb", "c\\r\\nd", "' '"]),
        (torch.tensor([1, 2, 3]), None, ["1", "2", "3"]),
        (list(torch.tensor([0.1, 2, 3])), None, ["0.1", "2.0", "3.0"]),
        (torch.arange(6).reshape(3, 2), ("a", "b\n"), ["a\tb\\n", "0\t1", "2\t3", "4\t5"]),
        (["one", "two", ""], ["name"], ["one", "two", "''"]),
    ],
)
def test_one_plain_label_a_point(either, tmp_path, labels, header, lines):
    either.add_embedding(np.eye(3), labels, metadata_header=header)
    assert (tmp_path / listed(tmp_path)[0].metadata_path).read_text().split("\n") == [*lines, ""]


def test_tall_numpy_label_images(either, tmp_path):
    images = np.arange(24, dtype=np.uint8).reshape(4, 1, 3, 2)
    either.add_embedding(np.eye(4), label_img=images)
    [info] = listed(tmp_path)
    assert info.sprite.single_image_dim == [2, 3]
    sprite = decoded((tmp_path / info.sprite.image_path).read_bytes())
    np.testing.assert_array_equal(sprite[3:, 2:, 0], images[3, 0])


@pytest.mark.filterwarnings("ignore:.*has replaced an earlier one")
def test_a_resumed_run_keeps_its_embeddings(kind, tmp_path):
    for steps in ([1, 2], [2, 3]):
        with kind(tmp_path) as writer:
            for step in steps:
                writer.add_embedding(np.eye(2), global_step=step, tag='"é"')
    assert [info.tensor_name for info in listed(tmp_path)] == [f'"é":0000{n}' for n in (1, 2, 3)]


def test_an_unreadable_projector_config_is_set_aside(either, tmp_path):
    (tmp_path / "projector_config.pbtxt").write_text("embeddings {")
    with pytest.warns(TallyboardWarning, match="set aside"):
        either.add_embedding(np.eye(2))
    assert len(listed(tmp_path)) == 1
    assert (tmp_path / "projector_config.pbtxt.unreadable").read_text() == "embeddings {"


def test_embeddings_from_threads_and_with_odd_tags(either, tmp_path):
    tags = ["..", ".", "", "../../out", "a.tfevents", "nul\0", "%2e", "plain"]
    threads = [
        threading.Thread(target=either.add_embedding, args=(np.full((1, 1), n),), kwargs={"tag": t})
        for n, t in enumerate(tags)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    stored = {info.tensor_name: tmp_path / info.tensor_path for info in listed(tmp_path)}
    assert [int(stored[f"{tag}:00000"].read_text()) for tag in tags] == list(range(len(tags)))
    assert all(path.resolve().is_relative_to(tmp_path / "00000") for path in stored.values())
    assert list(tmp_path.rglob("*tfevents*")) == event_files(tmp_path)


def test_embeddings_and_hparams_reach_a_remote_directory(kind, tmp_path):
    url = f"memory://{tmp_path.name}"
    for step in (1, 2):
        with kind(url) as writer:
            writer.add_embedding(np.eye(2), global_step=step)
            add_hparams(writer, {"a": 1}, {"m": step}, f"trial{step}")
    fsspec.filesystem("memory").get(f"{url}/", str(tmp_path), recursive=True)
    assert [(tmp_path / info.tensor_path).exists() for info in listed(tmp_path)] == [True, True]
    assert [read_scalars(tmp_path / f"trial{n}", "m") for n in (1, 2)] == [[(0, 1)], [(0, 2)]]


def add_hparams(writer, hparams, metrics, name):
    keyword = "run_name" if isinstance(writer, SummaryWriter) else "name"
    writer.add_hparams(hparams, metrics, **{keyword: name})


def hparams_data(directory):
    contents = [value.metadata.plugin_data.content for _, value in read_values(directory)]
    experiment, start = map(HParamsPluginData.FromString, contents[:2])
    return experiment.experiment, start.session_start_info.hparams


def test_hparams_are_unwrapped_or_text(either, tmp_path):
    given = [[32, 64], np.int64(3), torch.tensor(3.0), np.float32(0.5), torch.ones(2), np.str_("a")]
    given += [torch.nn.ReLU, torch.float16, {"a": 1}, 1j]
    add_hparams(either, {str(n): value for n, value in enumerate(given)}, {"a b": 1}, "sub")
    experiment, values = hparams_data(tmp_path / "sub")
    found = [values[str(n)].ListFields()[0][1] for n in range(len(given))]
    assert found == [
        "[32, 64]",
        3,
        3,
        0.5,
        "[1. 1.]",
        "a",
        "ReLU",
        "torch.float16",
        "{'a': 1}",
        "1j",
    ]
    [metric] = experiment.metric_infos
    assert read_scalars(tmp_path / "sub", metric.name.tag) == [(0, 1.0)]


@pytest.mark.parametrize("domains", [[1], {"b": [1]}, {"a": (1,)}, {"a": ["1"]}], ids=str)
def test_bad_domains(writer, tmp_path, domains):
    with pytest.raises(TypeError, match="domain"):
        writer.add_hparams({"a": 1}, {}, domains)
    assert run_directories(tmp_path) == ["."]


def test_hparams_in_the_run_itself_use_its_file(kind, tmp_path):
    with kind(tmp_path / "run") as writer:
        for name in (".", "./", "../run", str(tmp_path / "run")):
            add_hparams(writer, {"a": 1}, {"m": 1}, name)
        add_hparams(writer, {"a": 1}, {}, "../out")
    assert run_directories(tmp_path) == ["run", "run/%2e%2e/out"]
    assert len(event_files(tmp_path / "run")) == 1
    assert len(read_scalars(tmp_path / "run", "m")) == 4


def test_a_sweep_keeps_nothing_and_purges_nothing(kind, tmp_path):
    with kind(tmp_path, purge_step=5) as writer:
        writer.add_hparams({"lr": 0}, {"loss": 0})
        descriptors = psutil.Process().num_fds()
        tracemalloc.start()
        try:
            for trial in range(500):
                writer.add_hparams({"lr": trial}, {"loss": trial})
            kept, _ = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
        assert psutil.Process().num_fds() <= descriptors
    assert kept < 50_000
    _, *trials = run_directories(tmp_path)
    assert len(trials) == 501
    assert not any(event.HasField("session_log") for event in read_events(tmp_path / trials[0]))


def operations(directory):
    [graph] = [event.graph_def for event in read_events(directory) if event.graph_def]
    return sorted(node.op for node in GraphDef.FromString(graph).node if "aten::" in node.op)


class Relu(torch.nn.Module):
    """Unlike torch's own layers, it is compiled when it stands alone."""

    def forward(self, x):
        return x.relu()


def network():
    return torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.Dropout(), Relu())


OPERATIONS = ["aten::dropout", "aten::linear", "aten::relu"]


def test_a_graph_leaves_hooks_and_modes_as_they_were(either, tmp_path):
    model, seen = network(), []
    model[1].eval()
    model[0].register_full_backward_hook(lambda *_: seen.append("backward"))
    model[0].register_full_backward_pre_hook(lambda *_: seen.append("before"))
    model[2].register_forward_hook(lambda *_: seen.append("forward"))
    with pytest.raises(RuntimeError):
        either.add_graph(model, torch.ones(1, 4))
    either.add_graph(model, torch.ones(1, 3))
    assert operations(tmp_path) == OPERATIONS
    assert [module.training for module in model.modules()] == [True, True, False, True]
    model(torch.ones(1, 3, requires_grad=True)).sum().backward()
    assert seen == ["forward", "forward", "before", "backward"]


def test_a_graph_of_a_model_whose_hook_logs(writer, tmp_path):
    model = network()
    model[0].register_forward_hook(lambda _, __, output: writer.add_histogram("h", output))
    writer.add_graph(model, torch.ones(1, 3))
    assert set(operations(tmp_path)) >= set(OPERATIONS)
    assert only_value(tmp_path).histo.num == 2


@pytest.mark.parametrize("way", ["whole", "child", "in place", "forward", "decorator", "script"])
def test_a_graph_of_a_compiled_model(writer, tmp_path, way):
    compilations = []

    def backend(graph, inputs):
        compilations.append(graph)
        return graph

    class Decorated(torch.nn.Module):
        @torch.compile(backend=backend)
        def forward(self, x):
            return x.relu()

    torch.compiler.reset()
    model = network()
    if way == "whole":
        model = torch.compile(model, backend=backend)
    elif way == "child":
        model[2] = torch.compile(model[2], backend=backend)
    elif way == "in place":
        model[2].compile(backend=backend)
    elif way == "forward":
        model[2].forward = torch.compile(model[2].forward, backend=backend)
    elif way == "decorator":
        model[2] = Decorated()
    else:
        model = torch.jit._script.script(model)
    writer.add_graph(model, torch.ones(1, 3))
    assert (operations(tmp_path), compilations) == (OPERATIONS, [])
    model(torch.ones(1, 3))
    assert bool(compilations) == (way != "script")


def test_plain_images_import_nothing_heavy_and_media_needs_no_extras(tmp_path):
    code = """if True:
        import sys, numpy
        from tallyboard import SummaryWriter, tensorboardx
        sys.modules.update(moviepy=None, soundfile=None)
        writers = SummaryWriter(sys.argv[1]), tensorboardx.SummaryWriter(sys.argv[2])
        for writer in writers:
            writer.add_image("i", numpy.ones((3, 2, 2)))
            writer.add_images("i", numpy.ones((2, 3, 2, 2)))
        writer.add_scalar("x", 1, display_name="Name")
        print(*{"torch", "tensorboard", "google.protobuf", "PIL"} & set(sys.modules))
        for writer in writers:
            writer.add_video("v", numpy.ones((1, 2, 3, 2, 2)))
            writer.add_audio("a", numpy.ones((5, 2)))
        print(*{"torch", "tensorboardX"} & set(sys.modules))
    """
    directories = [tmp_path / "torch", tmp_path / "x"]
    assert subprocess.check_output([sys.executable, "-c", code, *directories]).strip() == b""
    assert [len(read_values(directory)) for directory in directories] == [4, 5]


def test_tensorboard_serves_every_dashboard(tmp_path):
    for name, kind in [("torch", SummaryWriter), ("x", tensorboardx.SummaryWriter)]:
        with kind(tmp_path / name) as writer:
            writer.add_image("image", np.ones((3, 2, 2)))
            writer.add_video("video", np.ones((1, 2, 3, 2, 2)))
            writer.add_audio("audio", np.zeros((9, 2)))
            writer.add_pr_curve("curve", [0, 1], [0.2, 0.9])
            writer.add_mesh("mesh", np.ones((1, 3, 3)))
            writer.add_embedding(np.eye(3), ["a\nb", "", "c"])
            writer.add_graph(network(), torch.ones(1, 3))
    tags = {"images": {"image", "video"}, "audio": {"audio"}, "pr_curves": {"curve"}}
    with tensorboard(tmp_path, load_fast=False) as server:
        assert len(wait_for(lambda: server.get("plugin/graphs/info"), lambda r: len(r) == 2)) == 2
        for run in ("torch", "x"):
            for plugin, expected in tags.items():
                assert set(server.get(f"plugin/{plugin}/tags")[run]) == expected
            assert len(server.get("plugin/mesh/meshes", run=run, tag="mesh")) == 1
            [embedding] = server.get("plugin/projector/info", run=run)["embeddings"]
            assert embedding["tensorShape"] == [3, 3]
