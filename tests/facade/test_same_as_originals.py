"""Every method, in both flavours: the same call gives the same decoded records."""

import itertools
import json
from functools import partial
from operator import methodcaller

import numpy as np
import onnx
import pytest
import torch
from matplotlib.figure import Figure

from support.originals import (
    BOTH,
    TORCH,
    X,
    assert_same_error,
    assert_same_records,
    name_of,
)

TAG = "/a b/é:1"


def uniform(*shape):
    return np.random.default_rng(0).random(shape)


@pytest.fixture(params=BOTH, ids=name_of)
def flavour(request):
    return request.param


@pytest.fixture
def compare(flavour, tmp_path):
    return partial(assert_same_records, flavour, tmp_path)


def only(flavour):
    return pytest.mark.parametrize("flavour", [flavour], ids=name_of)


ORDERS = ["".join(o) for axes in ("HW", "HWC", "NHWC") for o in itertools.permutations(axes)]


@pytest.mark.parametrize("channels", [1, 3])
def test_every_dataformats(compare, channels):
    sizes = {"N": 11, "H": 5, "W": 7, "C": channels, "D": channels}

    def log(writer):
        for step, order in enumerate([*ORDERS, "chw", "HWD"]):
            values = uniform(*(sizes[axis] for axis in order.upper()))
            writer.add_image(TAG, values.astype("f4"), step, 5.0, order)
            writer.add_images(TAG, (values * 256).astype("u1"), step, dataformats=order)

    compare(log)


def test_image_types(compare):
    # Exact levels are where a different precision would show.
    levels = np.concatenate([np.arange(256) / 255, uniform(512)]).reshape(3, 16, 16)
    unaligned = np.zeros(levels.size * 4 + 1, "u1")[1:].view("f4").reshape(levels.shape)
    unaligned[:] = levels
    images = [
        *(levels.astype(dtype) for dtype in ["f2", "f4", "f8", ">f4"]),
        *((levels > 0.5).astype(dtype) for dtype in ["?", "i1", "i8"]),
        *(torch.tensor(levels).to(dtype) for dtype in [torch.half, torch.float, torch.double]),
        torch.nn.Parameter(torch.tensor(levels)),
        unaligned,
    ]
    compare(lambda writer: [writer.add_image("x", image) for image in images])


@pytest.mark.parametrize("dtype", ["u1", "f4"])
def test_image_layouts(compare, kernel, dtype):
    whole = (uniform(4, 6, 2100) * (256 if dtype == "u1" else 1)).astype(dtype)
    interleaved = whole.transpose(1, 2, 0).copy().transpose(2, 0, 1)
    images = [
        source[index]
        for source in (whole, interleaved)
        for index in [np.s_[:], np.s_[:2], np.s_[:3], np.s_[2::-1], np.s_[::-1, ::-2, ::-1]]
    ]
    images += [whole[:3, :1, :1], whole[:1, :, ::3], np.broadcast_to(whole[0, :, :1], (3, 6, 9))]
    compare(lambda writer: [writer.add_image("x", image) for image in images])


@pytest.mark.parametrize("labels", [None, ["cat", "", "a big dog"]], ids=bool)
@pytest.mark.parametrize("rescale", [1, 0.7, 2])
def test_boxes(compare, labels, rescale):
    boxes = torch.tensor([[4, 20, 40, 50.5], [0, 0, 9, 9], [-5.25, 30, 90, 62]])

    def log(writer):
        for image in (uniform(3, 64, 80), uniform(1, 64, 80), uniform(4, 64, 80)):
            writer.add_image_with_boxes(TAG, image, boxes, 2, rescale=rescale, labels=labels)
        writer.add_image_with_boxes("one", uniform(3, 64, 80), boxes[:1].long(), labels="cat")
        writer.add_image_with_boxes("none", uniform(9, 9), np.empty((0, 4)), dataformats="HW")

    compare(log)


