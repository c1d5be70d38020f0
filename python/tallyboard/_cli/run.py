"""`tallyboard run`."""

import os
import shutil
import subprocess
import sys
from collections.abc import Mapping

from tallyboard import _startup

USAGE = "tallyboard run (SCRIPT | -m MODULE | COMMAND) [ARGUMENT ...]"
HELP = "run a program with tallyboard as its SummaryWriter, with no edit"
DESCRIPTION = (
    "Starts a Python SCRIPT, a MODULE, or a COMMAND such as torchrun, and passes it each ARGUMENT. "
    "In that program and in the workers that it starts, tallyboard replaces the SummaryWriter "
    "of torch and of tensorboardX."
)
EXAMPLES = [
    "tallyboard run train.py --epochs 3",
    "tallyboard run -m my_package.train",
    "tallyboard run torchrun --nproc-per-node 8 train.py",
]


def launch(arguments: list[str], variables: Mapping[str, str] | None = None) -> int:
    """Runs a program under `install()`, with these further environment variables."""
    # Through the environment, because spawned and torchrun workers are new interpreters.
    paths = [os.path.dirname(_startup.__file__), os.environ.get("PYTHONPATH")]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, paths))}
    environment |= variables or {}
    program = _executable(arguments[0])
    command = [program, *arguments[1:]] if program else [sys.executable, *arguments]
    if sys.platform == "win32":
        return subprocess.call(command, env=environment)
    # The same process, so that signals and the exit status are the program's own.
    return os.execve(command[0], command, environment)


def _executable(name: str) -> str | None:
    """The program that a shell would start, unless `name` is something for Python to run."""
    if not os.path.exists(name):
        return shutil.which(name, path=os.path.dirname(sys.executable)) or shutil.which(name)
    is_python = os.path.splitext(name)[1].startswith(".py")
    return shutil.which(name) if os.path.dirname(name) and not is_python else None
