"""Reads a BERT-like model: its config.json, and its tensors under whatever names its family gives them."""

from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec import Struct

from fleet.generator.engines.onnx.architecture import Count, Positive
from fleet.generator.engines.onnx.checkpoint import Checkpoint
from fleet.generator.errors import ModelError
from fleet.generator.fetch import CONFIG, read_json
from fleet.generator.task_engine import Floats


class Family(NamedTuple):
    """The names of a family's layers, and how it differs from BERT."""

    prefix: str = "bert."  # of every tensor of the encoder, in a checkpoint that also has a head
    layers: str = "encoder.layer"
    query_key_value: tuple[str, ...] = ("attention.self.query", "attention.self.key", "attention.self.value")
    attention_output: str = "attention.output.dense"
    attention_norm: str = "attention.output.LayerNorm"
    up: str = "intermediate.dense"
    down: str = "output.dense"
    output_norm: str = "output.LayerNorm"
    head: tuple[str, str] = ("pooler.dense", "classifier")
    head_has_relu: bool = False  # in place of tanh
    has_token_types: bool = True
    counts_from_padding_id: bool = False  # Positions start after the padding token's id, and skip that token.
    has_relative_bias: bool = False


_ROBERTA = Family(prefix="roberta.", head=("classifier.dense", "classifier.out_proj"), counts_from_padding_id=True)
_FAMILIES = {
    "bert": Family(),
    "camembert": _ROBERTA,
    "distilbert": Family(
        prefix="distilbert.",
        layers="transformer.layer",
        query_key_value=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
        attention_output="attention.out_lin",
        attention_norm="sa_layer_norm",
        up="ffn.lin1",
        down="ffn.lin2",
        output_norm="output_layer_norm",
        head=("pre_classifier", "classifier"),
        head_has_relu=True,
        has_token_types=False,
    ),
    "mpnet": _ROBERTA._replace(
        prefix="mpnet.",
        query_key_value=("attention.attn.q", "attention.attn.k", "attention.attn.v"),
        attention_output="attention.attn.o",
        attention_norm="attention.LayerNorm",
        has_token_types=False,
        has_relative_bias=True,
    ),
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
}
_DISTILBERT_KEYS = {
    "dim": "hidden_size",
    "hidden_dim": "intermediate_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "activation": "hidden_act",
}
# Early checkpoints have TensorFlow's names for the parameters of a norm.
_OLD_NAMES = {"LayerNorm.weight": "LayerNorm.gamma", "LayerNorm.bias": "LayerNorm.beta"}


class EncoderConfig(Struct, frozen=True, kw_only=True):
    """The keys of config.json that the encoder depends on."""

    vocab_size: Count
    hidden_size: Count
    intermediate_size: Count
    num_hidden_layers: Count
    num_attention_heads: Count
    max_position_embeddings: Count
    type_vocab_size: Count = 2
    pad_token_id: int | None = 1
    hidden_act: str = "gelu"
    layer_norm_eps: Positive = 1e-12
    position_embedding_type: str = "absolute"
    relative_attention_num_buckets: Count = 32
    is_decoder: bool = False


class EncoderWeights:
    """Refuses whatever the graph would not compute exactly as transformers does."""

    def __init__(self, directory: Path) -> None:
        given = read_json(directory / CONFIG)
        kind = str(given.get("model_type"))
        if kind not in _FAMILIES:
            raise _unsupported(f"the model type {kind!r} (it has {', '.join(_FAMILIES)})")
        if given.get("auto_map") or given.get("quantization_config"):
            raise _unsupported("a model that is quantized, or that has code of its own")
        if kind == "distilbert":
            given |= {common: given[own] for own, common in _DISTILBERT_KEYS.items() if own in given}
        try:
            self.config = msgspec.convert(given, EncoderConfig)
        except msgspec.ValidationError as error:
            raise ModelError(f"{directory / CONFIG}: {error}") from None
        if self.config.hidden_act != "gelu":
            raise _unsupported(f"the activation {self.config.hidden_act!r}")
        if self.config.position_embedding_type != "absolute" or self.config.is_decoder:
            raise _unsupported("this kind of attention")
        self.family = _FAMILIES[kind]
        self._checkpoint = Checkpoint(directory)

    def read(self, name: str, *shape: int) -> Floats:
        old_name = name
        for new, old in _OLD_NAMES.items():
            old_name = old_name.replace(new, old)
        spellings = (prefix + each for prefix in ("", self.family.prefix) for each in (name, old_name))
        return self._checkpoint.read(next((each for each in spellings if each in self._checkpoint), name), *shape)

    def linear(self, name: str, inputs: int, outputs: int) -> tuple[Floats, Floats]:
        """The matrix, of the shape (inputs, outputs), and the bias."""
        return self.read(f"{name}.weight", outputs, inputs).T, self.read(f"{name}.bias", outputs)


def _unsupported(what: str) -> ModelError:
    return ModelError(f"the onnx engine cannot embed or rerank with {what}: use --engine transformers")
