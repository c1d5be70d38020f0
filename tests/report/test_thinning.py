"""Whatever is thinned keeps its extremes, and the page says so."""

from itertools import pairwise

import numpy as np
import pytest

from tallyboard import SummaryWriter
from tallyboard._analysis.report import contents, histograms, layers
from tallyboard._analysis.report.thinning import fair_share, thin

from support.reports import report_of, unpacked


@pytest.mark.parametrize("seed", range(30))
def test_each_stretch_keeps_its_extremes_and_what_is_not_finite(seed):
    random = np.random.default_rng(seed)
    lengths, most = random.integers(1, 300, 5), int(random.integers(2, 80))
    values = random.normal(size=lengths.sum()).round(1) * 10.0 ** random.choice([0, 307])
    for odd in (np.nan, np.inf, -np.inf):
        values[random.random(len(values)) < random.choice([0, 0.01, 0.6])] = odd
    thinned = thin(values, lengths, most)
    kept = np.split(thinned.indices, np.cumsum(thinned.lengths)[:-1])
    for start, length, indices in zip(np.cumsum(lengths) - lengths, lengths, kept, strict=True):
        count = most // 2 if length > most else length
        edges = start + np.arange(count + 1) * length // count
        expected = {start, start + length - 1}
        for first, end in pairwise(edges):
            stretch = values[first:end].tolist()
            finite = [value for value in stretch if np.isfinite(value)]
            wanted = [min(finite), max(finite)] if finite else []
            texts = [str(value + 0) for value in stretch]
            for text in (*(str(value + 0) for value in wanted), "nan", "inf", "-inf"):
                expected |= {first + texts.index(text)} if text in texts else set()
        assert indices.tolist() == sorted(expected)
    assert np.isfinite(thinned.means[np.isfinite(values[thinned.indices])]).all()


def test_means_are_of_all_points_and_of_the_own_curve():
    mostly_low = np.tile([0.0] * 9 + [10.0], 100)
    thinned = thin(np.concatenate([mostly_low, mostly_low + 100]), np.array([1000, 1000]), 20)
    assert thinned.means == pytest.approx(np.repeat([1, 101], thinned.lengths))


def test_short_curves_leave_their_room_to_long_ones():
    lengths = np.array([10, 1000, 20, 500])
    assert [fair_share(lengths, budget) for budget in (20, 230, 1430, 9999)] == [5, 100, 900, 1000]


def test_a_report_stays_within_its_room(tmp_path, monkeypatch):
    monkeypatch.setattr(contents, "_ROOM", 30_000)
    values = np.random.default_rng(0).normal(size=20_000).astype(np.float32)
    values[[777, 5001, 12_345]] = 1e30, np.nan, -50
    with SummaryWriter(tmp_path / "log") as writer, writer.batch():
        for step, value in enumerate(values.tolist()):
            writer.add_scalar("long", value, step)
        for step in range(10):
            writer.add_scalar("short", step, step)
    report = report_of(tmp_path / "log")
    [block] = report.contents["curves"]["blocks"]
    assert sum(len(column["data"]) for column in block["columns"].values()) <= 30_000
    long, short = report.curves().values()
    assert {0, 777, 5001, 12_345, 19_999} <= set(long.steps)
    np.testing.assert_array_equal(long.values, values[long.steps.astype(int)])
    assert list(short.values) == list(range(10))
    assert "Thinned 1 curve with over" in report.omissions
    assert f"leaves {len(long.steps) + 10:,} of all 20,010 points" in report.omissions


def test_histograms_keep_the_widest_steps(tmp_path, monkeypatch):
    monkeypatch.setattr(histograms, "_BUDGET", 10)
    values = np.random.default_rng(0).normal(size=2000)
    for run in ("a", "b"):
        with SummaryWriter(tmp_path / "log" / run) as writer:
            for step in range(100):
                writer.add_histogram("w", values * (50 if step == 37 else 1), step, bins=200)
    report = report_of(tmp_path / "log")
    [block] = report.contents["histograms"]["blocks"]
    steps = unpacked(block["steps"]).tolist()
    assert (len(steps), steps[0], steps[-1]) == (10, 0, 99)
    quantiles = unpacked(block["quantiles"]).reshape(10, -1)[steps.index(37)]
    assert quantiles == pytest.approx(np.quantile(50 * values, histograms.SHARES), abs=4)
    shape = unpacked(block["shapes"]).reshape(10, -1)[0]
    counts, _ = np.histogram(values, histograms.BINS, (quantiles[1] / 50, quantiles[-2] / 50))
    assert shape / 255 == pytest.approx(counts / counts.max(), abs=0.1)
    assert "only 10 steps are shown" in report.omissions
    assert "no room for the histograms of 'b'" in report.omissions


def test_joined_columns_of_a_map_keep_a_rise_a_fall_and_a_count():
    grid = np.ones((3, 100))
    grid[0, 41], grid[1, 41:43], grid[2, :90] = 30, (1e-6, 3), np.nan
    stretches = layers._stretches(100, 4)
    expected = [[1, 1, 30, 1], [1, 1, 1e-6, 1], [np.nan, np.nan, np.nan, 1]]
    np.testing.assert_array_equal(layers._joined(grid, stretches, is_count=False), expected)
    counts = np.where(np.arange(100) > 40, 7.0, 0)[None]
    assert layers._joined(counts, stretches, is_count=True).tolist() == [[0, 0, 7, 7]]
