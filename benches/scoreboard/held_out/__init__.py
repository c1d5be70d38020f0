"""Correct programs, written from the user's manual alone after the rules were fixed.

Each asserts that it has learned its task. None may be changed to avoid a warning.
"""

from scoreboard.cases import healthy
from scoreboard.held_out import (
    architectures,
    generative,
    loops,
    optimizers,
    reinforcement,
    representations,
    sequences,
    transfer,
)

ROW = "Healthy programs, held out"
SUBJECTS = [
    generative,
    representations,
    reinforcement,
    sequences,
    architectures,
    optimizers,
    transfer,
    loops,
]
# This one asks for histograms, and is rightly told that calls under torch.func are never seen.
UNLOGGED = {optimizers.private_sgd: "activations"}
CASES = [
    healthy(program, unlogged=UNLOGGED.get(program), row=ROW)
    for subject in SUBJECTS
    for program in subject.PROGRAMS
]
