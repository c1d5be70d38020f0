"""`tallyboard watch` runs a program, which keeps its results, output and exit status."""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tallyboard import reader

from support.commands import COMMAND, tallyboard
from support.processes import PATIENCE
from support.watched import curves

TRAINING = """
import sys, torch
def train(steps, wrap=lambda model: model, each_step=lambda step, loss: None):
    torch.manual_seed(0)
    model = wrap(torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        loss = model(torch.randn(8, 4)).square().mean()
        (loss * float("nan" if str(step) in sys.argv else 1)).backward()
        optimizer.step()
        print(loss.item(), flush=True)
        each_step(step, loss)
"""


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    (temporary := tmp_path / "tmp").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TMPDIR", str(temporary))


def watch(*arguments, script=None):
    if script is not None:
        Path("train.py").write_text(script)
    command = [*COMMAND, "watch", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)


def losses_in(output):
    return pytest.approx(dict(enumerate(map(float, output.split()), 1)))


@pytest.mark.parametrize("program", [["train.py"], ["-m", "train"], ["--", "train.py"]])
def test_a_program_without_torch_is_left_alone(program):
    script = "import json, sys; print(json.dumps([sys.argv[1:], [*sys.modules]])); sys.exit(7)"
    own = ["--steps", "1", "-m", "x", "--", "--help", "--log"]
    done = watch("--steps", 3, *program, *own, script=script)
    arguments, modules = json.loads(done.stdout)
    assert (done.returncode, arguments) == (7, own)
    assert not {"torch", "numpy", "tallyboard"} & {*modules}
    assert done.stderr.startswith("tallyboard watch: saw no training")
    assert not os.path.exists("runs")


@pytest.mark.parametrize("program", [["./train.sh"], ["./train.py"], [sys.executable, "train.py"]])
def test_a_path_may_be_that_of_any_program(program):
    Path("train.sh").write_text(f"#!/bin/sh\n'{sys.executable}' train.py\n")
    Path("train.py").write_text("raise SystemExit(7)")
    for name in "train.sh", "train.py":
        Path(name).chmod(0o755)
    done = watch(*program)
    assert done.returncode == 7
    assert done.stderr.startswith("tallyboard watch: saw no training")


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ([], "name a script"),
        (["--steps", "5"], "name a script"),
        (["-m"], "name a script"),
        (["--steps", "0", "train.py"], "'0' is not a whole number above 0"),
        (["--skip", "speed,spike", "train.py"], "did you mean 'spikes'"),
        (["--flight-recorder", "2", "train.py"], "at least 4"),
        (["--log-dir", __file__, "train.py"], "is a file"),
        (["--log-dir", __file__ + "/logs", "train.py"], "is a file"),
    ],
)
def test_a_bad_option_is_refused_before_the_program_starts(arguments, complaint, monkeypatch):
    monkeypatch.setattr(os, "execve", lambda *_: 0)
    status, _, errors = tallyboard("watch", *arguments)
    assert status == 2
    assert complaint in errors


def test_every_flag_reaches_the_program(monkeypatch):
    started = []
    monkeypatch.setattr(os, "execve", lambda *given: started.append(given[2]) or 0)
    numbers = ["summary_interval", "distribution_interval", "fingerprint_interval"]
    options = dict.fromkeys([*numbers, "image_interval", "flight_recorder"], 5)
    flags = [f"--{name.replace('_', '-')}=5" for name in options]
    for name in "activation_gradients", "inside_compiled", "all_ranks":
        options[name] = True
        flags.append(f"--{name.replace('_', '-')}")
    options |= {"include": ["a*"], "exclude": ["b"], "skip": ["speed"], "on_divergence": "raise"}
    flags += ["--include=a*", "--exclude=b", "--skip=speed", "--on-divergence=raise"]
    assert tallyboard("watch", *flags, "train.py") == (0, "", "")
    assert json.loads(started[0]["TALLYBOARD_WATCH"])["options"] == options


def test_steps_end_the_program_and_the_findings_come_last():
    script = f"{TRAINING}\ntry:\n    train(100)\nfinally:\n    print('cleaned up', file=sys.stderr)"
    done = watch("--steps", 5, "--fingerprint-interval", 1, "train.py", 5, script=script)
    assert done.returncode == 0
    assert len(done.stdout.split()) == 5
    [directory] = Path("runs").iterdir()
    assert "_train_" in directory.name
    assert [*curves(directory)["loss"]] == [1, 2, 3, 4, 5]
    assert [*reader.findings(directory)["check"]] == ["divergence"]
    summary = done.stderr.partition("cleaned up\n")[2].splitlines()
    assert summary[0].startswith("tallyboard watch: stopped after 5 steps: 1 warning")
    assert "warning at step 5 [divergence]" in summary[1]
    assert summary[-1] == f"To see the run: tensorboard --logdir {directory}"
    assert not [*Path("tmp").glob("tallyboard*")]


