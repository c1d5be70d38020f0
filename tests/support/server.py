"""A real TensorBoard on loopback."""

import json
import re
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.parse
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import psutil

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def wait_for(read, accept=bool, seconds=90):
    """Polls `read` until `accept` takes its result. Returns the last result either way."""
    deadline, pause = time.monotonic() + seconds, 0.005
    while not accept(result := read()) and time.monotonic() < deadline:
        time.sleep(pause)
        pause = min(pause * 1.5, 0.1)
    return result


class TensorBoard:
    def __init__(self, url):
        self.url = url

    def get(self, route, **query):
        """The JSON at a data route, or None while the server does not know the run or tag."""
        address = f"{self.url}data/{route}?{urllib.parse.urlencode(query)}"
        try:
            with _DIRECT.open(address, timeout=30) as response:
                return json.load(response)
        except urllib.error.HTTPError as error:
            if error.code in (400, 404):
                return None
            raise

    def scalars(self, tag, run="."):
        points = self.get("plugin/scalars/scalars", tag=tag, run=run) or []
        return [(step, value) for _, step, value in points]

    def histograms(self, tag, run="."):
        """(step, rows of left edge, right edge and count)."""
        points = self.get("plugin/histograms/histograms", tag=tag, run=run) or []
        return [(step, rows) for _, step, rows in points]


@contextmanager
def tensorboard(logdir, load_fast, env=None):
    command = [sys.executable, "-m", "tensorboard.main", f"--logdir={logdir}", "--port=0"]
    command += ["--host=127.0.0.1", f"--load_fast={str(load_fast).lower()}", "--reload_interval=1"]
    with tempfile.TemporaryDirectory() as scratch:
        output = Path(scratch, "output")
        with output.open("w") as sink:
            process = psutil.Popen(command, stdout=sink, stderr=subprocess.STDOUT, env=env)
        try:
            announced = re.compile(r"http://127\.0\.0\.1:\d+/")
            wait_for(lambda: announced.search(output.read_text()) or process.poll() is not None)
            match = announced.search(output.read_text())
            assert match, output.read_text()
            yield TensorBoard(match[0])
        finally:
            if process.poll() is None:
                for member in [*process.children(recursive=True), process]:
                    member.kill()
            process.wait()
