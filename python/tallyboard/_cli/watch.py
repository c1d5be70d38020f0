"""`tallyboard watch`: checks the options, and hands them to the program's processes."""

import argparse
import json
import os
import secrets
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from tallyboard._cli import run
from tallyboard._log.urls import local_path_of, without_password
from tallyboard._reading.files import find_runs
from tallyboard._reading.listener import describe
from tallyboard._startup._tallyboard_watch import REPORTER, SETTINGS

HELP = "run a training program and say what is wrong with it, with no edit"
DESCRIPTION = (
    "Starts a Python SCRIPT, a MODULE, or a COMMAND such as torchrun, passes it each ARGUMENT, "
    "and puts a Monitor on the torch models that it trains. At the end it prints the findings on "
    "stderr. The program's results, output and exit status are its own. Each OPTION must come "
    "before the program's name."
)
EXAMPLES = [
    "tallyboard watch train.py --epochs 3",
    "tallyboard watch --steps 50 --fingerprint-interval 1 --log-dir runs/before train.py",
    "tallyboard watch --flight-recorder 50 torchrun --nproc-per-node 8 train.py",
]
# The arguments that are not options of the Monitor.
_OWN = "program", "module", "steps", "log_dir"


def declare(parser: argparse.ArgumentParser) -> None:
    """Adds the arguments."""
    parser.usage = "tallyboard watch [OPTION ...] (SCRIPT | -m MODULE | COMMAND) [ARGUMENT ...]"
    parser.add_argument("program", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    parser.add_argument(
        "--steps", type=_positive, metavar="N", help="end the program after N steps"
    )
    parser.add_argument(
        "--log-dir", metavar="DIR", help="a path or a URL; by default, a new directory below runs/"
    )

    def option(flag: str, text: str, **settings: Any) -> None:
        parser.add_argument(flag, help=text, default=argparse.SUPPRESS, **settings)

    for flag, text in {
        "--summary-interval": "log the loss and gradient norms every N steps; by default every "
        "step at first, and every 100 in the end",
        "--distribution-interval": "log histograms every N steps; by default every 10 at first, "
        "and every 1,000 in the end",
        "--fingerprint-interval": "record fingerprints every N steps, for tallyboard diff",
        "--image-interval": "log some of the model's input images every N steps",
    }.items():
        option(flag, f"{text}. 0 is never", type=_interval, metavar="N")
    option(
        "--flight-recorder",
        "keep N steps of every layer's size, to name the layer where a spike or NaN began",
        type=_positive,
        metavar="N",
    )
    option(
        "--skip",
        "silence a check, or leave out a topic",
        type=_names,
        action="extend",
        metavar="NAME,...",
    )
    option("--include", "log only these layers", action="append", metavar="GLOB")
    option("--exclude", "leave out these layers", action="append", metavar="GLOB")
    option("--on-divergence", "what to do about a NaN; by default, warn", choices=["warn", "raise"])
    option(
        "--activation-gradients",
        "log the gradients of the layers' outputs too",
        action="store_true",
    )
    option("--inside-compiled", "log the layers inside compiled code too", action="store_true")
    option("--on-device", "count histograms on the GPU", action="store_true")
    option("--all-ranks", "let every rank log, and not only the first", action="store_true")


def launch(arguments: list[str], parser: argparse.ArgumentParser) -> int:
    """Runs the program with a Monitor on it."""
    given = parser.parse_args(arguments)
    program = given.program[1:] if given.program[:1] == ["--"] else given.program
    if given.module:
        program = ["-m", *given.module, *given.program]
    if not program:
        parser.error("name a script, a module or a command")
    options = {name: value for name, value in vars(given).items() if name not in _OWN}
    shown = given.log_dir or _new_directory(program)
    try:
        log_dir = _checked(shown, options)
        is_used = _has_training(log_dir)
    except (OSError, ValueError, ImportError) as error:
        parser.error(describe(error))
    if local_path_of(shown) is None:
        shown = without_password(shown)
    if is_used:
        options["purge_step"] = 1
        print(
            f"{parser.prog}: this run will replace the one in {shown} from its own first step on. "
            "Those points stay in the files as superseded. To see both, choose another --log-dir",
            file=sys.stderr,
            flush=True,
        )
    settings = {
        "options": options,
        "steps": given.steps,
        "log_dir": log_dir,
        "shown_log_dir": shown,
        "launcher": os.getpid(),
        "outcomes": os.path.join(tempfile.gettempdir(), f"tallyboard-watch-{secrets.token_hex(8)}"),
    }
    return run.launch(program, {SETTINGS: json.dumps(settings), REPORTER: ""})


def _checked(log_dir: str, options: dict[str, Any]) -> str:
    """Raises now for a bad option, and not after the program has loaded its data."""
    from tallyboard.training import Monitor, _options
    from tallyboard.training._output import files

    _options.recorded_steps(options.get("flight_recorder"))
    Monitor(log_dir, **_options.without_model(options), write_to_disk=False).close()
    root = files.root(log_dir, hands_over_files=False)
    if local_path_of(root) is not None:
        nearest = next(each for each in (Path(root), *Path(root).parents) if each.exists())
        if not nearest.is_dir():
            raise NotADirectoryError(f"{nearest} is a file; choose another --log-dir")
        if not os.access(nearest, os.W_OK):
            raise PermissionError(f"{nearest} is not writable; choose another --log-dir")
    return root


def _has_training(log_dir: str) -> bool:
    try:
        runs = find_runs(log_dir, lambda _: None)
    except FileNotFoundError:
        return False
    return any(each.name in ("train", "rank0/train") for each in runs)


def _new_directory(program: list[str]) -> str:
    """Named after the time and the script, unlike that of a SummaryWriter in the program."""
    script = next((each for each in program if each.endswith(".py")), None)
    name = Path(script or program[0]).stem if script or program[0] != "-m" else program[1]
    # The process's id keeps apart the runs of a sweep that begin in the same second.
    return os.path.join("runs", f"{time.strftime('%b%d_%H-%M-%S')}_{name}_{os.getpid()}")


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _interval(text: str) -> int | None:
    return None if text == "0" else _positive(text)


def _names(text: str) -> list[str]:
    return text.split(",")
