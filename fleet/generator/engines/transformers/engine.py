"""Loads the model, and sees from a first forward pass what kind of state it keeps."""

from collections.abc import Sequence

import torch
import transformers

from fleet.generator.engine import EngineConfig, EngineInfo, KvBytes, Page, Prediction
from fleet.generator.engines.catalog import TransformersOptions, parse_options
from fleet.generator.engines.transformers.attention import AttentionSequences, is_per_token
from fleet.generator.engines.transformers.forward import Forward
from fleet.generator.engines.transformers.loading import load_model, open_device
from fleet.generator.engines.transformers.recurrent import RecurrentSequences
from ipc.settings.generator import BLOCK_TOKENS

# Tokens times parameters in a default chunk, for each CPU thread.
_CHUNK_WORK = 9e9
_MAX_CHUNK = 1024


class TransformersEngine:
    """The `transformers` engine."""

    def __init__(self, config: EngineConfig) -> None:
        options = parse_options(TransformersOptions, config.options)
        threads = options.threads or config.threads
        torch.set_num_threads(threads)
        device = open_device(options.device, config.index)
        config.progress(f"loading the model onto {device}")
        forward = Forward(load_model(transformers.AutoModelForCausalLM, config, device))
        logits, cache = forward([[0]], None)
        tensor_pages = config.tensor_pages and device.type in ("cpu", "cuda")
        self._sequences = (
            AttentionSequences(forward, cache, tensor_pages) if is_per_token(cache, 1) else RecurrentSequences(forward)
        )
        chunk = _CHUNK_WORK * threads / forward.model.num_parameters() if device.type == "cpu" else _MAX_CHUNK
        context = getattr(forward.model.config.get_text_config(), "max_position_embeddings", None)
        self.info = EngineInfo(
            vocab_size=logits.shape[1],
            max_context=context if context and context > 0 else 2**31,
            kv_bytes_per_token=self._sequences.kv_bytes_per_token,
            kv_format=self._sequences.kv_format,
            max_sequences=config.max_sequences or (32 if device.type == "cpu" else 128),
            prefill_chunk=max(1, int(min(chunk, _MAX_CHUNK)) // BLOCK_TOKENS) * BLOCK_TOKENS,
            page_device=str(forward.device) if tensor_pages else "",
        )

    def open(self, sequence: int) -> None:
        self._sequences.open(sequence)

    def close(self, sequence: int) -> None:
        self._sequences.close(sequence)

    def prefill(self, sequence: int, tokens: Sequence[int]) -> Prediction:
        return self._sequences.prefill(sequence, tokens)

    def decode(self, sequences: Sequence[int], tokens: Sequence[int]) -> Prediction:
        return self._sequences.decode(sequences, tokens)

    def save_kv(self, sequence: int, start: int, end: int) -> Page:
        return self._sequences.save_kv(sequence, start, end)

    def load_kv(self, sequence: int, pages: Sequence[KvBytes]) -> None:
        self._sequences.load_kv(sequence, pages)
