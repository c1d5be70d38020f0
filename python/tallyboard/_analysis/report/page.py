"""Puts plotly.js, our scripts and the data into one HTML file."""

import base64
import html
import json
from importlib import resources, util
from pathlib import Path
from string import Template
from typing import Any

_ASSETS = resources.files(__package__) / "assets"


def plotly_path() -> Path:
    """plotly.js, as the `plotly` package ships it. Importing that package would take longer."""
    spec = util.find_spec("plotly")
    if spec is None or spec.origin is None:
        raise ImportError(
            "a report needs plotly; install it with: pip install 'tallyboard[report]'"
        )
    return Path(spec.origin).parent / "package_data" / "plotly.min.js"


def page(contents: dict[str, Any]) -> bytes:
    """The whole file."""
    modules = {
        f"report/{asset.name}": _data_url(f"{asset.read_text('utf-8')}//# sourceURL={asset.name}")
        for asset in sorted(_ASSETS.iterdir(), key=lambda asset: asset.name)
        if asset.name.endswith(".js")
    }
    text = Template((_ASSETS / "page.html").read_text("utf-8")).substitute(
        title=html.escape(contents["title"]),
        style=(_ASSETS / "page.css").read_text("utf-8"),
        contents=_script_json(contents),
        plotly=plotly_path().read_text("utf-8"),
        modules=_script_json({"imports": modules}),
    )
    return text.encode()


def _data_url(script: str) -> str:
    """With these in an import map, the scripts import each other with no bundler."""
    return "data:text/javascript;base64," + base64.b64encode(script.encode()).decode()


def _script_json(value: object) -> str:
    """With no `<` in it, no text can end its script element."""
    return json.dumps(value, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
