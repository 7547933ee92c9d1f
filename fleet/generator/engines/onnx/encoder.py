"""The `onnx` engine for embeddings and reranking. The lookups before the graph, and the head after it, use numpy."""

from typing import Any

import numpy as np
import onnxruntime

from fleet.generator.engine import EngineConfig
from fleet.generator.engines.catalog import OnnxOptions, parse_options
from fleet.generator.engines.onnx.encoder_graph import EncoderGraph
from fleet.generator.engines.onnx.encoder_weights import EncoderWeights
from fleet.generator.engines.onnx.engine import session_options
from fleet.generator.task_engine import EncoderInfo, Floats, Integers, default_step_tokens
from ipc.generation.tasks import RERANK

# MPNet's bias has a bucket for each distance below the first of these, and buckets of growing size up to the second.
_EXACT_DISTANCES = 8
_MAX_DISTANCE = 128
_BUCKETS_EACH_WAY = 16


class OnnxEncoder:
    """An `Encoder`. It computes in fp32, whatever the precision, as stored embeddings must stay comparable."""

    def __init__(self, config: EngineConfig, task: str) -> None:
        threads = parse_options(OnnxOptions, config.options).threads or config.threads
        config.progress("loading the model")
        source = EncoderWeights(config.directory)
        model = source.config
        width = model.hidden_size
        self._family = family = source.family
        self._padding_id = model.pad_token_id or 0
        self._words = source.read("embeddings.word_embeddings.weight", model.vocab_size, width)
        self._positions = source.read("embeddings.position_embeddings.weight", model.max_position_embeddings, width)
        if family.has_token_types:
            self._types = source.read("embeddings.token_type_embeddings.weight", model.type_vocab_size, width)
        if family.has_relative_bias:
            shape = (model.relative_attention_num_buckets, model.num_attention_heads)
            self._bucket_bias = source.read("encoder.relative_attention_bias.weight", *shape)
        self._head = None
        if task == RERANK:
            self._head = (source.linear(family.head[0], width, width), source.linear(family.head[1], width, 1))
        graph = EncoderGraph(source)
        self._session = _session(graph, threads)
        unused_positions = self._padding_id + 1 if family.counts_from_padding_id else 0
        self.info = EncoderInfo(
            vocab_size=model.vocab_size,
            max_context=model.max_position_embeddings - unused_positions,
            width=width,
            step_tokens=default_step_tokens(sum(weight.size for weight in graph.weights.values()), threads),
        )

    def encode(self, tokens: Integers, token_types: Integers, lengths: Integers) -> Floats:
        longest = tokens.shape[1]
        is_token = np.arange(longest) < lengths[:, None]
        embeddings = self._words[tokens[is_token]]
        if self._family.has_token_types:
            embeddings += self._types[token_types[is_token]]
        embeddings += self._positions[self._position_ids(tokens)[is_token]]
        to_padded = is_token.cumsum().reshape(tokens.shape) - 1
        inputs = {
            "embeddings": embeddings,
            "lengths": lengths.astype(np.int32),
            "to_padded": to_padded,
            "to_packed": np.flatnonzero(is_token),
        }
        if self._family.has_relative_bias:
            inputs["position_bias"] = self._position_bias(longest)
        packed: Floats = self._session.run(None, inputs)[0]
        if self._head is None:
            states: Floats = packed[to_padded]
            return states
        (matrix, bias), (output_matrix, output_bias) = self._head
        pooled = packed[to_padded[:, 0]] @ matrix + bias
        activated = np.maximum(pooled, 0) if self._family.head_has_relu else np.tanh(pooled)
        logits: Floats = activated @ output_matrix + output_bias
        return logits

    def _position_ids(self, tokens: Integers) -> Integers:
        if not self._family.counts_from_padding_id:
            return np.broadcast_to(np.arange(tokens.shape[1]), tokens.shape)
        is_counted = tokens != self._padding_id
        positions: Integers = is_counted.cumsum(axis=1) * is_counted + self._padding_id
        return positions

    def _position_bias(self, length: int) -> Floats:
        """Of the shape (1, heads, queries, keys)."""
        offsets = np.arange(length) - np.arange(length)[:, None]
        distances = np.abs(offsets)
        growth = np.log2(np.maximum(distances / _EXACT_DISTANCES, 1)) / np.log2(_MAX_DISTANCE / _EXACT_DISTANCES)
        far_buckets = _EXACT_DISTANCES + (growth * (_BUCKETS_EACH_WAY - _EXACT_DISTANCES)).astype(np.int64)
        buckets = np.where(distances < _EXACT_DISTANCES, distances, np.minimum(far_buckets, _BUCKETS_EACH_WAY - 1))
        buckets += _BUCKETS_EACH_WAY * (offsets > 0)
        bias: Floats = np.take(self._bucket_bias.T, buckets, axis=1)[None]
        return bias


def _session(graph: EncoderGraph, threads: int) -> Any:
    options = session_options(threads)
    # The session copies these, so they need last only until it is made.
    values = [onnxruntime.OrtValue.ortvalue_from_numpy(weight) for weight in graph.weights.values()]
    options.add_external_initializers(list(graph.weights), values)
    return onnxruntime.InferenceSession(graph.model, options, ["CPUExecutionProvider"])
