"""A headless Chromium that can reach only files and servers on loopback."""

import shutil
from contextlib import contextmanager

ARGUMENTS = [
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--no-proxy-server",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-pings",
]
# Every chart in view has been drawn, and none waits to be drawn again.
IS_DRAWN = """() => document.querySelector("main") && [...document.querySelectorAll(".plot")].every(
    (plot) => {
        const { top, bottom } = plot.getBoundingClientRect();
        return top > innerHeight || bottom < 0 || plot.ariaBusy === "false";
    }
)"""


@contextmanager
def chromium(*arguments):
    from playwright.sync_api import sync_playwright

    program = shutil.which("chromium") or shutil.which("chromium-browser")
    assert program, "install your distribution's chromium package"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=[*ARGUMENTS, *arguments])


@contextmanager
def opened_report(browser, path, width=1400, height=900, **options):
    """The page, offline. It must log no error or warning, and request nothing but itself."""
    size = {"width": width, "height": height}
    with browser.new_context(offline=True, viewport=size, **options) as context:
        context.set_default_timeout(120_000)
        page, complaints, requests = context.new_page(), [], []
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", lambda error: complaints.append(error.stack))
        # Or a test would wait in vain for what the script has failed to draw.
        page.on("pageerror", lambda _: page.close())
        page.on("request", lambda request: requests.append(request.url))
        page.goto(path.as_uri())
        page.wait_for_function(IS_DRAWN)
        try:
            yield page
            page.wait_for_function(IS_DRAWN)
        finally:
            assert not complaints, complaints
        # A blob is in the page's own memory.
        assert [url for url in requests if not url.startswith("blob:")] == [path.as_uri()], requests
