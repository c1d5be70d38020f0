"""wandb, ClearML and MLflow, offline, capture the same from tallyboard as from the originals."""

import json
import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.frameworks

OWN_FILE = """
import numpy as np
for step in range(3):
    writer.add_scalar("loss", 1 / (step + 1), step)
writer.add_histogram("weights", np.arange(9.0), 3)
writer.add_image("picture", np.zeros((3, 4, 4)), 3)
writer.flush()
"""
SUBDIRECTORY = """
for step in range(3):
    writer.add_scalars("pair", {"a": step}, step)
"""
LOG = f"{OWN_FILE}{SUBDIRECTORY}writer.close()\n"


def run(script, home):
    home.mkdir()
    (home / "train.py").write_text(script)
    environment = {**os.environ, "HOME": str(home), "CLEARML_OFFLINE_MODE": "1"}
    environment |= {
        "CLEARML_CACHE_DIR": str(home / "cache"),
        "CLEARML_SUPPRESS_UPDATE_MESSAGE": "1",
        "MLFLOW_ALLOW_FILE_STORE": "true",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "DO_NOT_TRACK": "true",
    }
    result = subprocess.run(
        [sys.executable, "train.py"], cwd=home, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr


def wandb_history(home, module):
    """Two runs, since wandb may take a subdirectory's file for its parent's, and miss the rest."""
    home.mkdir()
    own = history_of_one_run(home / "own", module, OWN_FILE)
    return own | history_of_one_run(home / "subdirectory", module, SUBDIRECTORY)


def history_of_one_run(home, module, calls):
    from wandb.proto.wandb_internal_pb2 import Record

    script = f"""
import wandb
from {module} import SummaryWriter
wandb.init(sync_tensorboard=True, settings=wandb.Settings(x_disable_stats=True))
writer = SummaryWriter("logs")
{calls}
writer.close()
wandb.finish()
"""
    run(script, home)
    [path] = home.glob("wandb/offline-run-*/*.wandb")
    # A LevelDB log, here within its first block: 7 bytes of header, then checksum, length, type.
    data, found = path.read_bytes()[7:], set()
    while data:
        length = int.from_bytes(data[4:6], "little")
        for item in Record.FromString(data[7 : 7 + length]).history.item:
            # wandb's guess at a directory's prefix depends on timing.
            key = (item.key or ".".join(item.nested_key)).rpartition("/")[2]
            if key.startswith(("loss", "pair", "weights", "picture.width")):
                found.add((key, item.value_json))
        data = data[7 + length :]
    return found


def test_wandb(tmp_path):
    ours = wandb_history(tmp_path / "ours", "tallyboard")
    assert ours == wandb_history(tmp_path / "theirs", "torch.utils.tensorboard")
    assert {("loss", "0.5"), ("pair", "2"), ("weights._type", '"histogram"')} <= ours
    assert ("picture.width", "4") in ours


def clearml_reports(home, module, task_first):
    task = 'import clearml; task = clearml.Task.init("p", "t", auto_resource_monitoring=False)'
    writer = f'from {module} import SummaryWriter; writer = SummaryWriter("logs")'
    start = [task, writer] if task_first else [writer, task]
    run("\n".join(["import torch", *start, LOG, "task.close()"]), home)
    [path] = home.rglob("metrics.jsonl")
    reports = [report for line in path.read_text().splitlines() for report in json.loads(line)]
    fields = ["type", "metric", "variant", "iter", "value"]
    return sorted(str([report.get(field) for field in fields]) for report in reports)


def test_clearml_whether_the_task_or_the_writer_comes_first(tmp_path):
    theirs = clearml_reports(tmp_path / "theirs", "torch.utils.tensorboard", True)
    assert len([report for report in theirs if "scalar" in report]) == 6
    assert clearml_reports(tmp_path / "task", "tallyboard", True) == theirs
    assert clearml_reports(tmp_path / "writer", "tallyboard", False) == theirs


def test_mlflow_autolog(tmp_path):
    """One process, since importing MLflow takes longer than all the rest."""
    script = f"""
import json, mlflow, tallyboard
from torch.utils import tensorboard
mlflow.set_tracking_uri({(tmp_path / "store").as_uri()!r})
found = {{}}
for name in ["theirs", "changed import", "installed"]:
    mlflow.pytorch.autolog(disable=True)
    if name == "installed":
        tallyboard.install()
    module = tallyboard if name == "changed import" else tensorboard
    with mlflow.start_run() as run, module.SummaryWriter(name) as writer:
        assert isinstance(writer.file_writer, tallyboard.FileWriter) == (name != "theirs")
        writer.add_scalar("loss", 9.0, 0)
        mlflow.pytorch.autolog(log_every_n_step=1)
        for step in range(1, 4):
            writer.add_scalar("loss", step / 2, step)
        writer.add_scalars("pair", {{"a": 7}}, 5)
        # MLflow sends a scalar when the next summary comes.
        writer.add_text("end", "text")
    read = mlflow.MlflowClient().get_metric_history
    history = [*read(run.info.run_id, "loss"), *read(run.info.run_id, "pair")]
    found[name] = [(metric.key, metric.step, metric.value) for metric in history]
json.dump(found, open("found.json", "w"))
"""
    run(script, tmp_path / "home")
    expected = [["loss", 1, 0.5], ["loss", 2, 1], ["loss", 3, 1.5], ["pair", 5, 7]]
    found = json.loads((tmp_path / "home" / "found.json").read_text())
    assert found == dict.fromkeys(["theirs", "changed import", "installed"], expected)
