"""Drop the operators that only pass a tensor on. In a small network they take about as long as the real ones."""

import onnx

_RESHAPES = "Reshape", "Flatten", "Squeeze", "Unsqueeze"
# These do nothing when they have one data input and one output.
_JOINS = "Concat", "Split", "Identity"


def simplify(model: onnx.ModelProto) -> None:
    graph = model.graph
    if any(attribute.HasField("g") for node in graph.node for attribute in node.attribute):
        return  # a branch or loop may read any tensor by name
    shapes, results = _shapes(model), {value.name for value in graph.output}
    same: dict[str, str] = {}  # an earlier tensor that equals this one
    origins: dict[str, str] = {}  # the tensor that this one is a reshaping of
    for node in graph.node:
        node.input[:] = [same.get(name, name) for name in node.input]
        output = node.output[0]
        if node.op_type in _JOINS and len(node.input if node.op_type == "Concat" else node.output) == 1:
            same[output] = node.input[0]
        elif node.op_type in _RESHAPES:
            origins[output] = origin = origins.get(node.input[0], node.input[0])
            # The sizes are equal, so if all other axes match, the first does too.
            if output in shapes and shapes[output] == shapes.get(origin):
                same[output] = origin

    needed, kept = set(results), []
    for node in reversed(graph.node):
        if needed.intersection(node.output):
            needed.update(node.input)
            kept.append(node)
    weights = [tensor for tensor in graph.initializer if tensor.name in needed]
    del graph.node[:], graph.initializer[:], graph.value_info[:]
    graph.node.extend(reversed(kept))
    graph.initializer.extend(weights)


def _shapes(model: onnx.ModelProto) -> dict[str, list[int]]:
    """Every axis but the first, for the tensors that have a first and whose others are known."""
    graph, shapes = onnx.shape_inference.infer_shapes(model, data_prop=True).graph, {}
    for value in (*graph.input, *graph.value_info):
        sides = [side.dim_value for side in value.type.tensor_type.shape.dim]
        if sides and all(sides[1:]):
            shapes[value.name] = sides[1:]
    return shapes
