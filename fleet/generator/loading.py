"""From settings to an engine that is ready to compute."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from fleet.generator.engine import Engine, EngineConfig, EngineInfo, ModelError
from fleet.generator.engines.catalog import import_engine
from fleet.generator.kv.libraries import import_library, library_of
from fleet.generator.task_engine import Encoder
from fleet.generator.tasks.core import TaskRunner
from fleet.generator.tasks.encoding import EncodeRunner
from fleet.generator.tasks.heads import EmbeddingHead, ScoreHead
from fleet.generator.tasks.rendering import RenderRunner
from ipc.generation.messages import GENERATE
from ipc.generation.tasks import EMBED, IMAGE, VIDEO
from ipc.settings.generator import BLOCK_TOKENS, GeneratorSettings

_METHODS = ("open", "close", "prefill", "decode")


def load_engine(settings: GeneratorSettings, progress: Callable[[str], None] = lambda text: None) -> Engine:
    if library := library_of(settings):
        import_library(library)  # It takes seconds, in which the main loop would send no heartbeat.
    config = _config(settings, progress)
    engine: Engine = _engine_class(settings, GENERATE, _METHODS)(config)
    info = getattr(engine, "info", None)
    if not isinstance(info, EngineInfo) or info.kv_bytes_per_token < 1:
        raise ModelError(f"{settings.engine} must set `info` to an EngineInfo with a kv_bytes_per_token above 0")
    if info.kv_format and not (hasattr(engine, "save_kv") and hasattr(engine, "load_kv")):
        raise ModelError(f"{settings.engine} has a kv_format, so it needs save_kv and load_kv")
    if settings.role != "any" and not info.kv_format:
        raise ModelError(f"the {settings.engine} engine cannot hand over this model's KV: use plain --generators")
    _check_context(settings, info.max_context)
    if config.running_bytes < (least := 2 * BLOCK_TOKENS * info.kv_bytes_per_token):
        raise ModelError(f"batching.running_bytes is {config.running_bytes}, and this model needs at least {least}")
    return engine


def load_runner(settings: GeneratorSettings, task: str, progress: Callable[[str], None]) -> TaskRunner:
    """For a task other than generating text."""
    if settings.role != "any":
        raise ModelError(f"this model's task is {task!r}, which has no prefill and decode: use plain --generators")
    config = _config(settings, progress)
    if task in (IMAGE, VIDEO):
        return RenderRunner(_engine_class(settings, task, ("check", "render"))(config, task))
    encoder: Encoder = _engine_class(settings, task, ("encode",))(config, task)
    _check_context(settings, encoder.info.max_context)
    head = EmbeddingHead(config.directory, encoder.info.width) if task == EMBED else ScoreHead(config.directory)
    return EncodeRunner(encoder, head, settings.batching.prefill_chunk or encoder.info.step_tokens)


def _config(settings: GeneratorSettings, progress: Callable[[str], None]) -> EngineConfig:
    return EngineConfig(
        directory=Path(settings.directory),
        options=settings.engine_options,
        precision=settings.precision,
        threads=settings.threads,
        max_context=settings.max_context,
        max_sequences=settings.batching.max_sequences,
        running_bytes=settings.batching.running_bytes,
        progress=progress,
        tensor_pages=bool(library_of(settings)),
        index=settings.index or 0,
    )


def _engine_class(settings: GeneratorSettings, task: str, methods: Iterable[str]) -> Any:
    kind = import_engine(settings.engine, task)
    if missing := [name for name in methods if not hasattr(kind, name)]:
        purpose = "" if task == GENERATE else f" for the task {task!r}"
        raise ModelError(f"{settings.engine} is not an engine{purpose}: it lacks {', '.join(missing)}")
    return kind


def _check_context(settings: GeneratorSettings, model_context: int) -> None:
    if settings.max_context and settings.max_context > model_context:
        raise ModelError(f"max_context is {settings.max_context}, and the model has only {model_context}")
