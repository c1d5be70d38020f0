"""The manual's examples run, and its links lead somewhere."""

import os
import re
from pathlib import Path

import pytest

from support.processes import run

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = {
    f"{page.name}-{number}": code
    for page in PAGES
    for number, code in enumerate(
        re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S)
    )
}


def execute(code, directory):
    os.chdir(directory)
    exec(code, {"__name__": "__main__"})


@pytest.mark.parametrize("name", EXAMPLES)
def test_example(tmp_path, name):
    needs_torch = re.search("import torch|from torch|tensorboardX", EXAMPLES[name])
    run(execute, EXAMPLES[name], tmp_path, imports=("torch._dynamo",) if needs_torch else ())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
