"""The models whose files a frontend has read. A model is read at its first request, off the event loop."""

import asyncio
import logging
from collections.abc import Callable, Iterable
from concurrent.futures import Executor
from typing import Generic, TypeVar

from frontends.api.errors import ApiError
from ipc.settings.generation import LocalModel

Loaded = TypeVar("Loaded")
log = logging.getLogger(__name__)


class ModelCache(Generic[Loaded]):
    def __init__(self, models: Iterable[LocalModel], load: Callable[[LocalModel], Loaded], threads: Executor) -> None:
        """`load` raises `ValueError` if the model's files cannot be used."""
        self._load = load
        self._threads = threads
        self._models: dict[str, LocalModel] = {}
        self._loaded: dict[LocalModel, Loaded] = {}
        self._loading: dict[LocalModel, asyncio.Future[Loaded]] = {}
        self.set_models(models)

    def set_models(self, models: Iterable[LocalModel]) -> None:
        self._models = {model.name: model for model in models}
        self._loaded = {model: self._loaded[model] for model in self._models.values() if model in self._loaded}

    async def get(self, name: str) -> Loaded | None:
        """None if this machine has no files for the model. Raises `ApiError` if they cannot be used."""
        model = self._models.get(name)
        if model is None:
            return None
        if model not in self._loaded:
            self._loaded[model] = await self._read(model)
        return self._loaded[model]

    async def _read(self, model: LocalModel) -> Loaded:
        loading = self._loading.get(model)
        if loading is None:
            loading = asyncio.get_running_loop().run_in_executor(self._threads, self._load, model)
            loading.add_done_callback(lambda _: self._loading.pop(model))
            self._loading[model] = loading
        try:
            # Shield the read, because other requests wait for it too.
            return await asyncio.shield(loading)
        except ValueError as error:
            log.error("cannot read the files of %s: %s", model.name, error)
            raise ApiError(503, f"The files of {model.name!r} cannot be read.", code="model_failed") from None
