"""The layers of the Rust core. import-linter checks those of the Python package."""

import re
from collections import defaultdict
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import pytest

CORE = Path(__file__).parents[2] / "rust" / "core"


def test_the_core_knows_no_python():
    assert "pyo3" not in (CORE / "Cargo.toml").read_text()


@pytest.mark.parametrize("directory", ["array", "format", "histogram", "image", "reader"])
def test_computing_does_no_io(directory):
    sources = [path.read_text() for path in (CORE / "src" / directory).rglob("*.rs")]
    assert sources
    assert not re.search(r"std::(fs|net|process)|crate::writer", "".join(sources))


def imports_between_siblings(source):
    """For each module, as a path of names, the siblings that it or its children name."""
    modules = {
        tuple(
            part for part in path.relative_to(source).with_suffix("").parts if part != "mod"
        ): path
        for path in source.rglob("*.rs")
        if path.name != "lib.rs"
    }
    imports = defaultdict(set)
    for module, path in modules.items():
        # Tests may use anything.
        parent = modules.get(module[:-1], source / "lib.rs").read_text()
        if re.search(rf"#\[cfg\((all\()?test\b.*\nmod {module[-1]};", parent):
            continue
        code = re.sub(r"//.*", "", path.read_text()).split("#[cfg(test)]\nmod tests {")[0]
        for target in paths_in(code, module):
            target = followed(target, modules, source)
            for depth in range(1, min(len(module), len(target)) + 1):
                if module[:depth] != target[:depth]:
                    imports[module[:depth]].add(target[:depth])
                    break
    return imports


def paths_in(code, module):
    """The whole form of each path that starts with `crate` or `super`, with braces expanded."""
    code = re.sub(r"\s+as\s+\w+", "", code)
    while (expanded := re.sub(r"([\w:]+::)\{([^{}]*)\}", expand, code)) != code:
        code = expanded
    for path in re.findall(r"\b(?:crate|super)(?:::\w+)+", code):
        parts = path.split("::")
        base = () if parts[0] == "crate" else module[: len(module) - parts.count("super")]
        yield base + tuple(part for part in parts if part not in ("crate", "super"))


def expand(braces):
    return ", ".join(braces[1] + item.strip() for item in braces[2].split(",") if item.strip())


def followed(target, modules, source):
    """A name that a parent passes on, such as `super::Stats`, stands for the child that has it."""
    depth = next(
        n for n in range(len(target) + 1) if target[: n + 1] not in modules or n == len(target)
    )
    if depth < len(target):
        code = modules.get(target[:depth], source / "lib.rs").read_text()
        passed = re.search(rf"\buse (?:self::)?(\w+)::[^;]*\b{target[depth]}\b[^;]*;", code)
        if passed and (*target[:depth], passed[1]) in modules:
            return (*target[:depth], passed[1])
    return target


@pytest.mark.parametrize("crate", ["core", "binding"])
def test_no_sibling_modules_import_each_other_in_a_circle(crate):
    imports = imports_between_siblings(CORE.with_name(crate) / "src")
    assert imports
    TopologicalSorter(imports).prepare()


@pytest.mark.parametrize(
    "closing",
    [
        "use super::a::A;",
        "use crate::{Error, top::{a, b as other}};",
        "fn f() { crate::top::a::f() }",
        "use super::PassedOn;",
    ],
)
def test_a_circle_is_found_however_it_is_spelled(tmp_path, closing):
    (tmp_path / "top" / "b").mkdir(parents=True)
    for name, code in {
        "lib": "mod top;",
        "top/mod": "pub use a::{A, PassedOn};",
        "top/a": "use super::b::B;",
        "top/b/mod": "mod inner;",
        "top/b/inner": "use super::super::c::C;",
        "top/c": closing,
    }.items():
        (tmp_path / f"{name}.rs").write_text(code)
    with pytest.raises(CycleError):
        TopologicalSorter(imports_between_siblings(tmp_path)).prepare()
