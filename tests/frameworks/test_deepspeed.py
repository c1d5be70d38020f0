"""DeepSpeed on two CPU ranks: each number is that of plain torch, or one warning says why not.

on_deepspeed.py trains, and checks that the Monitor changes no bit of the result.
"""

import pickle
from pathlib import Path

import pytest
import torch

from support.deepspeed_cases import COMPLETE, INCOMPLETE, TRAINER_STAGES
from support.ranks import torchrun
from support.watching import assert_curves, logged, names_below, shown

pytestmark = pytest.mark.deepspeed
OF_PARAMETERS = (
    "gradient",
    "total_gradient",
    "update_ratio",
    "weights/",
    "weight_mean",
    "learning",
)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("deepspeed")
    torchrun(2, Path(__file__).with_name("on_deepspeed.py"), directory)
    return directory


@pytest.fixture(scope="module")
def results(directory):
    return pickle.loads((directory / "results.pickle").read_bytes())


def assert_true(log, figures, tolerance):
    for tag in filter(lambda tag: tag.startswith(OF_PARAMETERS), log):
        for step, found in log[tag].items():
            expected = figures[tag][step]
            if isinstance(expected, torch.Tensor):
                assert found.num == expected.numel(), (tag, step)
                found, expected = found.sum_squares**0.5, expected.norm().item()
            assert found == pytest.approx(expected, rel=tolerance, abs=tolerance / 1000), (
                tag,
                step,
            )


@pytest.mark.parametrize("name", COMPLETE)
def test_every_number_is_true(directory, results, name):
    case, (figures, messages) = COMPLETE[name], results[name]
    log = logged(directory / name / ("rank1" if "all_ranks" in case.options else ""))
    assert_true(log, figures, 1e-4 if case.dtype is torch.float32 else 0.05)
    left_out = case.options.get("exclude", ["no name"])[0]
    # What was due at a step that DeepSpeed skipped comes with the next.
    steps = [0, 2] if case.spoiled_step is None else [0, 3]
    assert {tag: list(log[tag]) for tag in log if tag.startswith(OF_PARAMETERS)} == {
        tag: steps for tag in figures if left_out not in tag
    }
    assert {"tanh", "frozen", "last"} <= set(names_below(log, "activations"))
    assert not [tag for tag in log if "module." in tag]
    if "flight_recorder" in case.options:
        [message] = messages
        assert "records the layers' outputs, but no gradients" in message
    else:
        assert messages == []


@pytest.mark.parametrize("name", INCOMPLETE)
def test_what_cannot_be_read_has_one_warning(directory, results, name):
    figures, [message] = results[name]
    log = logged(directory / name)
    if not INCOMPLETE[name].has_muon:
        assert_true(log, figures, 1e-4)
    assert not names_below(log, "gradient_norm")
    assert not names_below(log, "update_ratio")
    assert list(log["loss"]) == list(log["activations/last"]) == [0, 2]
    causes = {"one rank has a Monitor": "unless each rank", "Muon": "with Muon"}
    assert "no gradients" in message
    assert causes.get(name, "deepspeed.initialize") in message


@pytest.mark.parametrize("stage", TRAINER_STAGES)
def test_the_trainer_of_transformers(directory, results, stage):
    history, messages = results[name := f"transformers {stage}"]
    # In stage 0, DeepSpeed does not report the norm. All stages compute the same.
    norms = history["grad_norm"] or results["transformers 1"][0]["grad_norm"]
    expected = {
        "loss": history["loss"],
        "batch_size": {1: 16, 2: 8, 3: 16, 4: 8},
        "learning_rate/0": {1: 0.01, 2: 0.0075, 3: 0.005, 4: 0.0025},
        "total_gradient_norm_before_clipping": norms,
        "total_gradient_norm": dict.fromkeys(norms, 0.125),
    }
    assert_curves(shown(directory / name), expected)
    assert_curves(shown(directory / name, "validation"), {"loss": history["eval_loss"]})
    log, unsharded = logged(directory / name), logged(directory / "transformers 0")
    for tag in ("update_ratio", "weight_std", "gradient_norm"):
        tag += "/transformer.wte.weight"
        assert log[tag] == pytest.approx(unsharded[tag], rel=1e-3)
    assert messages == []
