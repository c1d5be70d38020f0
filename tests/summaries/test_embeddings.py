"""Embeddings: steps, tables of labels, large sprites, and cost."""

import threading
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import torch
from google.protobuf import text_format
from tensorboard.plugins.projector.projector_config_pb2 import ProjectorConfig

from tallyboard import SummaryWriter, TallyboardWarning
from tallyboard._summaries import embedding

from support.originals import BOTH, assert_same_records, decoded, name_of, other_files
from support.processes import fork, join
from support.server import wait_for


def listed(directory):
    text = (directory / "projector_config.pbtxt").read_text()
    return text_format.Parse(text, ProjectorConfig()).embeddings


@pytest.mark.parametrize("flavour", BOTH, ids=name_of)
def test_steps_that_are_not_whole_numbers(flavour, tmp_path):
    def log(writer):
        for number, step in enumerate([0.25, 0.5, "final", 2.0, -1, "epoch/3"]):
            writer.add_embedding(np.full((1, 1), number), global_step=step)

    assert_same_records(flavour, tmp_path, log)
    assert len(listed(tmp_path / "ours")) == 6


def test_a_step_is_text_and_a_tensor_is_its_number(tmp_path):
    with SummaryWriter(tmp_path / "run") as writer:
        for step in ("../../out", "/root/", torch.tensor([7])):
            writer.add_embedding(np.eye(1), global_step=step)
    assert other_files(tmp_path) == [
        "run/%2e%2e/%2e%2e/out/default/tensors.tsv",
        "run/00007/default/tensors.tsv",
        "run/projector_config.pbtxt",
        "run/root/default/tensors.tsv",
    ]


@pytest.mark.parametrize(
    ("columns", "header", "text"),
    [
        (["n", "x", "word"], None, "n\tx\tword\n1\t0.5\ta\n2\t1.0\tb\\tc\n"),
        (["n", "x"], ["N", "X"], "N\tX\n1\t0.5\n2\t1.0\n"),
        (["n", "n"], None, "n\tn\n1\t1\n2\t2\n"),
        (["n"], None, "1\n2\n"),
    ],
)
def test_a_data_frame_of_labels(writer, tmp_path, columns, header, text):
    frame = pd.DataFrame({"n": [1, 2], "x": [0.5, 1], "word": ["a", "b\tc"]}, index=[9, 8])
    writer.add_embedding(np.eye(2), frame[columns], metadata_header=header)
    assert (tmp_path / listed(tmp_path)[0].metadata_path).read_text() == text


def test_a_sprite_is_shrunk_to_the_projectors_limit(writer, tmp_path):
    levels = (torch.arange(1370) % 251).byte()
    with pytest.warns(TallyboardWarning, match="'default'.*shrunk to 215 by 215.*8192"):
        writer.add_embedding(
            np.ones((1370, 1)), label_img=levels.reshape(-1, 1, 1, 1).expand(-1, 1, 224, 224)
        )
    [info] = listed(tmp_path)
    assert info.sprite.single_image_dim == [215, 215]
    sprite = decoded((tmp_path / info.sprite.image_path).read_bytes())
    assert sprite.shape == (38 * 215, 38 * 215, 3)
    assert sprite[214::215, ::215, 0].ravel()[:1370].tolist() == levels.tolist()


@pytest.mark.parametrize("convert", [np.asarray, torch.tensor])
def test_points_are_streamed(writer, tmp_path, monkeypatch, convert):
    points = np.random.default_rng(0).random((1000, 50), np.float32)
    given = convert(points)
    writer.add_embedding(np.eye(1), tag="imports")
    monkeypatch.setattr(embedding, "_PIECE", 512)
    tracemalloc.start()
    try:
        writer.add_embedding(given)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    path = tmp_path / listed(tmp_path)[1].tensor_path
    assert peak < path.stat().st_size / 5
    np.testing.assert_array_equal(np.loadtxt(path), points)


def test_any_tag_can_be_read_back(writer, tmp_path):
    tags = ["first", 'a "b" \\n\n\t\x001 é\u2028']
    for tag in tags:
        writer.add_embedding(np.eye(1), ["label"], np.ones((1, 3, 2, 4)), tag=tag)
    assert [info.tensor_name for info in listed(tmp_path)] == [f"{tag}:00000" for tag in tags]
    assert (tmp_path / listed(tmp_path)[1].sprite.image_path).exists()


def test_the_config_is_parsed_only_after_someone_else_changed_it(tmp_path, monkeypatch):
    parsed, parse = [], text_format.Parse
    monkeypatch.setattr(text_format, "Parse", lambda *args: parsed.append(1) or parse(*args))
    with SummaryWriter(tmp_path) as writer, SummaryWriter(tmp_path) as other:
        for step in range(30):
            (other if step == 10 else writer).add_embedding(np.eye(1), global_step=step)
    assert len(parsed) == 2
    assert [info.tensor_name for info in listed(tmp_path)] == [f"default:{n:05}" for n in range(30)]


def test_an_append_while_another_process_replaces_the_config(writer, tmp_path):
    writer.add_embedding(np.eye(1), tag="first")
    directory = writer._tb_run.directory
    appending = threading.Thread(target=writer.add_embedding, args=(np.eye(1),))
    with directory.exclusive():
        before = directory.read_file("projector_config.pbtxt")
        appending.start()
        assert wait_for(lambda: directory.read_file("projector_config.pbtxt") != before, seconds=9)
        directory.write_file("projector_config.pbtxt", before)
    appending.join()
    assert [info.tensor_name for info in listed(tmp_path)] == ["first:00000", "default:00000"]


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.filterwarnings("ignore:.*has replaced an earlier one")
def test_two_processes_lose_no_entry(tmp_path):
    def log(tag):
        with SummaryWriter(tmp_path) as writer:
            # Each step twice, so that entries are both appended and replaced.
            for step in range(60):
                writer.add_embedding(np.eye(1), global_step=step // 2, tag=tag)

    for child in [fork(log, tag) for tag in "ab"]:
        join(child)
    assert len({info.tensor_name for info in listed(tmp_path)}) == len(listed(tmp_path)) == 60
