"""The checks that depend on what this machine has: plug-ins, extras, programs and models."""

import contextlib
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from coordinator.routing.policies.loading import PolicyError, check_policy
from fleet.generator.engines.catalog import check_engine, needs_weights
from fleet.generator.errors import ModelError
from fleet.generator.fetch import fetch_model, find_model
from fleet.generator.kv.libraries import check_transport
from fleet.schema.tree import ConfigNode, SettingsError
from fleet.schema.workers import EngineCommand
from fleet.settings.load import LoadedSettings, model_source
from frontends.generation.text.model import ModelFilesError
from frontends.generation.tokenizer import load_model
from ipc.plugins import add_plugin_dirs, holds_plugin
from ipc.settings.generation import LocalModel


@contextlib.contextmanager
def _errors_at(node: ConfigNode) -> Iterator[None]:
    try:
        yield
    except (ModelError, ModelFilesError, PolicyError) as error:
        raise node.error(str(error)) from None


def _policies(loaded: LoadedSettings) -> list[tuple[str, ConfigNode]]:
    routing = loaded.settings.routing
    return [
        (loaded.settings.policy, loaded.tree.find("policy")),
        *((policy, loaded.tree.find("routing", "roles", role)) for role, policy in routing.roles.items()),
        *((policy, loaded.tree.find("routing", "models", model)) for model, policy in routing.models.items()),
    ]


def _plugin_dirs(plugins: list[tuple[str, ConfigNode]]) -> tuple[str, ...]:
    """A plug-in is looked for where a relative path in its place would start: in a file, beside that file."""
    return tuple(sorted({str(node.base) for name, node in plugins if holds_plugin(str(node.base), name)}))


def policy_dirs(loaded: LoadedSettings) -> tuple[str, ...]:
    return _plugin_dirs(_policies(loaded))


def engine_dirs(loaded: LoadedSettings) -> tuple[str, ...]:
    return _plugin_dirs([(loaded.settings.engine, loaded.tree.find("engine"))])


def check_installed(loaded: LoadedSettings) -> None:
    """Imports each policy, and the generators' engine."""
    settings = loaded.settings
    tree = loaded.tree
    add_plugin_dirs(policy_dirs(loaded) + engine_dirs(loaded))
    for policy, node in _policies(loaded):
        with _errors_at(node):
            check_policy(policy)
    if settings.generator_count:
        with _errors_at(tree.find(next((key for key in ("engine_options", "engine") if tree.has(key)), "precision"))):
            check_engine(settings.engine, settings.engine_options, settings.precision)
    if settings.prefill_generators or settings.decode_generators:
        with _errors_at(tree.find("kv_transfer", "transport")):
            check_transport(settings.kv_transfer.transport)


def find_programs(entry: EngineCommand) -> dict[str, str | None]:
    """The absolute path of an entry's program and of its wrapper, by name. None for one that does not exist."""
    paths = {}
    for program in (*entry.wrapper[:1], entry.command[0]):
        relative = os.path.join(entry.working_dir or ".", program) if "/" in program else program
        found = shutil.which(relative, path=entry.env.get("PATH"))
        paths[program] = found and os.path.abspath(found)
    return paths


def missing_programs(loaded: LoadedSettings) -> Iterator[SettingsError]:
    for index, entry in enumerate(loaded.settings.engines):
        node = loaded.tree.find("engines", index)
        if not entry.replicas:
            continue
        if not os.path.isdir(folder := entry.working_dir or "."):
            yield node.find("working_dir").error(f"{entry.name} cannot run in {folder}, which is not a directory")
            continue
        for program, path in find_programs(entry).items():
            if not path and "{" not in program:
                lack = "an executable file" if "/" in program else "on PATH"
                yield node.find("command").error(f"{entry.name} needs {program}, which is not {lack}")


def local_models(loaded: LoadedSettings, progress: Callable[[str], None] | None) -> tuple[LocalModel, ...]:
    """Downloads what is not cached. With no `progress` it downloads nothing, and leaves those models out."""
    settings = loaded.settings
    models = []
    wanted = [(name, source, False) for name, source in settings.tokenizers.items()]
    # A node with no generator of its own still tokenizes for those of other nodes.
    if settings.generator_count or (settings.cluster.is_node and loaded.tree.has("model")):
        wanted = [(str(settings.model), model_source(loaded), True), *(w for w in wanted if w[0] != settings.model)]
    for name, source, generated in wanted:
        with _errors_at(loaded.tree.find("model") if generated else loaded.tree.find("tokenizers", name)):
            weights = generated and bool(settings.generator_count) and needs_weights(settings.engine)
            folder: Path | None = (
                fetch_model(source, weights=weights, progress=progress)
                if progress
                else find_model(source, weights=weights)
            )
        if folder:
            limit = settings.max_context if generated else None
            models.append(LocalModel(name=name, directory=str(folder), max_context=limit, generated=generated))
            with _errors_at(loaded.tree.find("model") if generated else loaded.tree.find("tokenizers", name)):
                load_model(models[-1])
    return tuple(models)