def test_figures(compare):
    def figure(slope):
        result = Figure(figsize=(1.5, 1))
        result.subplots().plot([0, slope])
        return result

    def log(writer):
        writer.add_figure(TAG, figure(1), 3, walltime=2.0)
        writer.add_figure("list", [figure(1), figure(-1)])

    compare(log)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_audio(compare, flavour, dtype):
    sound = np.concatenate([uniform(4996) * 2 - 1, [-1, 0, 1, -1e-12]]).astype(dtype)
    other_shape = (1, -1) if flavour is TORCH else (-1, 2)

    def log(writer):
        writer.add_audio(TAG, sound, 1)
        writer.add_audio("x", torch.tensor(sound).reshape(other_shape), 2, 8000, 3.0)

    compare(log)


@pytest.mark.parametrize("num_thresholds", [1, 2, 10, 127, 500])
@pytest.mark.parametrize("weights", [None, 2.5, uniform(302)], ids=type)
def test_pr_curve(compare, num_thresholds, weights):
    scores = np.concatenate([uniform(300), [0, 1]])
    labels = scores + scores[::-1] > 1

    def log(writer):
        writer.add_pr_curve(TAG, labels, scores, 1, num_thresholds, weights)
        as_tensors = torch.tensor(labels).long(), torch.tensor(scores).float()
        writer.add_pr_curve("x", *as_tensors, 2, num_thresholds, weights, 3.0)

    compare(log)


def test_pr_curve_raw(compare):
    rows = [[5, 3, 0], (4, 1, 0), np.array([0, 3, 4]), torch.tensor([0, 2, 5]), *uniform(2, 3)]
    compare(lambda writer: writer.add_pr_curve_raw(TAG, *rows, 4, 3))


def test_mesh(compare):
    vertices, faces = torch.tensor(uniform(2, 4, 3)), np.array([[[0, 1, 2]]] * 2)
    colors = (vertices * 255).byte()

    def log(writer):
        writer.add_mesh(TAG, vertices)
        writer.add_mesh("x", vertices, colors, faces, {"b": 1, "a": {"c": "d"}}, 3, 2.0)
        writer.add_mesh("y", vertices.tolist(), faces=faces)

    compare(log)


def test_custom_scalars(compare):
    def log(writer):
        charts = {"one": ["Multiline", ["a", "b.*"]], "two": ("Margin", ("v", "lo", "hi"))}
        writer.add_custom_scalars({"first": charts, "second": {"none": ["Multiline", []]}})
        writer.add_custom_scalars({})
        writer.add_custom_scalars_multilinechart(["a", "b"])
        writer.add_custom_scalars_marginchart(["a", "b", "c"], "category", "title")

    compare(log)


@pytest.mark.filterwarnings("ignore:.*that are None")
def test_hparams(compare, flavour):
    settings = {"lr": 0.1, "n": 0, "adam": True, "off": False, "name": "é", "none": None}
    domains = {"lr": [0.1, 1.0], "adam": [True, False], "name": ["é", "b"], "n": []}

    def log(writer):
        if flavour is TORCH:
            writer.add_hparams(settings, {"a b": 1, "c": torch.ones(())}, domains, "one", 3)
            writer.add_hparams({"t": torch.ones(1)}, {}, run_name="two/deep")
        else:
            writer.add_hparams(settings, {"a/b": 1, "c": torch.ones(())}, "one", 3)
            writer.add_hparams({"f": torch.nn.ReLU}, {}, name="two/deep")

    compare(log)


@pytest.mark.parametrize("labels", ["none", "plain", "table"])
def test_embedding(compare, flavour, labels):
    metadata, header = {
        "none": (None, None),
        "plain": (["é", 1, np.float32(0.1), [1, 2]] * 2, None),
        "table": ([[n, f"row {n}"] for n in range(8)], ["number", "name"]),
    }[labels]
    # tensorboardX leaves the memory below the last row of a sprite as it finds it; eight fill it.
    images = torch.tensor(np.arange(8 * 3 * 16).reshape(8, 3, 4, 4) % 256 / 255).float()

    def log(writer):
        writer.add_embedding(uniform(8, 3), metadata, images, 7, "a/b%", header)
        writer.add_embedding(torch.tensor(uniform(8, 2)).float(), label_img=images[:, :1])
        writer.add_embedding(np.eye(2, dtype=int), tag="whole")
        if flavour is TORCH:
            writer.add_embedding(np.eye(2), label_img=images[:2, :, :3], tag="wide")

    compare(log)


