"""The manual's examples run, its links lead somewhere, and its index is complete."""

import os
import re
from pathlib import Path

import pytest

from tallyboard.training._checks import names

from support.processes import run

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]
SOURCES = ["Makefile", "python/**/*.py", "rust/*/src/**/*.rs", "benches/*.py", "examples/*.py"]
EXAMPLES = {
    f"{page.relative_to(ROOT)}-{number}": code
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


def prose(page):
    """The page without its blocks of code, where `#` starts a comment and no heading."""
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)


def links(page):
    """The file and the anchor of each link within the project."""
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        yield (page.parent / target if target else page).resolve(), anchor


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links(page):
    for path, anchor in links(page):
        assert path.exists()
        assert not anchor or anchor in anchors(path), path


def test_the_index_lists_every_page():
    index = ROOT / "docs" / "README.md"
    listed = {path for path, _ in links(index)} | {index.resolve()}
    assert {page.resolve() for page in ROOT.glob("docs/**/*.md")} - listed == set()


def test_the_pages_that_the_code_names_exist():
    texts = [path.read_text() for pattern in SOURCES for path in ROOT.glob(pattern)]
    named = {name for text in texts for name in re.findall(r"\bdocs/[\w/-]+\.(?:md|svg|png)", text)}
    assert named
    assert {name for name in named if not (ROOT / name).exists()} == set()


def test_each_check_for_a_mistake_has_an_entry():
    page = (ROOT / "docs" / "reference" / "checks.md").read_text()
    sections = dict(re.findall(r"^## (.*)\n((?:(?!## ).*\n)*)", page, re.M))
    warnings, notes = (
        sorted(re.findall(r"^\| `([\w-]+)` \|", sections[title], re.M))
        for title in ("Warnings", "Notes")
    )
    assert warnings == sorted(names.MISTAKES - names.MISTAKE_NOTES)
    assert notes == sorted(names.MISTAKE_NOTES | {names.INHERITED})
    assert set(re.findall(r"^\| `([\w-]+)` \|", page, re.M)) == names.NEEDS.keys()
