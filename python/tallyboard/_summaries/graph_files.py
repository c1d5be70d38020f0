"""Graphs from ONNX and OpenVINO files."""

from typing import Any

from tallyboard._errors import refused


def from_onnx(source: Any) -> Any:
    """The GraphDef of an ONNX model: a node for each input, output and operation."""
    import onnx

    graph = onnx.load(source, load_external_data=False).graph
    ends = [_onnx_end(end) for end in (*graph.input, *graph.output)]
    return _graph_def([*ends, *map(_onnx_operation, graph.node)])


def from_openvino(source: Any) -> Any:
    """The GraphDef of an OpenVINO XML file: a node for each edge, named after its target."""
    from xml.etree import ElementTree

    network = ElementTree.parse(source)
    if network.find("layers") is None or network.find("edges") is None:
        raise refused(TypeError(f"{source} is not an OpenVINO network: it needs layers and edges"))
    names = {layer.attrib["id"]: layer.attrib["name"] for layer in network.iterfind("layers/*")}
    links = [edge.attrib for edge in network.iterfind("edges/*")]
    return _graph_def(
        [_operation(names[e["to-layer"]], "op", [names[e["from-layer"]]], "") for e in links]
    )


def _onnx_end(end: Any) -> Any:
    from tensorboard.compat.proto.node_def_pb2 import NodeDef

    node, kind = NodeDef(name=end.name, op="Variable"), end.type.tensor_type
    node.attr["dtype"].type = kind.elem_type
    node.attr["shape"].shape.SetInParent()
    for axis in kind.shape.dim:
        node.attr["shape"].shape.dim.add(size=axis.dim_value)
    return node


def _onnx_operation(node: Any) -> Any:
    settings = (" = ".join(str(value) for _, value in one.ListFields()) for one in node.attribute)
    return _operation(node.output[0], node.op_type, list(node.input), ", ".join(settings))


def _operation(name: str, kind: str, inputs: list[str], parameters: str) -> Any:
    from tensorboard.compat.proto.node_def_pb2 import NodeDef

    node = NodeDef(name=name, op=kind, input=inputs)
    node.attr["parameters"].s = parameters.encode()
    return node


def _graph_def(nodes: list[Any]) -> Any:
    from tensorboard.compat.proto.graph_pb2 import GraphDef

    return GraphDef(node=nodes, versions={"producer": 22})
