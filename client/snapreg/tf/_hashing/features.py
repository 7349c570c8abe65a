"""The variable-length features that a graph parses from Example and SequenceExample records."""

import itertools

from tensorflow.core.example.example_parser_configuration_pb2 import VarLenFeatureProto

from snapreg.tf._hashing.graph import Graph, Node, op_definition

_PARSERS = {
    *("ParseExample", "ParseExampleV2", "ParseSingleExample"),
    *("ParseExampleDataset", "ParseExampleDatasetV2"),
    *("ParseSequenceExample", "ParseSequenceExampleV2", "ParseSingleSequenceExample"),
}
# The parsers name their keys, types and outputs alike: a group, a layout, then a suffix.
_GROUPS = ("", "context_", "feature_list_")
_TYPES_SUFFIX = {"sparse": "types", "ragged": "value_types"}


def read_features(graph: Graph) -> dict[str, VarLenFeatureProto]:
    """By feature name. An output's tensor name is empty where the parser has no such output."""
    features = {}
    for node in (node for node in graph.nodes() if node.op in _PARSERS):
        for group, (layout, types) in itertools.product(_GROUPS, _TYPES_SUFFIX.items()):
            prefix = f"{group}{layout}_"
            dtypes = node.attr(prefix + types).list.type
            keys = _keys(node, f"{prefix}keys")
            for i, (key, dtype) in enumerate(zip(keys, dtypes, strict=False)):
                features[key.decode(errors="replace")] = VarLenFeatureProto(
                    dtype=dtype,
                    values_output_tensor_name=_output(node, f"{prefix}values", i),
                    indices_output_tensor_name=_output(node, f"{prefix}indices", i),
                    shapes_output_tensor_name=_output(node, f"{prefix}shapes", i),
                )
    return features


def _keys(node: Node, name: str) -> list[bytes]:
    return (node.constant(name) or []) if name in node.inputs else list(node.attr(name).list.s)


def _output(node: Node, port: str, position: int) -> str:
    ports = [output.name for output in op_definition(node.op).output_arg]
    return f"{node.proto.name}:{port}:{position}" if port in ports else ""
