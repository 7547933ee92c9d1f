"""The `transformers` engine for embeddings and reranking."""

import inspect

import torch
import transformers

from fleet.generator.engine import EngineConfig
from fleet.generator.engines.catalog import TransformersOptions, parse_options
from fleet.generator.engines.transformers.loading import load_model, open_device
from fleet.generator.task_engine import EncoderInfo, Floats, Integers, default_step_tokens
from ipc.generation.tasks import RERANK

_GPU_STEP_TOKENS = 16384


class TransformersEncoder:
    """An `Encoder`, for any model that transformers loads with no remote code."""

    def __init__(self, config: EngineConfig, task: str) -> None:
        options = parse_options(TransformersOptions, config.options)
        threads = options.threads or config.threads
        torch.set_num_threads(threads)
        self._device = open_device(options.device, config.index)
        self._is_reranker = task == RERANK
        is_on_cpu = self._device.type == "cpu"
        config.progress(f"loading the model onto {self._device}")
        kind = transformers.AutoModelForSequenceClassification if self._is_reranker else transformers.AutoModel
        self._model = model = load_model(kind, config, self._device)
        self._takes_token_types = "token_type_ids" in inspect.signature(model.forward).parameters
        self.info = EncoderInfo(
            vocab_size=model.config.vocab_size,
            max_context=getattr(model.config, "max_position_embeddings", 2**31),
            width=model.config.hidden_size,
            step_tokens=default_step_tokens(model.num_parameters(), threads) if is_on_cpu else _GPU_STEP_TOKENS,
        )

    def encode(self, tokens: Integers, token_types: Integers, lengths: Integers) -> Floats:
        is_token = torch.arange(tokens.shape[1]) < torch.from_numpy(lengths)[:, None]
        # A decoder's classifier finds each row's last token by the padding id.
        padded = torch.from_numpy(tokens).where(is_token, self._model.config.pad_token_id or 0)
        inputs = {"input_ids": padded, "attention_mask": is_token.long()}
        if self._takes_token_types:
            inputs["token_type_ids"] = torch.from_numpy(token_types)
        with torch.inference_mode():
            output = self._model(**{name: values.to(self._device) for name, values in inputs.items()})
        result: Floats = (output.logits if self._is_reranker else output.last_hidden_state).float().cpu().numpy()
        return result
