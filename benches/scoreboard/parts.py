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
# These need the group `frameworks`. Their small cases download nothing.
WITH_FRAMEWORKS = [
    "trainers",
    "held_out.trainers",
    "comparing.part",
]
# CI runs no case of these, since each downloads a model.
DOWNLOADING = ["pretrained"]


def cases(parts):
    return [case for part in parts for case in importlib.import_module(f"scoreboard.{part}").CASES]
