"""Sharded runs have the fingerprints of one process. The ranks also check theirs by themselves."""

import runpy
from pathlib import Path

import pytest

from support.fingerprints import steps_of
from support.ranks import torchrun

SCRIPT = Path(__file__).with_name("fingerprints_on_ranks.py")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "ways"), [(2, ["ddp", "fsdp", "tp"]), (4, ["hsdp", "fsdp and tp"])]
)
def test_shards_add_up(tmp_path, ranks, ways):
    torchrun(ranks, SCRIPT, tmp_path)
    script = runpy.run_path(str(SCRIPT))
    expected = script["train"](tmp_path / "alone", script["network"]())
    for way in ways:
        for step, found in steps_of(tmp_path / way).items():
            for key, alone in expected[step].items():
                each = found.tensors[key]
                assert each.is_identical_to(alone) or key.kind != "starting_weights", (way, key)
                assert each.distance_to(alone) < 1e-5 * alone.norm, (way, step, key)
