"""The layout of the Custom Scalars dashboard."""

from collections.abc import Mapping, Sequence
from typing import Any

from tallyboard._errors import converting, refused
from tallyboard._summaries.call import Call, plugin_metadata

TAG = "custom_scalars__config__"


def write(call: Call, layout: Mapping[str, Mapping[str, Sequence[Any]]]) -> None:
    """Logs `{category: {title: ["Multiline" or "Margin", tags]}}`."""
    from tensorboard.plugins.custom_scalar.layout_pb2 import Layout

    with converting:
        categories = [
            {"title": name, "chart": [_chart(title, c[0], c[1]) for title, c in charts.items()]}
            for name, charts in layout.items()
        ]
        encoded = Layout(category=categories).SerializeToString()
    tensor = {"dtype": "DT_STRING", "tensor_shape": {}, "string_val": [encoded]}
    call.write_values({"tensor": tensor, "metadata": plugin_metadata("custom_scalars")})


def _chart(title: str, kind: str, tags: Sequence[str]) -> dict[str, Any]:
    if kind != "Margin":
        return {"title": title, "multiline": {"tag": tags}}
    with converting:
        count = len(tags)
    if count != 3:
        raise refused(
            AssertionError(f"a margin chart has a value, a lower and an upper tag, not {tags}")
        )
    with converting:
        series = {"value": tags[0], "lower": tags[1], "upper": tags[2]}
    return {"title": title, "margin": {"series": [series]}}
