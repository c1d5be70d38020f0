"""Reports in a real browser that is offline. No test may cause a request or a console message.

Screenshots go to target/screenshots, to be looked at.
"""

import math
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch

from tallyboard import SummaryWriter, TallyboardWarning
from tallyboard._analysis.report import curves
from tallyboard.training import Monitor

from support.browser import IS_DRAWN, chromium, opened_report
from support.commands import tallyboard
from support.records import scalar, write_run
from support.reports import report_of

pytestmark = pytest.mark.browser
SCREENSHOTS = Path(__file__).parents[2] / "target" / "screenshots"
LOSS, MAP = "#overview .plot", "#layers .map .plot"
HOSTILE = [
    "</script><script>alert(1)</script><!--<script>",
    "<img src=x onerror=alert(1)>",
    "<a href='#x'>link</a><b>bold</b><br><sup>2</sup>",
    "%{x} $a^2$ ${title} $contents &amp; &#60;",
    "__proto__",
    "constructor",
]


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


def traces(page, selector):
    """What plotly has been given."""
    page.locator(selector).first.scroll_into_view_if_needed()
    page.wait_for_function(IS_DRAWN)
    script = "plot => plot.data.map((t) => ({ ...t, x: Array.from(t.x), y: Array.from(t.y) }))"
    return page.locator(selector).first.evaluate(script)


def lines(page, selector=LOSS):
    return {trace["name"]: trace for trace in traces(page, selector) if "name" in trace}


def layout(page, selector, path):
    page.wait_for_function(IS_DRAWN)
    return page.locator(selector).first.evaluate(f"plot => plot.layout.{path}")


def position(page, selector, x, y):
    """Where on the screen a point of a chart with linear axes is."""
    page.locator(selector).first.scroll_into_view_if_needed()
    page.wait_for_function(IS_DRAWN)
    box = page.locator(selector).first.locator(".nsewdrag").first.bounding_box()
    (left, right), (bottom, top) = (layout(page, selector, f"{a}axis.range") for a in "xy")
    across, down = (x - left) / (right - left), (top - y) / (top - bottom)
    return box["x"] + across * box["width"], box["y"] + down * box["height"]


def drag(page, start, end):
    page.mouse.move(*start)
    page.mouse.down()
    page.mouse.move(*end, steps=4)
    page.mouse.up()


def column(page, title):
    place = page.locator("th").all_inner_texts().index(title) + 1
    return [text.strip() for text in page.locator(f"td:nth-child({place})").all_inner_texts()]


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    """Straight lines, so that the mean is known. The seeds log at other steps, and end apart."""
    top = tmp_path_factory.mktemp("sweep") / "sweep"
    for rate, level in [(0.1, 30), (0.02, 20)]:
        for seed, steps in enumerate([range(0, 101, 2), range(0, 81, 5)]):
            with SummaryWriter(top / f"lr{rate}_seed{seed}") as writer:
                writer.add_hparams({"lr": rate, "seed": seed}, {}, run_name=".")
                for step in steps:
                    time, value = 1e9 + 60 * step, level + 2 * seed - step / 10
                    writer.add_scalar("train/loss", value, step, time)
                    writer.add_scalar("val/loss", value + 1, step, time)
                for layer in range(100):
                    writer.add_scalar(f"norms/layer{layer}", layer + rate, 0, 1e9)
    return report_of(top).path


def test_seeds_are_a_mean_with_a_band(browser, sweep):
    with opened_report(browser, sweep) as page:
        assert page.get_by_text("Group seeds: 4 runs in 2 groups").is_visible()
        assert page.locator(".best").inner_text().startswith("Lowest last val/loss: lr0.02 with 13")
        band, faint, mean = traces(page, LOSS)[:3]
        assert mean["name"] == "lr0.02<br>train/loss"
        steps = np.array(mean["x"])
        assert {2, 5, 100} <= set(steps)
        np.testing.assert_allclose(mean["y"], np.where(steps <= 80, 21 - steps / 10, np.nan), 1e-6)
        assert faint["y"][-1] == 10
        assert (band["y"][0], band["y"][-1]) == (22, 20)
        page.get_by_role("button", name="± 1 std").click()
        assert traces(page, LOSS)[0]["y"][0] == pytest.approx(21 + math.sqrt(2))
        page.screenshot(path=SCREENSHOTS / "report-sweep.png")

        page.get_by_label("Group seeds").uncheck()
        assert len(traces(page, LOSS)) == 8
        assert lines(page)["lr0.1_seed1<br>val/loss"]["y"][0] == 33
        page.locator("#overview .legend").get_by_text("lr0.1_seed1").click()
        assert len(traces(page, LOSS)) == 6


