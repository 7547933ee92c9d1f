"""Builds the decoder's ONNX graph. Weights stream to a file beside it, so no model has to fit in memory twice.

Inputs are `tokens` (batch, new), `last_positions`, `longest`, `column`, the rotary tables and a KV buffer for each
layer's keys and values, which attention updates in place. The output is the logits after that column of tokens.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto, TensorProto, helper, numpy_helper

from fleet.generator.engines.onnx.architecture import Architecture
from fleet.generator.engines.onnx.checkpoint import Checkpoint
from fleet.generator.engines.onnx.quantization import LEVELS, quantize, rotation_factors
from ipc.settings.generator import Precision

_WEIGHTS_FILE = "weights.bin"
_CONTRIB = "com.microsoft"
_ALIGNMENT = 2**16  # lets onnxruntime map a tensor rather than copy it
_ZERO_POINT = 128  # Activations are unsigned, which is what x86's integer products take.


def write_graph(
    path: Path, model: Architecture, checkpoint: Checkpoint, precision: Precision, on_layer: Callable[[int], None]
) -> None:
    with path.with_name(_WEIGHTS_FILE).open("wb") as weights:
        builder = _Builder(model, checkpoint, precision, weights)
        builder.build(on_layer)
    buffers = range(2 * model.num_hidden_layers)
    kv_shape: list[int | str] = ["batch", model.kv_heads, "capacity", model.head_size]
    value = helper.make_tensor_value_info
    inputs = [
        value("tokens", TensorProto.INT64, ["batch", "new"]),
        value("last_positions", TensorProto.INT32, ["batch"]),
        value("longest", TensorProto.INT32, [1]),
        value("column", TensorProto.INT64, [1]),
        *(value(name, TensorProto.FLOAT, ["capacity", model.head_size // 2]) for name in ("cos", "sin")),
        *(value(f"past.{number}", TensorProto.FLOAT, kv_shape) for number in buffers),
    ]
    outputs = [
        value("logits", TensorProto.FLOAT, ["batch", 1, model.vocab_size]),
        *(value(f"present.{number}", TensorProto.FLOAT, kv_shape) for number in buffers),
    ]
    graph = helper.make_graph(builder.nodes, model.model_type, inputs, outputs, builder.tensors)
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid(_CONTRIB, 1)]
    path.write_bytes(helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString())


class _Builder:
    def __init__(self, model: Architecture, checkpoint: Checkpoint, precision: Precision, weights: BinaryIO) -> None:
        self.nodes: list[NodeProto] = []
        self.tensors: list[TensorProto] = []
        self._model = model
        self._checkpoint = checkpoint
        self._precision = precision
        self._weights = weights
        self._quantized: dict[str, tuple[str, str]] = {}
        self._constants: dict[tuple[object, ...], str] = {}

    def build(self, on_layer: Callable[[int], None]) -> None:
        model = self._model
        read = self._checkpoint.read
        embedding = "model.embed_tokens"
        table = self._store(read(f"{embedding}.weight", model.vocab_size, model.hidden_size))
        state = self._node("Gather", table, "tokens")
        for number in range(model.num_hidden_layers):
            on_layer(number)
            layer = f"model.layers.{number}"
            attended = self._attention(self._norm(state, f"{layer}.input_layernorm"), f"{layer}.self_attn", number)
            if number == model.num_hidden_layers - 1:  # From here on, only one position matters.
                state = self._node("Gather", state, "column", axis=1)
                attended = self._node("Gather", attended, "column", axis=1)
            queries = model.num_attention_heads * model.head_size
            projected = self._linear(attended, queries, {f"{layer}.self_attn.o_proj": model.hidden_size})
            state = self._node("Add", state, projected)
            mixed = self._mlp(self._norm(state, f"{layer}.post_attention_layernorm"), f"{layer}.mlp")
            state = self._node("Add", state, mixed)
        head = embedding if model.tie_word_embeddings else "lm_head"
        self._linear(self._norm(state, "model.norm"), model.hidden_size, {head: model.vocab_size})
        self.nodes[-1].output[0] = "logits"

    def _attention(self, state: str, name: str, layer: int) -> str:
        model = self._model
        queries = model.num_attention_heads * model.head_size
        keys = model.kv_heads * model.head_size
        q, k, v = ({f"{name}.{part}_proj": rows} for part, rows in (("q", queries), ("k", keys), ("v", keys)))
        if model.model_type == "qwen3":
            projected = [
                self._head_norm(self._linear(state, model.hidden_size, q), f"{name}.q_norm"),
                self._head_norm(self._linear(state, model.hidden_size, k), f"{name}.k_norm"),
                self._linear(state, model.hidden_size, v),
            ]
        else:
            projected = [self._linear(state, model.hidden_size, q | k | v), "", ""]
        attended = self._node(
            "GroupQueryAttention",
            *projected,
            *(f"past.{2 * layer}", f"past.{2 * layer + 1}", "last_positions", "longest", "cos", "sin"),
            domain=_CONTRIB,
            num_heads=model.num_attention_heads,
            kv_num_heads=model.kv_heads,
            local_window_size=model.window(layer) or -1,
            do_rotary=1,
        )
        self.nodes[-1].output.extend([f"present.{2 * layer}", f"present.{2 * layer + 1}"])
        return attended

    def _mlp(self, state: str, name: str) -> str:
        hidden = self._model.hidden_size
        inner = self._model.intermediate_size
        gate, up = (self._linear(state, hidden, {f"{name}.{part}_proj": inner}) for part in ("gate", "up"))
        activated = self._node("Mul", gate, self._node("Sigmoid", gate))
        return self._linear(self._node("Mul", activated, up), inner, {f"{name}.down_proj": hidden})

    def _linear(self, state: str, columns: int, layers: dict[str, int]) -> str:
        """Fuses several linear layers into one product. `layers` maps each name to its number of output rows."""
        read = self._checkpoint.read
        weight = np.concatenate([read(f"{name}.weight", rows, columns) for name, rows in layers.items()])
        if self._precision == "fp32":
            result = self._node("MatMul", state, self._store(weight.T))
        else:
            values, scales = quantize(weight)
            activations, peaks = self._quantize(state, columns)
            zero_point = self._constant(np.array(_ZERO_POINT, np.uint8))
            operands = (activations, self._store(values.T), peaks, self._store(scales / LEVELS), zero_point)
            result = self._node("MatMulIntegerToFloat", *operands, domain=_CONTRIB)
        if not any(f"{name}.bias" in self._checkpoint for name in layers):
            return result
        bias = np.concatenate([read(f"{name}.bias", rows) for name, rows in layers.items()])
        return self._node("Add", result, self._store(bias))

    def _quantize(self, state: str, size: int) -> tuple[str, str]:
        """Each token's rotated activations in 8 bits, and their peak. A token's result does not depend on its batch."""
        if state not in self._quantized:
            left, right = rotation_factors(size)
            folded = self._node("Reshape", state, self._shape(0, 0, len(left), len(right)))
            halfway = self._node("Transpose", self._node("MatMul", folded, self._constant(right)), perm=[0, 1, 3, 2])
            rotated = self._node(
                "Reshape", self._node("MatMul", halfway, self._constant(left)), self._shape(0, 0, size)
            )
            peaks = self._node("ReduceMax", self._node("Abs", rotated), self._shape(-1))
            step = self._constant(np.array(1 / LEVELS, np.float32))
            zero_point = self._constant(np.array(_ZERO_POINT, np.uint8))
            # A row of zeros divides to NaN and quantizes to some integer, which its peak of 0 scales back to 0.
            values = self._node("QuantizeLinear", self._node("Div", rotated, peaks), step, zero_point)
            self._quantized[state] = values, peaks
        return self._quantized[state]

    def _norm(self, state: str, name: str, size: int = 0) -> str:
        gain = self._store(self._checkpoint.read(f"{name}.weight", size or self._model.hidden_size))
        return self._node("SimplifiedLayerNormalization", state, gain, axis=-1, epsilon=self._model.rms_norm_eps)

    def _head_norm(self, state: str, name: str) -> str:
        size = self._model.head_size
        heads = self._norm(self._node("Reshape", state, self._shape(0, 0, -1, size)), name, size)
        return self._node("Reshape", heads, self._shape(0, 0, -1))

    def _node(self, operator: str, *inputs: str, **attributes: Any) -> str:
        output = f"{operator}.{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [output], **attributes))
        return output

    def _shape(self, *sizes: int) -> str:
        return self._constant(np.array(sizes, np.int64))

    def _constant(self, values: NDArray[Any]) -> str:
        key = (values.dtype, values.shape, values.tobytes())
        if key not in self._constants:
            self._constants[key] = f"constant.{len(self.tensors)}"
            self.tensors.append(numpy_helper.from_array(values, self._constants[key]))
        return self._constants[key]

    def _store(self, values: NDArray[Any]) -> str:
        offset = self._weights.seek(-self._weights.tell() % _ALIGNMENT, 1)
        self._weights.write(np.ascontiguousarray(values).data)
        tensor = TensorProto(
            name=f"weight.{len(self.tensors)}",
            dims=values.shape,
            data_type=helper.np_dtype_to_tensor_dtype(values.dtype),
            data_location=TensorProto.EXTERNAL,
        )
        for key, value in {"location": _WEIGHTS_FILE, "offset": offset, "length": values.nbytes}.items():
            tensor.external_data.add(key=key, value=str(value))
        self.tensors.append(tensor)
        return tensor.name
