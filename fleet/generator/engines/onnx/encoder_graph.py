"""Builds an encoder's ONNX graph, from the sum of its embeddings to its last states.

The tokens of all inputs are packed into the rows of one matrix, so that no product is computed for padding. Only
attention sees a padded batch: `to_padded` holds the packed row for each place of the batch, and `to_packed` the
place for each row.
"""

from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper

from fleet.generator.engines.onnx.encoder_weights import EncoderWeights
from fleet.generator.task_engine import Floats

_CONTRIB = "com.microsoft"


class EncoderGraph:
    """`model` names its weights, and `weights` holds them, since a serialized model is limited to 2 GB."""

    def __init__(self, source: EncoderWeights) -> None:
        self.weights: dict[str, Floats] = {}
        self._source = source
        self._width = source.config.hidden_size
        self._nodes: list[NodeProto] = []
        self._packed_shape = self._node("Constant", value_ints=[-1, self._width])
        gain, shift = self._norm_weights("embeddings.LayerNorm")
        state = self._node("LayerNormalization", "embeddings", gain, shift, epsilon=source.config.layer_norm_eps)
        for number in range(source.config.num_hidden_layers):
            state = self._layer(state, f"{source.family.layers}.{number}")
        self.model = self._serialize(state)

    def _layer(self, state: str, layer: str) -> str:
        family = self._source.family
        inner = self._source.config.intermediate_size
        mixed = self._linear(self._attention(state, layer), f"{layer}.{family.attention_output}", self._width)
        state = self._add_and_norm(state, *mixed, f"{layer}.{family.attention_norm}")
        expanded = self._linear(state, f"{layer}.{family.up}", self._width, inner)
        reduced = self._linear(self._node("BiasGelu", *expanded, domain=_CONTRIB), f"{layer}.{family.down}", inner)
        return self._add_and_norm(state, *reduced, f"{layer}.{family.output_norm}")

    def _attention(self, state: str, layer: str) -> str:
        family = self._source.family
        projected = [self._linear(state, f"{layer}.{name}", self._width) for name in family.query_key_value]
        padded = [self._node("Gather", product, "to_padded") for product, _ in projected]
        biases = self._node("Concat", *(bias for _, bias in projected), axis=0)
        attended = self._node(
            "MultiHeadAttention",
            *padded,
            biases,
            "lengths",
            "position_bias" if family.has_relative_bias else "",
            domain=_CONTRIB,
            num_heads=self._source.config.num_attention_heads,
        )
        return self._node("Gather", self._node("Reshape", attended, self._packed_shape), "to_packed")

    def _linear(self, state: str, name: str, inputs: int, outputs: int = 0) -> tuple[str, str]:
        """The product and the bias, which the next operator adds in its own pass."""
        matrix, bias = self._source.linear(name, inputs, outputs or self._width)
        return self._node("MatMul", state, self._weight(matrix)), self._weight(bias)

    def _add_and_norm(self, residual: str, product: str, bias: str, name: str) -> str:
        inputs = (product, residual, *self._norm_weights(name), bias)
        epsilon = self._source.config.layer_norm_eps
        return self._node("SkipLayerNormalization", *inputs, domain=_CONTRIB, epsilon=epsilon)

    def _norm_weights(self, name: str) -> list[str]:
        return [self._weight(self._source.read(f"{name}.{part}", self._width)) for part in ("weight", "bias")]

    def _node(self, operator: str, *inputs: str, **attributes: Any) -> str:
        name = f"node.{len(self._nodes)}"
        self._nodes.append(helper.make_node(operator, inputs, [name], **attributes))
        return name

    def _weight(self, values: Floats) -> str:
        name = f"weight.{len(self.weights)}"
        self.weights[name] = np.ascontiguousarray(values)
        return name

    def _serialize(self, output: str) -> bytes:
        describe = helper.make_tensor_value_info
        inputs = [
            describe("embeddings", TensorProto.FLOAT, ["tokens", self._width]),
            describe("lengths", TensorProto.INT32, ["batch"]),
            describe("to_padded", TensorProto.INT64, ["batch", "longest"]),
            describe("to_packed", TensorProto.INT64, ["tokens"]),
        ]
        if self._source.family.has_relative_bias:
            inputs.append(describe("position_bias", TensorProto.FLOAT, [1, "heads", "longest", "longest"]))
        tensors = [_external_tensor(name, values) for name, values in self.weights.items()]
        graph = helper.make_graph(self._nodes, "encoder", inputs, [describe(output, TensorProto.FLOAT, None)], tensors)
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid(_CONTRIB, 1)]
        serialized: bytes = helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()
        return serialized


def _external_tensor(name: str, values: Floats) -> TensorProto:
    tensor = TensorProto(name=name, dims=values.shape, data_type=TensorProto.FLOAT, data_location=TensorProto.EXTERNAL)
    tensor.external_data.add(key="location", value="memory")
    return tensor