def test_the_table(browser, sweep):
    with opened_report(browser, sweep) as page:
        assert column(page, "lr") == ["0.02", "0.1"]
        assert column(page, "seed") == ["0, 1", "0, 1"]
        assert column(page, "val/loss") == ["13 ± 2.8", "23 ± 2.8"]
        assert column(page, "Last step") == ["80 to 100", "80 to 100"]
        page.get_by_label("Group seeds").uncheck()
        page.locator("th").get_by_text("val/loss").click()
        assert column(page, "val/loss") == ["25", "21", "15", "11"]
        page.locator("th").get_by_text("seed").click()
        assert column(page, "seed") == ["0", "0", "1", "1"]
        page.get_by_label("Search tags").fill("layer77")
        page.get_by_role("button", name="To table").click()
        assert set(column(page, "norms/layer77")) == {"77.02", "77.1"}


def test_search_and_only_visible_charts_are_drawn(browser, sweep):
    with opened_report(browser, sweep) as page:
        titles, search = page.locator("#charts h3"), page.get_by_label("Search tags")
        assert page.locator("#charts .js-plotly-plot").count() <= 3
        assert titles.count() < 101
        for text, expected in [
            ("NORM layer42", ["norms/layer42"]),
            ("val/loss", ["loss"]),
            ("r9[89]$", ["norms/layer98", "norms/layer99"]),
            ("(", []),
        ]:
            search.fill(text)
            assert titles.all_inner_texts() == expected
        assert page.locator("#charts").get_by_role("status").inner_text() == "0 of 101 charts"
        search.fill("layer99")
        assert lines(page, "#charts .plot")["lr0.1<br>norms/layer99"]["y"] == [pytest.approx(99.1)]
        search.fill("")
        while (count := titles.count()) < 101:
            page.locator(".end").scroll_into_view_if_needed()
            titles.nth(count).wait_for()


def test_zoom_smoothing_scale_and_time(browser, sweep):
    with opened_report(browser, sweep) as page:
        page.get_by_label("Group seeds").uncheck()
        drag(page, position(page, LOSS, 20, 28), position(page, LOSS, 60, 15))
        page.get_by_role("slider").fill("2")
        first, second = lines(page)["lr0.1_seed0<br>train/loss"]["y"][:2]
        assert (first, second) == pytest.approx((30, (0.6 * 30 + 29.8) / 1.6))
        assert layout(page, LOSS, "xaxis.range") == pytest.approx([20, 60], abs=1)
        page.get_by_role("button", name="Log", exact=True).click()
        assert layout(page, LOSS, "yaxis.type") == "log"
        page.get_by_role("button", name="Time", exact=True).click()
        assert layout(page, LOSS, "xaxis.title.text") == "minutes since the run began"
        assert lines(page)["lr0.1_seed1<br>train/loss"]["x"][-1] == 80


def test_a_spike_and_a_nan_outlast_thinning_and_grouping(browser, tmp_path, monkeypatch):
    monkeypatch.setattr(curves, "_MOST_POINTS", 3000)
    for seed in range(3):
        values = np.random.default_rng(seed).uniform(1, 2, 20_000)
        values[[7001, 12_345]] = (500, math.nan) if seed == 1 else (1, 1)
        with SummaryWriter(tmp_path / "log" / f"seed{seed}") as writer, writer.batch():
            for step, value in enumerate(values.tolist()):
                writer.add_scalar("loss", value, step)
    with opened_report(browser, report_of(tmp_path / "log").path) as page:
        band, *_, mean, cross = traces(page, LOSS)
        assert max(band["y"]) == 500
        assert np.nanmedian(mean["y"]) == pytest.approx(1.5, abs=0.02)
        assert (cross["x"], cross["text"]) == ([12_345], ["NaN"])
        assert "of 60,000 points" in page.locator("#overview .key").inner_text()
        assert "divergence" in page.locator("#findings").inner_text()


