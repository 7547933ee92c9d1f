"""What a frontend reads from the folder of a model that embeds or reranks."""

import json
from pathlib import Path
from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta, Struct

from frontends.generation.text.model import ModelFilesError, load_tokenizer
from ipc.generation.tasks import RERANK, EncoderInput
from ipc.settings.generation import LocalModel

T = TypeVar("T", bound=Struct)

_UNKNOWN_CONTEXT = 512
_CHARACTERS_PER_TOKEN = 8  # a generous first guess at how much of a text fills the context
_MAX_CHARACTERS = 2**17  # unless the context is long
# The most by which a cut through a text can change the tokens before it.
_TOKENS_PER_CUT = 64

_Limit = Annotated[int, Meta(ge=1)] | None


class _ModelConfig(Struct):
    max_position_embeddings: int | None = None


class _TokenizerConfig(Struct):
    model_max_length: float | None = None  # 1e30 for a tokenizer with no limit


class _SentenceConfig(Struct):
    max_seq_length: _Limit = None
    do_lower_case: bool = False


class _Prompts(Struct):
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None


class _Pooling(Struct):
    include_prompt: bool = True


class EncoderModel:
    """Safe to use from several threads. It adds special tokens by itself, so that the caller can truncate first."""

    def __init__(self, model: LocalModel, task: str) -> None:
        folder = Path(model.directory)
        self.name = model.name
        self.task = task
        self._tokenizer = load_tokenizer(folder)
        sentence_config = _read(folder / "sentence_bert_config.json", _SentenceConfig)
        self._lower_case = sentence_config.do_lower_case
        self.max_context: int = model.max_context or sentence_config.max_seq_length or _own_context(folder)
        self._first_characters = _CHARACTERS_PER_TOKEN * (self.max_context + _TOKENS_PER_CUT)
        self.max_characters = max(_MAX_CHARACTERS, 2 * self._first_characters)  # No more of a text is ever read.
        prompts = _read(folder / "config_sentence_transformers.json", _Prompts)
        self.prompts = {name: text or "" for name, text in prompts.prompts.items()}
        self.default_prompt_name = prompts.default_prompt_name
        self.pools_prompts = all(_read(path, _Pooling).include_prompt for path in folder.glob("*_Pooling/config.json"))
        self._learn_special_tokens()

    def tokenize(self, text: str) -> tuple[list[int], bool]:
        """The tokens, with no special ones, and whether they are the whole text.

        It stops soon after the context is full, so its cost depends on the context and not on the text.
        """
        characters = self._first_characters
        while True:
            start = text[:characters].lower() if self._lower_case else text[:characters]
            # Use the batch call: unlike `encode`, it releases the interpreter's lock.
            tokens = self._tokenizer.encode_batch_fast([start], add_special_tokens=False)[0].ids
            if len(text) <= characters:
                return tokens, True
            if len(tokens) > self.max_context + _TOKENS_PER_CUT or characters == self.max_characters:
                return tokens, False
            characters = min(4 * characters, self.max_characters)

    def single(self, tokens: list[int]) -> EncoderInput:
        return EncoderInput([*self._before, *tokens, *self._after])

    def pair(self, first: list[int], second: list[int]) -> EncoderInput:
        tokens = [*self._before, *first, *self._between, *second, *self._after]
        typed = self._typed_special_tokens
        return EncoderInput(tokens, 0 if typed is None else typed + len(second))

    def _learn_special_tokens(self) -> None:
        """Sees from an example where the tokenizer puts them, and which have the second token type."""
        example = self._tokenizer.encode("a", "b" if self.task == RERANK else None)
        places = [place for place, is_special in enumerate(example.special_tokens_mask) if not is_special]
        first_length = len(self.tokenize("a")[0])
        if not 0 < first_length <= len(places) - (self.task == RERANK):
            raise ModelFilesError(f"the tokenizer of {self.name} gives no tokens for a plain text")
        self._before = example.ids[: places[0]]
        self._after = example.ids[places[-1] + 1 :]
        self._between = example.ids[places[first_length - 1] + 1 : places[first_length]] if self.task == RERANK else []
        self.special_tokens = len(example.ids) - len(places)  # in each input
        second_length = len(places) - first_length
        self._typed_special_tokens = example.type_ids.count(1) - second_length if 1 in example.type_ids else None


def _own_context(folder: Path) -> int:
    limits = (
        _read(folder / "config.json", _ModelConfig).max_position_embeddings,
        _read(folder / "tokenizer_config.json", _TokenizerConfig).model_max_length,
    )
    return min((int(limit) for limit in limits if limit and 0 < limit < 2**31), default=_UNKNOWN_CONTEXT)


def _read(path: Path, shape: type[T]) -> T:
    try:
        return msgspec.convert(json.loads(path.read_bytes()), shape)
    except FileNotFoundError:
        return shape()
    except (OSError, ValueError) as error:
        raise ModelFilesError(f"cannot read {path}: {error}") from None
