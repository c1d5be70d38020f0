"""A step of 20 scalars on a FUSE mount whose requests take a while, and the cost of flushing."""

import statistics
import time

import pytest

import tallyboard

from harness.scale import scaled
from harness.writers import OURS, open_writer
from support.mounts import NotPermitted, mounted
from support.stores import CountingStore

TAGS = [f"loss/{number}" for number in range(20)]
# Stands for the rest of a training step, during which a writer's thread can catch up.
PAUSE = 0.02


def step_seconds(writer, steps):
    seconds = []
    for step in range(steps):
        started = time.perf_counter()
        for tag in TAGS:
            writer.add_scalar(tag, 0.5, step)
        seconds.append(time.perf_counter() - started)
        time.sleep(PAUSE)
    return statistics.median(seconds)


def test_a_step_on_a_mount(tmp_path, note):
    lines = [
        "| 20 scalars, a request takes | tallyboard | torch | tensorboardX |",
        "|---" * 4 + "|",
    ]
    for delay in scaled([0, 0.002, 0.02], [0]):
        cells = []
        for number, name in enumerate([OURS, "torch", "tensorboardX"]):
            try:
                with (
                    mounted(tmp_path / f"{delay}-{number}", delay=delay) as mount,
                    open_writer(name, mount.path) as writer,
                ):
                    cells.append(step_seconds(writer, scaled(3 if name == "torch" else 101, 1)))
            except NotPermitted as error:
                pytest.skip(f"mounting is not permitted: {error}")
        lines.append(
            f"| {delay * 1e3:g} ms | " + " | ".join(f"{s * 1e3:.2f} ms" for s in cells) + " |"
        )
    note(lambda _: lines)


@pytest.mark.filterwarnings("ignore::tallyboard.TallyboardWarning")
@pytest.mark.parametrize("condition", ["takes 50 ms a write", "refuses connections"])
def test_flushing_at_every_step(tmp_path, note, condition):
    store = CountingStore(tmp_path / "store")
    store.before_put = lambda name: time.sleep(0.05)
    with tallyboard.SummaryWriter(store.url) as writer:
        store.down, logging, started = "refuses" in condition, 0.0, time.perf_counter()
        while (elapsed := time.perf_counter() - started) < scaled(5 if store.down else 60, 0.1):
            before = time.perf_counter()
            writer.add_scalar("loss", 0.5, 0)
            writer.flush()
            logging += time.perf_counter() - before
            time.sleep(PAUSE)
        store.down = False
    cost = f"{logging / elapsed:.1%} of {elapsed:.0f} s"
    note(f"A flush at every step, to a store that {condition}: {cost}")
