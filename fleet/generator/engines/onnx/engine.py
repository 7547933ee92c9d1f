"""Runs the graph. Attention takes several new tokens only in a batch of one, so prefill goes a sequence at a time."""

import ctypes
import mmap
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from fleet.generator.engine import EngineConfig, EngineInfo, KvBytes, Page, Prediction
from fleet.generator.engines.catalog import OnnxOptions, parse_options
from fleet.generator.engines.onnx.architecture import read_architecture
from fleet.generator.engines.onnx.graph_cache import cached_graph
from fleet.generator.engines.onnx.kv_rows import KvRows
from ipc.settings.generator import BLOCK_TOKENS

_DEFAULT_SEQUENCES = 32
# Tokens times parameters in a default chunk, for each thread: about a fifth of a second of a current core.
_CHUNK_WORK = 14e9
_MAX_CHUNK = 512


class OnnxEngine:
    """The `onnx` engine. Inputs, KV and logits are bound in place, so a step copies no KV."""

    def __init__(self, config: EngineConfig) -> None:
        threads = parse_options(OnnxOptions, config.options).threads or config.threads
        precision = config.precision or "int8"
        model = read_architecture(config.directory)
        graph = cached_graph(config.directory, model, precision, config.progress)
        config.progress("loading the model")
        self._session = onnxruntime.InferenceSession(graph, session_options(threads), ["CPUExecutionProvider"])
        ctypes.CDLL(None).malloc_trim(0)  # Repacking the weights has freed a copy of them, which glibc would keep.

        buffers = 2 * model.num_hidden_layers
        token_bytes = buffers * model.kv_heads * model.head_size * 4
        chunk_blocks = int(min(_CHUNK_WORK * threads / model.layer_parameters, _MAX_CHUNK)) // BLOCK_TOKENS
        self.info = EngineInfo(
            vocab_size=model.vocab_size,
            max_context=model.max_position_embeddings,
            kv_bytes_per_token=token_bytes,
            kv_format=f"float32[{buffers}, {model.kv_heads}, tokens, {model.head_size}] from {precision} weights",
            max_sequences=config.max_sequences or _DEFAULT_SEQUENCES,
            prefill_chunk=max(1, chunk_blocks) * BLOCK_TOKENS,
        )
        longest = min(config.max_context or 2**31, model.max_position_embeddings, config.running_bytes // token_bytes)
        page_tokens = mmap.PAGESIZE // 64  # A head takes a multiple of 64 bytes, so these fill whole memory pages.
        capacity = (longest // page_tokens + 1) * page_tokens
        self._kv = KvRows(buffers, self.info.max_sequences, model.kv_heads, capacity, model.head_size)
        self._cos, self._sin = model.rotary_tables(capacity)
        self._logits = np.empty((self.info.max_sequences, model.vocab_size), np.float32)
        self._bindings: dict[tuple[int, int], Any] = {}

    def open(self, sequence: int) -> None:
        self._kv.open(sequence)

    def close(self, sequence: int) -> None:
        self._kv.close(sequence)

    def prefill(self, sequence: int, tokens: Sequence[int]) -> Prediction:
        # Pad a chunk of one token to two; the next token overwrites the padding. Attention has another kernel for
        # a single token, which rounds differently, so in int8 the text would depend on how the prompt was chunked.
        padding = [0] if len(tokens) == 1 else []
        last = self._kv.reserve(sequence, len(tokens)) + len(padding) - 1
        row_tokens = np.array([[*tokens, *padding]], np.int64)
        self._run(self._kv.rows[sequence], row_tokens, np.array([last], np.int32), len(tokens) - 1)
        return self._logits[:1].copy()

    def decode(self, sequences: Sequence[int], tokens: Sequence[int]) -> Prediction:
        rows = self._kv.gather(sequences)
        row_tokens = np.empty((len(rows), 1), np.int64)
        last_positions = np.empty(len(rows), np.int32)
        row_tokens[rows, 0] = tokens
        last_positions[rows] = [self._kv.reserve(sequence, 1) - 1 for sequence in sequences]
        self._run(0, row_tokens, last_positions, 0)
        return self._logits[rows]

    def save_kv(self, sequence: int, start: int, end: int) -> Page:
        return Page(self._kv.save(sequence, start, end))

    def load_kv(self, sequence: int, pages: Sequence[KvBytes]) -> None:
        for page in pages:
            self._kv.load(sequence, page)

    def _run(self, first_row: int, tokens: NDArray[np.int64], last_positions: NDArray[np.int32], column: int) -> None:
        binding = self._binding(first_row, len(tokens))
        inputs: dict[str, NDArray[Any]] = {
            "tokens": tokens,
            "last_positions": last_positions,
            "longest": last_positions.max(keepdims=True) + 1,
            "column": np.array([column], np.int64),
        }
        for name, values in inputs.items():
            binding.bind_input(name, *_in_place(values))
        self._session.run_with_iobinding(binding)

    def _binding(self, first_row: int, rows: int) -> Any:
        """The I/O binding for these rows. Bindings are cached, as making one takes much of a small model's step."""
        if (binding := self._bindings.get((first_row, rows))) is None:
            binding = self._bindings[first_row, rows] = self._session.io_binding()
            binding.bind_input("cos", *_in_place(self._cos))
            binding.bind_input("sin", *_in_place(self._sin))
            binding.bind_output("logits", *_in_place(self._logits[:rows, None]))
            for number, buffer in enumerate(self._kv.buffers[:, first_row : first_row + rows]):
                binding.bind_input(f"past.{number}", *_in_place(buffer))
                binding.bind_output(f"present.{number}", *_in_place(buffer))
        return binding


def _in_place(values: NDArray[Any]) -> tuple[str, int, Any, tuple[int, ...], int]:
    return "cpu", 0, values.dtype.type, values.shape, values.ctypes.data


def session_options(threads: int) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.inter_op_num_threads = 1
    options.enable_mem_pattern = False  # The memory planner would keep a plan for every batch and chunk size.
    options.log_severity_level = 3
    # Idle threads sleep. The cores are shared with the frontends, so a spinning thread would delay the working ones.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    # On an x86 with no VNNI, the product of unsigned and signed bytes overflows. This makes the weights unsigned there.
    options.add_session_config_entry("session.x64quantprecision", "1")
    return options
