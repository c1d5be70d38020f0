"""Runs `watch`, `diagnose`, `diff` and `report` of an installed tallyboard, as a user would.

That needs torch and plotly. With `--without-extras`, it checks what works without them.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import tallyboard

TRAINING = """
import sys, torch

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(6):
    if step == 3 and "--broken" in sys.argv:
        model[2].bias.data.fill_(float("nan"))
    optimizer.zero_grad()
    model(torch.randn(16, 4)).square().mean().backward()
    optimizer.step()
"""


def run(arguments: str, status: int = 0) -> str:
    """What the command prints."""
    command = [Path(sys.executable).with_name("tallyboard"), *arguments.split()]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == status, done
    return done.stdout + done.stderr


def check_without_extras() -> None:
    """Only the report needs more than the wheel's own dependencies."""
    with tallyboard.SummaryWriter("lost") as writer:
        writer.add_scalar("loss", 1, 0)
        writer.add_scalar("loss", float("nan"), 1)
    assert "divergence" in run("diagnose lost", status=1)
    assert "identical" in run("diff lost lost").lower()
    assert "tallyboard[report]" in run("report lost report.html", status=1)


def check_all() -> None:
    """Two runs are watched, and then examined."""
    Path("train.py").write_text(TRAINING)
    run("watch --fingerprint-interval 1 --log-dir runs/good train.py")
    run("watch --fingerprint-interval 1 --log-dir runs/bad train.py --broken")
    run("diagnose runs/good")
    assert "divergence" in run("diagnose runs/bad", status=1)
    assert "different" in run("diff runs/good runs/bad --html diff.html", status=1).lower()
    run("report runs report.html")
    for page in ("diff.html", "report.html"):
        text = Path(page).read_text("utf-8")
        assert all(part in text for part in ("plotly.js", "report/main.js", '"divergence"'))


assert Path(tallyboard.__file__).is_relative_to(sys.prefix), "this is not the installed copy"
with tempfile.TemporaryDirectory() as directory:
    os.chdir(directory)
    check_without_extras() if "--without-extras" in sys.argv else check_all()