class Branches(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.Dropout())

    def forward(self, x, y):
        return {"sum": self.layers(x) + y}


def test_graph(compare):
    model, inputs = Branches(), (torch.ones(1, 3), torch.ones(2))
    model.layers.register_forward_hook(lambda module, args, output: output.tanh())
    compare(lambda writer: writer.add_graph(model, inputs, use_strict_trace=False))


def test_onnx_graph(compare, tmp_path):
    make = onnx.helper
    x = make.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["batch", 3])
    y = make.make_tensor_value_info("y", onnx.TensorProto.FLOAT, [])
    nodes = [
        make.make_node("Transpose", ["x"], ["t"], perm=[1, 0]),
        make.make_node("Gemm", ["x", "t"], ["y"], alpha=0.5, transB=0),
    ]
    onnx.save(make.make_model(make.make_graph(nodes, "g", [x], [y])), tmp_path / "model.onnx")
    compare(lambda writer: writer.add_onnx_graph(str(tmp_path / "model.onnx")))


@only(TORCH)
def test_tensor(compare):
    names = [
        "bool",
        "int8",
        "int16",
        "int32",
        "int64",
        "float32",
        "float64",
        "complex64",
        "complex128",
    ]
    tensors = [torch.tensor(uniform(2, 3) * 9).to(getattr(torch, name)).T for name in names]
    tensors += [torch.tensor(1.5), torch.ones(0, 2), torch.tensor([1 + 2j, 3j])[::2]]
    compare(lambda writer: [writer.add_tensor(TAG, tensor, 1, 2.0) for tensor in tensors])


@only(X)
def test_openvino_graph(compare, tmp_path):
    layers = "".join(f'<layer id="{n}" name="layer{n}"/>' for n in range(3))
    edges = "".join(f'<edge from-layer="{n}" to-layer="2"/>' for n in range(2))
    (tmp_path / "net.xml").write_text(f"<net><layers>{layers}</layers><edges>{edges}</edges></net>")
    compare(lambda writer: writer.add_openvino_graph(tmp_path / "net.xml"))


@only(X)
@pytest.mark.parametrize("tag", [TAG, "//損失/🙂", "a-b_c.d", "", None, "\ud800"], ids=ascii)
def test_tag_cleaning(compare, tag):
    def log(writer):
        writer.add_scalar(tag, 1.0)
        writer.add_histogram(tag, [1, 2, 3], bins=2)
        writer.add_image(tag, uniform(3, 2, 2))

    compare(log)


@only(X)
def test_scalars_histograms_and_text(compare):
    def log(writer):
        for step, value in enumerate([0.0, 3, True, [2.5], np.ones((1, 1)), torch.tensor(4)]):
            writer.add_scalar("x", value, step, 7.0)
        writer.add_scalar("y", 1.0, 1, None, "Name", "What it is")
        writer.add_scalar("y", 1.0, summary_description="Only this")
        writer.add_scalars("m n/o", {"a": 1, "b/c": [2]}, 3)
        writer.add_histogram("h", uniform(500), 2, max_bins=100)
        writer.add_histogram_raw(TAG, 0, 2, 3, 4, 5, [1, 2], [1, 2], 3)
        writer.add_text(TAG, "text", 4)

    compare(log)


@only(X)
def test_lists_and_rgba_batches(compare):
    def log(writer):
        writer.add_images("x", list(uniform(9, 3, 4, 5)), dataformats="CHW")
        writer.add_images("x", list(torch.tensor(uniform(2, 4, 5, 1))), dataformats="HWC")
        writer.add_images("x", uniform(9, 4, 4, 5))
        writer.add_image("x", uniform(3, 2, 2).tolist())

    compare(log)


@only(X)
def test_use_metadata(compare):
    def log(writer):
        with writer.use_metadata(global_step=7, walltime=1000.0) as same:
            same.add_scalar("default", 1.0)
            writer.add_scalar("given", 1.0, 0, 5000.0)
            writer.add_histogram("h", [1])
            writer.add_histogram_raw("r", 0, 2, 3, 4, 5, [1], [1])
            writer.add_text("t", "text")
            writer.add_image("i", uniform(3, 2, 2))
            writer.add_custom_scalars({})
            writer.add_scalars("m", {"a": 1})
            writer.add_hparams({"a": 1}, {"b": 2}, "sub")
            writer.add_embedding(np.eye(2))
        writer.add_scalar("after", 1.0)

    compare(log)


