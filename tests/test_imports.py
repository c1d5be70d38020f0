"""Imports go one way: a module imports only from its own package and from the layers below."""

import ast
import graphlib
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "python" / "tallyboard"

# From the top down, as in docs/architecture.md.
LAYERS = [
    {"__init__", "__main__"},
    {"training", "distributed", "_install"},
    {"writer", "tensorboardx", "_base", "_sharded"},
    {"_summaries", "_reducer"},
    {
        "_run",
        "_file_writer",
        "_event_writer",
        "_record_writer",
        "_directory",
        "_remote",
        "_trackers",
    },
    {"_histogram", "_on_device", "_reduce", "_bins", "_arrays", "_tensors"},
    {"_problems"},
    {"_native", "_startup"},
]
DEPTH = {name: depth for depth, layer in enumerate(LAYERS) for name in layer}


def imports():
    """For each module, the package's modules that it imports, inside functions too."""
    paths = {
        ".".join(p.relative_to(PACKAGE).with_suffix("").parts): p for p in PACKAGE.rglob("*.py")
    }
    graph = {}
    for module, path in paths.items():
        named = set()
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                named |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{module} has a relative import"
                named |= {node.module} | {f"{node.module}.{alias.name}" for alias in node.names}
        own = {name.removeprefix("tallyboard.") for name in named if name.startswith("tallyboard.")}
        graph[module] = own & {*paths, "_native"}
    return graph


def test_no_module_imports_from_above():
    upwards = [
        (module, imported)
        for module, others in imports().items()
        for imported in others
        if DEPTH[imported.partition(".")[0]] < DEPTH[module.partition(".")[0]]
    ]
    assert upwards == []


def test_there_is_no_cycle():
    graph = imports()
    assert set(graphlib.TopologicalSorter(graph).static_order()) == {*graph, "_native"}


def test_the_core_knows_no_python_and_its_computing_does_no_io():
    core = ROOT / "rust" / "core"
    assert "pyo3" not in (core / "Cargo.toml").read_text()
    for directory in ("array", "histogram", "image"):
        sources = [path.read_text() for path in (core / "src" / directory).rglob("*.rs")]
        assert sources
        assert not re.search(r"std::(fs|net|process)|crate::(writer|record)", "".join(sources))
