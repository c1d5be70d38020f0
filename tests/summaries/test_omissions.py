"""What a writer leaves out, it says once, with the count."""

import math

import numpy as np
import pytest
from matplotlib.figure import Figure

from tallyboard import SummaryWriter, TallyboardWarning, tensorboardx
from tallyboard._summaries import projector_config

from support.events import read_values

BOXES = np.array([[0, 0, 2, 2], [0, math.nan, 2, 2]])
OMISSIONS = {
    r"None were left out, 2 of 3: 'a', 'c'; .* 'None'": (
        lambda writer: writer.add_hparams({"a": None, "b": 1, "c": None}, {})
    ),
    "1 of 2 boxes were left out": (
        lambda writer: writer.add_image_with_boxes("t", np.zeros((3, 4, 4)), BOXES)
    ),
    "imaginary parts": lambda writer: writer.add_image("t", np.zeros((3, 4, 4), complex)),
    "2 samples outside": lambda writer: writer.add_audio("t", np.array([0, 2, math.nan, 0.5])),
    "'default:00000' has replaced an earlier one": lambda writer: writer.add_embedding(np.eye(2)),
}


@pytest.mark.parametrize("flavour", [SummaryWriter, tensorboardx.SummaryWriter])
@pytest.mark.parametrize("message", OMISSIONS)
def test_an_omission_has_one_warning(tmp_path, flavour, message):
    with flavour(tmp_path) as writer, pytest.warns(TallyboardWarning, match=message) as caught:
        [OMISSIONS[message](writer) for _ in range(3)]
    assert len(caught) == 1


def test_an_embedding_that_meets_the_lock_has_replaced_nothing(writer, tmp_path, monkeypatch):
    monkeypatch.setattr(projector_config, "is_locked", lambda folder: True)
    for step in range(2):
        writer.add_embedding(np.eye(2), global_step=step)
    assert (tmp_path / "projector_config.pbtxt").read_text().count("tensor_name") == 2
    with SummaryWriter(tmp_path) as resumed, pytest.warns(TallyboardWarning, match="replaced"):
        resumed.add_embedding(np.eye(2), global_step=1)


def test_a_part_of_a_figure_stands_for_the_whole(writer, tmp_path):
    figure = Figure((0.8, 0.4))
    part = figure.subfigures(1, 2)[0]
    axes = part.subplots(1, 2)
    axes[0].plot([0, 1])
    for drawing in (figure, axes[0], axes, part, [axes[1]]):
        writer.add_figure("t", drawing)
    images = [value.image.encoded_image_string for _, value in read_values(tmp_path)]
    assert images == images[:1] * 5


@pytest.mark.parametrize("drawing", [None, np.ones(2), np.array([Figure(), Figure()])])
def test_what_is_not_one_figure_is_refused(writer, drawing):
    with pytest.raises(AttributeError, match=r"^'t': a matplotlib figure or Axes is expected"):
        writer.add_figure("t", drawing)