@only(X)
def test_export_scalars_to_json(compare, tmp_path):
    exports = []

    def log(writer):
        writer.add_scalar("not kept", 1.0)
        for step in (None, 1):
            writer.add_scalars("m n", {"a": 0.1, "b": torch.tensor(2)}, step, 5.0)
        writer.export_scalars_to_json(tmp_path / "points.json")
        exports.append(
            json.loads((tmp_path / "points.json").read_text().replace(writer.logdir, ""))
        )
        assert writer.scalar_dict == {}

    compare(log)
    assert exports[0] == exports[1] != {}


IMAGE, POINTS = uniform(3, 4, 4), uniform(4, 2)
BAD_CALLS = [
    ("add_scalar", {"scalar_value": value}) for value in [None, (1,), [1, 2], np.ones(2), 1j, "a"]
] + [
    ("add_histogram", {"values": np.ones(0)}),
    *(("add_image", {"img_tensor": v}) for v in [None, IMAGE[0], uniform(5, 4, 4), IMAGE[:, :0]]),
    *(("add_image", {"img_tensor": IMAGE, "dataformats": f}) for f in ["CCW", "XYZ", "NCHW"]),
    ("add_image", {"img_tensor": IMAGE, "global_step": "a"}),
    *(("add_images", {"img_tensor": v}) for v in [IMAGE, uniform(2, 2, 4, 4), uniform(0, 3, 4, 4)]),
    ("add_image_with_boxes", {"img_tensor": IMAGE, "box_tensor": np.ones(4)}),
    ("add_image_with_boxes", {"img_tensor": IMAGE, "box_tensor": None}),
    ("add_image_with_boxes", {"img_tensor": IMAGE, "box_tensor": np.ones((1, 4)), "rescale": 0}),
    *(("add_figure", {"figure": v}) for v in [None, []]),
    *(("add_video", {"vid_tensor": v}) for v in [None, uniform(2, 3, 4, 4)]),
    *(
        ("add_audio", {"snd_tensor": v})
        for v in [None, uniform(3, 9), uniform(2, 2, 2), np.ones(0)]
    ),
    ("add_embedding", {"mat": IMAGE}),
    ("add_embedding", {"mat": POINTS, "metadata": [1]}),
    ("add_embedding", {"mat": POINTS, "metadata": [[1, 2]] * 4, "metadata_header": ["a"]}),
    ("add_embedding", {"mat": POINTS, "label_img": torch.ones(3, 3, 2, 2)}),
    ("add_pr_curve", {"labels": np.ones(2), "predictions": np.ones(3)}),
    ("add_pr_curve", {"labels": np.ones(2), "predictions": np.ones(2), "num_thresholds": 0}),
    ("add_mesh", {"vertices": uniform(4, 3)}),
    ("add_mesh", {"vertices": IMAGE, "config_dict": {"a": object()}}),
]


@pytest.mark.parametrize(("method", "arguments"), BAD_CALLS, ids=lambda x: str(x)[:24])
def test_bad_input_raises_the_same_type_and_names_the_tag(flavour, tmp_path, method, arguments):
    assert_same_error(flavour, tmp_path, methodcaller(method, tag="my_tag", **arguments), "my_tag")


@pytest.mark.parametrize(
    ("method", "arguments"),
    [
        ("add_hparams", ([], {})),
        ("add_hparams", ({1: 1}, {})),
        ("add_hparams", ({"a": 1}, {"good": 1, "bad": None})),
        ("add_custom_scalars_marginchart", (["a", "b"],)),
        ("add_custom_scalars", ({"a": {"b": ["Multiline", [1]]}},)),
        ("add_custom_scalars", (None,)),
        ("add_graph", (torch.nn.Linear(3, 2), torch.ones(4))),
        ("add_onnx_graph", ("no such file.onnx",)),
    ],
    ids=lambda x: str(x)[:24],
)
def test_bad_input_without_a_tag(flavour, tmp_path, method, arguments):
    assert_same_error(flavour, tmp_path, methodcaller(method, *arguments))
