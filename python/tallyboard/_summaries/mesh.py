"""Meshes and point clouds."""

import json
from collections.abc import Iterator
from typing import Any

from numpy.typing import NDArray

from tallyboard import _native
from tallyboard._errors import converting, refused
from tallyboard._input import arrays
from tallyboard._summaries import tensor
from tallyboard._summaries.call import Call, plugin_metadata

# The dashboard's names for the parts, and their numbers.
_PARTS = {"VERTEX": 1, "FACE": 2, "COLOR": 3}


def write_named(call: Call, vertices: Any, faces: Any, colors: Any, config: Any) -> None:
    """Logs parts as `<tag>_VERTEX` and so on, each saying which others there are."""
    parts = dict(_present(vertices, faces, colors, ValueError))
    components = sum(1 << _PARTS[part] for part in parts)
    config = {} if config is None else config
    call.write_values(*(_value(call, p, p, a, config, components) for p, a in parts.items()))


def write_numbered(call: Call, vertices: Any, faces: Any, colors: Any, config: Any) -> None:
    """Logs parts as `<tag>_1` and so on."""
    parts = _present(vertices, faces, colors, IndexError)
    call.write_values(*(_value(call, _PARTS[p], p, array, config, 0) for p, array in parts))


def _present(
    vertices: Any, faces: Any, colors: Any, wrong_rank: type[Exception]
) -> Iterator[tuple[str, NDArray[Any]]]:
    for part, values in zip(_PARTS, (vertices, faces, colors), strict=True):
        if values is None:
            continue
        array = arrays.to_bounded_numpy(values, _native.MAX_RECORD_BYTES // 4)
        if array.ndim != 3:
            raise refused(wrong_rank(f"{part.lower()} data has shape (B, N, 3), not {array.shape}"))
        yield part, array


def _value(
    call: Call, suffix: object, part: str, array: NDArray[Any], config: Any, components: int
) -> dict[str, Any]:
    from tensorboard.plugins.mesh.plugin_data_pb2 import MeshPluginData

    with converting:
        json_config = json.dumps(config, sort_keys=True)
    content = MeshPluginData(
        name=call.tag,
        content_type=part,
        components=components,
        shape=array.shape,
        json_config=json_config,
    )
    return {
        "tag": f"{call.label}_{suffix}",
        "tensor": tensor.fields(array, "float32"),
        "metadata": plugin_metadata("mesh", content),
    }