def test_a_sweep_names_the_warned_group_and_doubts_a_narrow_lead(browser, tmp_path):
    ends = {"a": (1, 2), "b": (1.5, 2), "c": (4, 4), "lost": (math.nan, math.nan)}
    for name, lasts in ends.items():
        for seed, last in enumerate(lasts):
            events = scalar("loss", 0, 5.0), scalar("loss", 1 + seed, last)
            write_run(tmp_path / "log" / f"{name}_seed{seed}", *events)
    with opened_report(browser, report_of(tmp_path / "log").path) as page:
        assert page.locator("#findings h2").inner_text() == "2 warnings in 2 of 8 runs"
        assert page.locator(".warned").inner_text() == "lost"
        assert page.locator(".finding p").nth(1).inner_text().startswith("'loss' is nan")
        [mark] = layout(page, LOSS, "annotations")
        assert (mark["x"], mark["text"]) == (1, "divergence in lost")
        best = page.locator(".best").inner_text()
        assert best.endswith("a with 1.5 ± 0.71 (b is within that spread)")


def train(directory, names, breaks):
    torch.manual_seed(0)
    model = torch.nn.Sequential()
    for name in names:
        model.add_module(name, torch.nn.Linear(8, 8))
    optimizer = torch.optim.SGD(model.parameters(), 0.001)
    options = {"summary_interval": 1, "distribution_interval": 2, "hparams": {"breaks": breaks}}
    with warnings.catch_warnings(), Monitor(directory, model, optimizer, **options) as monitor:
        warnings.simplefilter("ignore", TallyboardWarning)
        for step in range(11):
            optimizer.zero_grad()
            if breaks and step == 10:
                model[2].weight.data[0, 0] = math.nan
            (loss := model(torch.randn(32, 8)).square().mean()).backward()
            optimizer.step()
            monitor.on_batch_end(step, {"loss": loss})


@pytest.mark.parametrize(("width", "height"), [(1400, 900), (390, 844)])
def test_from_a_warning_to_a_layer_and_its_histograms(browser, tmp_path, width, height):
    for run in ("good", "lost"):
        train(tmp_path / "log" / run, ["first", "second", "third", "last"], run == "lost")
    with opened_report(browser, report_of(tmp_path / "log").path, width, height) as page:
        assert page.locator(".finding").first.bounding_box()["y"] < height / 3
        assert page.evaluate("document.documentElement.scrollWidth") == width
        page.screenshot(path=SCREENSHOTS / f"report-warning-{width}.png")
        page.get_by_role("button", name="Show this layer").first.click()
        assert page.locator(".layer h3").inner_text() == "The outputs of third"
        assert [row[-1] for row in traces(page, MAP)[1]["z"]] == [None, None, 1, 1]

        page.mouse.click(*position(page, MAP, 4, 1))
        page.get_by_text("The outputs of second").wait_for()
        assert [ridge["y"][0] for ridge in traces(page, ".layer .plot")] == [0, 2, 4, 6, 8, 10]
        page.get_by_label("Overlay").select_option(label="good")
        assert [ridge["name"] for ridge in traces(page, ".layer .plot")] == ["lost", "good"] * 6
        page.screenshot(path=SCREENSHOTS / f"report-layers-{width}.png")


