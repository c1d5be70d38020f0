"""The parts of the scoreboard. Each is a module of this package with a list of `CASES`."""

import importlib

# These need only what `make test` needs.
PLAIN = [
    "mistakes",
    "look_alikes",
    "ranks",
    "examples",
    "held_out",
]
# These need the group `frameworks`. Only `pretrained` downloads anything.
WITH_FRAMEWORKS = [
    "trainers",
    "held_out.trainers",
    "pretrained",
    "comparing.part",
]


def cases(parts):
    return [case for part in parts for case in importlib.import_module(f"scoreboard.{part}").CASES]
