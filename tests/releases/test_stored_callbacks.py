"""Callbacks that were pickled with a release load, and log a fit. store_callbacks.py made them."""

import pickle
from pathlib import Path

import pytest

from support.events import read_values
from support.pinned import fits
from support.releases import ROOT, relocated

FOLDERS = sorted(Path(__file__).parent.glob("format-*/callbacks"))
TRAINERS = [
    pytest.param("lightning", marks=pytest.mark.frameworks),
    pytest.param("transformers", marks=pytest.mark.frameworks),
    pytest.param("composer", marks=pytest.mark.older_torch),
    pytest.param("fastai", marks=pytest.mark.older_torch),
]


@pytest.mark.parametrize("state", ["fresh", "used"])
@pytest.mark.parametrize("trainer", TRAINERS)
@pytest.mark.parametrize("folder", FOLDERS, ids=lambda path: path.parent.name)
def test_a_callback_logs_a_fit_with_its_options(tmp_path, folder, trainer, state):
    pickled = (folder / f"{trainer}-{state}.pickle").read_bytes()
    callback = pickle.loads(relocated(pickled, ROOT, str(tmp_path)))
    assert type(callback).__module__ == f"tallyboard.integrations.{trainer}"
    with pytest.raises(RuntimeError, match="only while its trainer runs"):
        _ = callback.monitor
    getattr(fits, trainer)(pickle.loads(pickle.dumps(callback)), tmp_path / "trainer")

    [run] = tmp_path.rglob("train")
    assert (run == tmp_path / "given" / "train") == (state == "fresh")
    values = read_values(run)
    losses = [step for step, value in values if value.tag == "loss"]
    histograms = {step for step, value in values if value.tag.startswith("gradients/")}
    # In fastai, the steps go on from fit to fit.
    goes_on = (trainer, state) == ("fastai", "used")
    assert (losses, histograms) == (([4, 5, 6], {4, 6}) if goes_on else ([1, 2, 3], {1, 2}))
