"""From settings to an engine that is ready to compute."""

from collections.abc import Callable
from pathlib import Path

from fleet.generator.engine import Engine, EngineConfig, EngineInfo, ModelError
from fleet.generator.engines.catalog import import_engine
from ipc.settings.generator import BLOCK_TOKENS, GeneratorSettings

_METHODS = ("open", "close", "prefill", "decode")


def load_engine(settings: GeneratorSettings, progress: Callable[[str], None] = lambda text: None) -> Engine:
    config = EngineConfig(
        directory=Path(settings.directory),
        options=settings.engine_options,
        precision=settings.precision,
        threads=settings.threads,
        max_context=settings.max_context,
        max_sequences=settings.batching.max_sequences,
        running_bytes=settings.batching.running_bytes,
        progress=progress,
    )
    kind = import_engine(settings.engine)
    if missing := [name for name in _METHODS if not hasattr(kind, name)]:
        raise ModelError(f"{settings.engine} is not an engine: it lacks {', '.join(missing)}")
    engine: Engine = kind(config)
    info = getattr(engine, "info", None)
    if not isinstance(info, EngineInfo) or info.kv_bytes_per_token < 1:
        raise ModelError(f"{settings.engine} must set `info` to an EngineInfo with a kv_bytes_per_token above 0")
    if info.kv_format and not (hasattr(engine, "save_kv") and hasattr(engine, "load_kv")):
        raise ModelError(f"{settings.engine} has a kv_format, so it needs save_kv and load_kv")
    if settings.role != "any" and not info.kv_format:
        raise ModelError(f"the {settings.engine} engine cannot hand over this model's KV: use plain --generators")
    if settings.max_context and settings.max_context > info.max_context:
        raise ModelError(f"max_context is {settings.max_context}, and the model has only {info.max_context}")
    if config.running_bytes < (least := 2 * BLOCK_TOKENS * info.kv_bytes_per_token):
        raise ModelError(f"batching.running_bytes is {config.running_bytes}, and this model needs at least {least}")
    return engine
