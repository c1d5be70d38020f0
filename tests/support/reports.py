"""Writes a report, and reads its data back without a browser."""

import base64
import json
import re
import zlib
from typing import NamedTuple

import numpy as np

from support.commands import tallyboard


def unpacked(packed):
    kind = np.dtype("<" + packed["type"])
    planes = np.frombuffer(zlib.decompress(base64.b64decode(packed["data"])), np.uint8)
    raw = planes.reshape(kind.itemsize, -1).T.copy().ravel()
    return np.cumsum(raw.view("<u8")).view(kind) if packed["differences"] else raw.view(kind)


class Curve(NamedTuple):
    steps: np.ndarray
    values: np.ndarray
    times: np.ndarray
    means: np.ndarray | None


class Report:
    def __init__(self, path):
        self.path, self.text = path, path.read_text("utf-8")
        self.contents = json.loads(re.search('id="contents">(.*?)</script>', self.text)[1])
        self.runs = [run["name"] for run in self.contents["runs"]]
        self.omissions = "\n".join(self.contents["omissions"])
        self.groups = {
            group["name"]: [self.runs[run] for run in group["runs"]]
            for group in self.contents["groups"]
        }
        # For each title, its metrics as "tag" or "tag (role)".
        self.charts = {
            title: [(tag or title) + (f" ({role})" if role else "") for tag, role, _ in metrics]
            for title, *metrics in self.contents["curves"]["charts"]
        }
        self.leading = [list(self.charts)[n] for n in self.contents["curves"]["leading"]]

    def curves(self):
        """By run and metric."""
        section, curves = self.contents["curves"], {}
        names = [name for metrics in self.charts.values() for name in metrics]
        keys = ("runs", "metrics", "kept")
        each = zip(*(unpacked(section[key]).astype(int) for key in keys), strict=True)
        for block in section["blocks"]:
            columns, start = {key: unpacked(data) for key, data in block["columns"].items()}, 0
            for _ in range(block["curves"]):
                run, metric, kept = next(each)
                cut = {key: column[start : start + kept] for key, column in columns.items()}
                curves[self.runs[run], names[metric]] = Curve(**{"means": None} | cut)
                start += kept
        return curves


def report_of(directory, *options, out=None):
    out = out or directory.with_name(directory.name + ".html")
    done = tallyboard("report", directory, out, *options)
    assert (done.status, done.out) == (0, ""), done.err
    return Report(out)
