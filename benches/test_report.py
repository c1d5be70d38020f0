"""The floors of `tallyboard report`: its size, the time to write it, and the time to show it."""

import statistics
import subprocess
import sys
import time

import numpy as np
import pytest

from tallyboard import SummaryWriter

from harness.scale import scaled
from support.browser import IS_DRAWN, chromium

POINTS = scaled(2_000_000, 2_000)
ROUNDS = scaled(3, 1)
MOST_BYTES, MOST_SECONDS_TO_WRITE, MOST_SECONDS_TO_SHOW = 16e6, 10, 2


def write_log(directory, tag_count):
    """Noise, which packs worst."""
    random = np.random.default_rng(0)
    tags = ["loss", *(f"blocks.{n // 20}/measure_{n % 20}" for n in range(1, tag_count))]
    with SummaryWriter(directory) as writer:
        for step, values in enumerate(random.lognormal(size=(POINTS // tag_count, tag_count))):
            with writer.batch():
                for tag, value in zip(tags, values.tolist(), strict=True):
                    writer.add_scalar(tag, value, 10 * step)


def seconds_of(work):
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def seconds_in_the_browser(path):
    """Until all charts in view are drawn: in a new browser, and then after a search."""
    with chromium() as browser:
        page = browser.new_page(viewport={"width": 1400, "height": 900}, offline=True)
        page.set_default_timeout(120_000)
        time.sleep(scaled(2, 0))  # The browser is still starting, on the same cores.

        def show():
            page.goto(path.as_uri())
            page.wait_for_function(IS_DRAWN)

        def search():
            page.get_by_label("Search tags").fill("measure_7")
            page.wait_for_function(IS_DRAWN)

        times = seconds_of(show), seconds_of(search)
        assert 0 < page.locator(".js-plotly-plot").count() < 40
        return times


@pytest.mark.parametrize("tag_count", [scaled(10_000, 100), 20], ids=["many", "long"])
def test_floors(tmp_path, note, tag_count):
    write_log(tmp_path / "log", tag_count)
    out = tmp_path / "report.html"
    command = [sys.executable, "-m", "tallyboard", "report", tmp_path / "log", out]
    writing = statistics.median(
        seconds_of(lambda: subprocess.run(command, check=True)) for _ in range(ROUNDS)
    )
    showing, searching = np.median([seconds_in_the_browser(out) for _ in range(ROUNDS)], axis=0)
    size = out.stat().st_size
    note(
        f"A report of {POINTS:,} points in {tag_count:,} tags: {size / 1e6:.1f} MB, written in "
        f"{writing:.1f} s (target {MOST_SECONDS_TO_WRITE} s), shown in {showing:.2f} s (target "
        f"{MOST_SECONDS_TO_SHOW} s), searched in {searching:.2f} s"
    )
    assert size < MOST_BYTES