@pytest.mark.slow
def test_an_exception_is_the_programs_own_and_a_second_run_replaces_the_first():
    done = watch("--log-dir", "logs", "train.py", script=f"{TRAINING}\ntrain(9)\n1 / 0")
    assert done.returncode == 1
    assert "ZeroDivisionError: division by zero\ntallyboard watch: 9 steps" in done.stderr
    done = watch("--log-dir", "logs", "train.py", script=f"{TRAINING}\ntrain(3)")
    assert "will replace the one in logs" in done.stderr
    with pytest.warns(UserWarning, match="superseded"):
        assert curves(Path("logs"))["loss"] == losses_in(done.stdout)


@pytest.mark.slow
def test_ctrl_c_ends_the_program_and_leaves_a_summary():
    waiting = "train(9, each_step=lambda step, _: step == 3 and input())"
    Path("train.py").write_text(f"{TRAINING}\n{waiting}")
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([*COMMAND, "watch", "train.py"], text=True, **pipes) as process:
        for _ in range(3):
            process.stdout.readline()
        process.send_signal(signal.SIGINT)
        _, errors = process.communicate(timeout=PATIENCE)
    assert process.returncode == -signal.SIGINT
    assert "KeyboardInterrupt\ntallyboard watch: 3 steps: no warnings" in errors


@pytest.mark.slow
def test_the_programs_own_monitor_does_the_work():
    script = f"""{TRAINING}
from tallyboard.training import Monitor
monitor = Monitor("own")
train(9, each_step=lambda step, loss: monitor.on_batch_end(step, {{"loss": loss / (step < 4)}}))
"""
    done = watch("--steps", 4, "--log-dir", "logs", "train.py", script=script)
    assert done.returncode == 0
    assert not os.path.exists("logs")
    assert "stopped after 4 steps: 1 warning" in done.stderr
    assert "has its own Monitor" in done.stderr
    assert done.stderr.endswith("--logdir own\n")


@pytest.mark.slow
def test_a_failure_in_watching_warns_once_even_if_warnings_are_errors():
    script = f"{TRAINING}\nopen('logs', 'w').close()\ntrain(9)"
    done = watch(
        "--steps",
        4,
        "--log-dir",
        "logs",
        "python",
        "-W",
        "error::UserWarning",
        "train.py",
        script=script,
    )
    assert done.returncode == 0
    assert len(done.stdout.split()) == 4
    assert done.stderr.count("TallyboardWarning") == 1
    assert "training goes on without it" in done.stderr
    assert "watching failed" in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_that_train_get_a_folder_each(method):
    script = f"""{TRAINING}
if __name__ == "__main__":
    for steps in 3, 4:
        worker = torch.multiprocessing.get_context({method!r}).Process(target=train, args=[steps])
        worker.start()
        worker.join()
"""
    done = watch("--log-dir", "logs", "train.py", script=script)
    assert done.stderr.startswith("tallyboard watch: 4 steps: no warnings"), done.stderr
    assert len(curves(Path("logs"))["loss"]) == 3
    assert len(curves(Path("logs/process_2"))["loss"]) == 4


@pytest.mark.slow
def test_two_ranks_under_torchrun(monkeypatch):
    script = f"""{TRAINING}
torch.distributed.init_process_group("gloo")
rank = torch.distributed.get_rank()
sys.stdout = open(f"losses-{{rank}}", "w")
def wrap(model):
    torch.manual_seed(rank)
    return torch.nn.parallel.DistributedDataParallel(model)
try:
    train(100, wrap)
finally:
    torch.distributed.destroy_process_group()
"""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    meeting = ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={port}"]
    launch = ["torchrun", "--nproc-per-node=2", *meeting, "train.py"]
    done = watch("--steps", 12, "--log-dir", "logs", *launch, script=script)
    assert done.returncode == 0, done.stderr
    [summary] = [line for line in done.stderr.splitlines() if "tallyboard watch:" in line]
    assert summary.startswith("tallyboard watch: stopped after 12 steps: no warnings")
    assert os.listdir("logs") == ["train"]
    assert curves(Path("logs"))["loss"] == losses_in(Path("losses-0").read_text())
    assert len(Path("losses-1").read_text().split()) == 12
    assert "gradient_norm/weight" in curves(Path("logs"))
