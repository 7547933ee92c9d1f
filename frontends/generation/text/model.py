"""What a frontend reads from a model's folder. It is all data: none of the model's code runs."""

import json
import os
from pathlib import Path
from typing import Any

import msgspec
from tokenizers import Tokenizer

from frontends.generation.text.defaults import SamplingDefaults, read_defaults
from frontends.generation.text.detokenizer import Pieces
from frontends.generation.text.markup import REASONING_MARKERS, ReasoningMarkers, tool_format_of
from frontends.generation.text.template import ChatTemplate, TemplateError, TemplateRefusal
from ipc.settings.generation import LocalModel

_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")
_UNKNOWN_CONTEXT = 2**17
_SAMPLE_CHARACTERS = 2**15
_LONG_CHARACTERS = 2**19  # A longer text is always counted in samples first, since it may take much memory.
# The most by which a cut through a text can raise its count of tokens.
_TOKENS_PER_CUT = 64


class ModelFilesError(ValueError):
    """A model's folder cannot be used."""


class TextModel:
    """Safe to use from several threads."""

    def __init__(self, model: LocalModel) -> None:
        self.name = model.name
        self._folder = Path(model.directory)
        self._tokenizer = load_tokenizer(self._folder)
        self.pieces = Pieces(self._tokenizer)
        config = self._read("config.json")
        config |= config.get("text_config") or {}
        tokenizer_config = self._read("tokenizer_config.json")
        special_tokens = _special_tokens(self._read("special_tokens_map.json")) | _special_tokens(tokenizer_config)
        self.added_tokens = {token.content: id_ for id_, token in self._tokenizer.get_added_tokens_decoder().items()}
        sources = self._template_sources(tokenizer_config)
        self.template = self._load_template(sources.get("default"), special_tokens, try_out=model.generated)
        # For chats with tools. Some models have a second template for those.
        self.tool_template = self._load_template(sources.get("tool_use"), special_tokens, False) or self.template
        self.tool_format = tool_format_of(self.tool_template) if self.tool_template and model.generated else None
        self.reasoning_markers = self._find_reasoning_markers()
        generation_config = self._read("generation_config.json")
        self.defaults = self._load_defaults(generation_config) if model.generated else SamplingDefaults()
        limits = [model.max_context, *map(config.get, _CONTEXT_KEYS), tokenizer_config.get("model_max_length")]
        # Tokenizers with no limit of their own give 1e30.
        self.max_context: int = next((n for n in limits if type(n) is int and 0 < n < 2**31), _UNKNOWN_CONTEXT)
        size = config.get("vocab_size")
        self.vocab_size: int = size if type(size) is int else self._tokenizer.get_vocab_size()
        ends = [generation_config.get("eos_token_id"), config.get("eos_token_id")]
        ends.append(self._tokenizer.token_to_id(special_tokens.get("eos_token", "")))
        self.end_tokens = frozenset(
            token for end in ends for token in (end if isinstance(end, list) else [end]) if type(token) is int
        )

    def most_tokens(self, text: str, limit: int) -> int | None:
        """A bound on the text's tokens. None for a text far beyond `limit`, at a cost that depends on the limit."""
        if len(text) <= max(_SAMPLE_CHARACTERS, min(6 * limit, _LONG_CHARACTERS)):
            return len(text.encode())
        at_least = at_most = 0
        for start in range(0, len(text), _SAMPLE_CHARACTERS):
            count = len(self.encode(text[start : start + _SAMPLE_CHARACTERS], add_special_tokens=False))
            at_least += count - _TOKENS_PER_CUT
            at_most += count + _TOKENS_PER_CUT
            if at_least > limit:
                return None
        return at_most

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        # Use the batch call: unlike `encode`, it releases the interpreter's lock.
        ids: list[int] = self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        return ids

    def spelling(self, token: int) -> str:
        return self._tokenizer.id_to_token(token) or ""

    def _load_defaults(self, generation_config: dict[str, Any]) -> SamplingDefaults:
        try:
            return read_defaults(generation_config)
        except msgspec.ValidationError as error:
            raise ModelFilesError(f"{self._folder / 'generation_config.json'} has a bad value: {error}") from None

    def _find_reasoning_markers(self) -> ReasoningMarkers | None:
        source = self.template.source if self.template else ""
        known = (each for each in REASONING_MARKERS if each.closing in source or each.closing in self.added_tokens)
        return next(known, None)

    def _template_sources(self, tokenizer_config: dict[str, Any]) -> dict[str, object]:
        source = (
            self._read_text("chat_template.jinja")
            or tokenizer_config.get("chat_template")
            or self._read("chat_template.json").get("chat_template")
        )
        if isinstance(source, list):
            return {str(entry.get("name")): entry.get("template") for entry in source if isinstance(entry, dict)}
        return {"default": source}

    def _load_template(self, source: object, special_tokens: dict[str, str], try_out: bool) -> ChatTemplate | None:
        if source is None:
            return None
        try:
            if not isinstance(source, str):
                raise TemplateError("it is not a string")
            template = ChatTemplate(source, special_tokens)
            if try_out:
                template.render([{"role": "user", "content": "Hello"}], {})
        except TemplateRefusal:
            pass  # The template works, but refuses this conversation.
        except TemplateError as error:
            raise ModelFilesError(f"the chat template in {self._folder} is broken: {error}") from None
        return template

    def _read_text(self, name: str) -> str | None:
        try:
            return (self._folder / name).read_text(encoding="utf-8-sig")
        except FileNotFoundError:
            return None
        except (OSError, ValueError) as error:
            raise ModelFilesError(f"cannot read {self._folder / name}: {error}") from None

    def _read(self, name: str) -> dict[str, Any]:
        text = self._read_text(name)
        try:
            content = {} if text is None else json.loads(text)
        except ValueError as error:
            raise ModelFilesError(f"{self._folder / name} is not JSON: {error}") from None
        if not isinstance(content, dict):
            raise ModelFilesError(f"{self._folder / name} must hold a JSON object")
        return content


def load_tokenizer(folder: Path) -> Tokenizer:
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # or every frontend starts a thread per core
    path = folder / "tokenizer.json"
    try:
        tokenizer: Tokenizer = Tokenizer.from_file(str(path))
    except Exception as error:  # The library raises nothing more specific.
        raise ModelFilesError(f"cannot load {path}: {error}") from None
    # Turn truncation and padding off, because some files keep those settings from training.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _special_tokens(config: dict[str, Any]) -> dict[str, str]:
    values = {key: value.get("content") if isinstance(value, dict) else value for key, value in config.items()}
    return {key: value for key, value in values.items() if key.endswith("_token") and isinstance(value, str)}