def test_every_map_can_be_drawn_and_zoomed(browser, tmp_path):
    train(tmp_path / "log", ["a", "b", "c"], breaks=True)
    with opened_report(browser, report_of(tmp_path / "log").path) as page:
        drag(page, position(page, MAP, 1, 0.6), position(page, MAP, 7, 2))
        page.wait_for_function(f"document.querySelector('{MAP}').layout.yaxis.range[1] > 0")
        assert layout(page, MAP, "xaxis.range") == pytest.approx([1, 7], abs=0.1)
        assert layout(page, MAP, "yaxis.range") == pytest.approx([2, 0.6], abs=0.1)
        page.locator(f"{MAP} [data-title=Autoscale]").click()
        page.wait_for_function(f"document.querySelector('{MAP}').layout.yaxis.range[1] === -0.5")
        for kind, count in [("outputs", 3), ("gradients", 6), ("weights", 6)]:
            page.get_by_label("Tensors").select_option(label=kind)
            for measure in page.get_by_label("Measure").locator("option").all_inner_texts():
                page.get_by_label("Measure").select_option(label=measure)
                assert len(traces(page, MAP)[0]["z"]) == count
            page.get_by_label("Measure").select_option(index=0)
            mode = "Change" if kind == "gradients" else "Value"
            page.get_by_role("button", name=mode, exact=True).click()


def test_one_odd_first_batch_does_not_colour_a_row(browser, tmp_path):
    model = torch.nn.Sequential(torch.nn.Tanh(), torch.nn.Linear(8, 8))
    with Monitor(tmp_path / "log", model, distribution_interval=1) as monitor:
        for step, size in enumerate([1e-2, *[1e-3] * 8, 1e-4]):
            model(torch.full((4, 8), size * (1 + step / 1000))).sum().backward()
            monitor.on_batch_end(step, {})
            model.zero_grad()
    with opened_report(browser, report_of(tmp_path / "log").path) as page:
        assert traces(page, MAP)[0]["z"][0] == pytest.approx([1, *[0] * 8, -1], abs=0.01)


def test_hostile_names_stay_text(browser, tmp_path):
    top = tmp_path / "<b>top&amp;"
    runs = [name.replace("/", "|") for name in HOSTILE]
    for run in runs:
        with SummaryWriter(top / run) as writer:
            writer.add_hparams(dict.fromkeys(HOSTILE, run), {}, run_name=".")
            for name in HOSTILE:
                writer.add_text(name, name)
                writer.add_histogram(f"{name} histogram", np.arange(9))
                for step, value in enumerate([1, 2, math.nan]):
                    writer.add_scalar(f"{name} loss", value, step)
    train(top / "model", HOSTILE, breaks=True)
    with opened_report(browser, report_of(top).path, height=1400) as page:
        assert page.locator("h1").inner_text() == top.name
        assert set(runs) < set(column(page, "Run"))
        assert all(run in column(page, HOSTILE[0]) for run in runs)
        page.locator("#texts .more").click()
        assert set(page.locator("#texts pre").all_text_contents()) == set(HOSTILE)
        traces(page, MAP)
        ticks = page.locator(f"{MAP} .ytick").all_text_contents()
        for tick, name in zip(ticks, HOSTILE, strict=True):
            head, _, tail = tick.partition("…")
            assert name.startswith(head)
            assert name.endswith(tail)
            assert len(tick) >= min(len(name), 40)
        for name in HOSTILE:
            page.get_by_label("Search tags").fill(f"{name} loss")
            assert page.locator("#charts h3").all_text_contents() == [f"{name} loss"]
            page.mouse.move(*position(page, "#charts .plot", 1, 2))
            label = page.locator("#charts .hovertext").text_content()
            assert f"{name} loss" in label
            assert label.startswith(tuple(runs))
        assert page.locator("main :is(script, img, b, sup), svg a").count() == 0


ODD = {
    "huge": [1e308, -1e308, 1e-308, 1e200],
    "negative": [-3, -2, 0, -1],
    "all nan": [math.nan] * 3,
    "infinite": [1, math.inf, 2, -math.inf],
    "one point": [5],
    "constant": [0, 0, 0],
}


