"""The project's own examples."""

import importlib.util
from functools import partial
from pathlib import Path

from scoreboard.cases import healthy
from scoreboard.ranks import on_two_ranks


def example(name):
    path = Path(__file__).parents[2] / "examples" / f"{name}.py"
    specification = importlib.util.spec_from_file_location(name, path)
    specification.loader.exec_module(module := importlib.util.module_from_spec(specification))
    return module


def fsdp2(directory):
    example("fsdp2").train(str(directory))


def monitor(directory):
    example("monitor").train(str(directory))


def diagnose(directory):
    module = example("diagnose")
    module.train(str(directory), module.healthy)


CASES = [
    healthy(diagnose, "examples/diagnose.py, with no fault", small=False),
    healthy(monitor, "examples/monitor.py", small=False),
    healthy(partial(on_two_ranks, fsdp2), "examples/fsdp2.py", small=False),
]
