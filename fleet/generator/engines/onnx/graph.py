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
from ipc.settings.generator import Precision

_WEIGHTS_FILE = "weights.bin"
_CONTRIB = "com.microsoft"
_ALIGNMENT = 2**16  # lets onnxruntime map a tensor rather than copy it
_QUANTIZATION_BLOCK = 32

Weights = NDArray[np.float32]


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
        value("column", TensorProto.INT64, []),
        *(value(name, TensorProto.FLOAT, ["capacity", model.head_size // 2]) for name in ("cos", "sin")),
        *(value(f"past.{number}", TensorProto.FLOAT, kv_shape) for number in buffers),
    ]
    outputs = [
        value("logits", TensorProto.FLOAT, ["batch", model.vocab_size]),
        *(value(f"present.{number}", TensorProto.FLOAT, kv_shape) for number in buffers),
    ]
    graph = helper.make_graph(builder.nodes, model.model_type, inputs, outputs, builder.tensors)
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid(_CONTRIB, 1)]
    path.write_bytes(helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString())


def _quantize(weight: Weights) -> tuple[NDArray[np.uint8], Weights]:
    """Symmetric 8-bit blocks along each row, around the zero point of 128 that MatMulNBits assumes."""
    blocks = np.pad(weight, ((0, 0), (0, -weight.shape[1] % _QUANTIZATION_BLOCK)))
    blocks = blocks.reshape(len(weight), -1, _QUANTIZATION_BLOCK)
    scales = np.maximum(np.abs(blocks).max(axis=2) / np.float32(127), np.finfo(np.float32).tiny)
    blocks /= scales[..., None]
    blocks += 128
    return np.rint(blocks, out=blocks).astype(np.uint8), scales


class _Builder:
    def __init__(self, model: Architecture, checkpoint: Checkpoint, precision: Precision, weights: BinaryIO) -> None:
        self.nodes: list[NodeProto] = []
        self.tensors: list[TensorProto] = []
        self._model = model
        self._checkpoint = checkpoint
        self._precision = precision
        self._weights = weights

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
            state = self._node("Add", state, attended)
            if number == model.num_hidden_layers - 1:  # From here on, only one position matters.
                state = self._node("Gather", state, "column", axis=1)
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
        return self._linear(attended, queries, {f"{name}.o_proj": model.hidden_size})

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
            blocks, scales = _quantize(weight)
            result = self._node(
                "MatMulNBits",
                state,
                self._store(blocks),
                self._store(scales),
                domain=_CONTRIB,
                K=columns,
                N=len(weight),
                bits=8,
                block_size=_QUANTIZATION_BLOCK,
                accuracy_level=4,
            )
        if not any(f"{name}.bias" in self._checkpoint for name in layers):
            return result
        bias = np.concatenate([read(f"{name}.bias", rows) for name, rows in layers.items()])
        return self._node("Add", result, self._store(bias))

    def _norm(self, state: str, name: str, size: int = 0) -> str:
        gain = self._store(self._checkpoint.read(f"{name}.weight", size or self._model.hidden_size))
        return self._node("SimplifiedLayerNormalization", state, gain, axis=-1, epsilon=self._model.rms_norm_eps)

    def _head_norm(self, state: str, name: str) -> str:
        size = self._model.head_size
        heads = self._norm(self._node("Reshape", state, self._constant([0, 0, -1, size])), name, size)
        return self._node("Reshape", heads, self._constant([0, 0, -1]))

    def _node(self, operator: str, *inputs: str, **attributes: Any) -> str:
        output = f"{operator}.{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [output], **attributes))
        return output

    def _constant(self, value: list[int]) -> str:
        self.tensors.append(numpy_helper.from_array(np.array(value, np.int64), f"constant.{len(self.tensors)}"))
        return self.tensors[-1].name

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