@pytest.mark.filterwarnings("ignore:.*double_precision")
def test_odd_values(browser, tmp_path):
    for seed in range(2):
        with SummaryWriter(tmp_path / "log" / f"seed{seed}") as writer:
            for tag, values in ODD.items():
                for step, value in enumerate(values):
                    writer.add_scalar(tag, value, step, new_style=True, double_precision=True)
            writer.add_histogram("zeros", np.zeros(5))
            writer.add_histogram("wide", np.array([-1e38, 0, 1e38]))
    with opened_report(browser, report_of(tmp_path / "log").path, height=2400) as page:
        for is_grouped in (True, False):
            page.get_by_label("Group seeds").set_checked(is_grouped)
            for choice in ("Linear", "Time", "Log", "Step"):
                page.get_by_role("button", name=choice, exact=True).click()
                page.wait_for_function(IS_DRAWN)
        page.screenshot(path=SCREENSHOTS / "report-odd.png")

        def card(title):
            return page.locator("#charts .card", has=page.get_by_role("heading", name=title))

        assert "hides 8 points at or below zero" in card("negative").inner_text()
        assert "values beyond 1e300" in card("huge").inner_text()
        assert card("one point").locator(".point").count() == 2
        assert column(page, "all nan") == ["NaN", "NaN"]


def test_a_small_constant_does_not_look_like_zero(browser, tmp_path):
    with SummaryWriter(tmp_path / "log") as writer:
        for step in range(5):
            writer.add_scalar("loss", 0.003, step)
    with opened_report(browser, report_of(tmp_path / "log").path) as page:
        assert layout(page, LOSS, "yaxis.range") == pytest.approx([0, 0.006])


def test_a_log_with_no_values(browser, tmp_path):
    write_run(tmp_path / "log")
    with opened_report(browser, report_of(tmp_path / "log").path) as page:
        assert page.get_by_text("This log has no scalars").is_visible()
        assert page.get_by_text("Nothing could be checked").is_visible()


def test_of_many_runs_the_best_are_drawn(browser, tmp_path):
    for number in range(120):
        write_run(tmp_path / "log" / f"trial{number}", scalar("loss", 0, 200 - number))
    with opened_report(browser, report_of(tmp_path / "log").path, color_scheme="dark") as page:
        assert max(line["y"][0] for line in lines(page).values()) == 90
        assert "10 of 120 are drawn" in page.locator("#overview .legend").inner_text()
        page.get_by_role("button", name="Show all 120 rows").click()
        assert column(page, "Run")[-1] == "trial0"


@pytest.mark.parametrize("change", [0, 0.5, math.nan])
def test_diff_of_curves(browser, tmp_path, change):
    for run, amount in [("a", 0), ("b", change)]:
        events = (scalar("loss", step, 9 - step + (amount if step > 5 else 0)) for step in range(9))
        write_run(tmp_path / run, *events)
    done = tallyboard("diff", tmp_path / "a", tmp_path / "b", "--html", tmp_path / "diff.html")
    with opened_report(browser, tmp_path / "diff.html") as page:
        assert page.locator("#comparison h2").inner_text() == done.out.splitlines()[0]
        if change:
            assert layout(page, "#comparison .plot", "annotations[0].x") == 6
            assert page.locator("#comparison h3").inner_text() == "Relative difference of loss"
        assert list(lines(page)) == ["A: a<br>loss", "B: b<br>loss"]


def test_diff_of_fingerprints_marks_the_jump(browser, tmp_path):
    for run, middle in [("a", torch.nn.GELU()), ("b", torch.nn.SiLU())]:
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(8, 8))
        model.add_module(HOSTILE[1], middle)
        model.add_module("last", torch.nn.Linear(8, 1))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with Monitor(tmp_path / run, model, optimizer, fingerprint_interval=1) as monitor:
            model(torch.randn(32, 8)).mean().backward()
            optimizer.step()
            monitor.on_batch_end(0, {})
    tallyboard("diff", tmp_path / "a", tmp_path / "b", "--html", tmp_path / "diff.html")
    with opened_report(browser, tmp_path / "diff.html") as page:
        errors = lines(page, "#comparison .plot")["error"]
        jump = layout(page, "#comparison .plot", "annotations[0].x")
        assert len(set(errors["y"][:jump])) == 1
        assert errors["y"][jump] > errors["y"][0]
        assert f"output of {HOSTILE[1]}" in page.locator("#comparison .annotation").text_content()
        assert page.locator(".hint").inner_text().startswith(f"Look at {HOSTILE[1]}")
        phases = page.locator("#comparison .xtick").all_text_contents()
        assert phases[1:4] == ["inputs", "outputs", "gradients"]
        page.screenshot(path=SCREENSHOTS / "report-diff.png")
