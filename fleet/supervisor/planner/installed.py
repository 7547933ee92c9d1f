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
from fleet.schema.tree import ConfigNode, SettingsError
from fleet.schema.workers import EngineCommand
from fleet.settings.load import LoadedSettings, model_source
from ipc.settings.generation import LocalModel


@contextlib.contextmanager
def _errors_at(node: ConfigNode) -> Iterator[None]:
    try:
        yield
    except (ModelError, PolicyError) as error:
        raise node.error(str(error)) from None


def check_installed(loaded: LoadedSettings) -> None:
    settings = loaded.settings
    tree = loaded.tree
    policies = {("policy",): settings.policy} | {("routing", "roles", k): v for k, v in settings.routing.roles.items()}
    for path, policy in (policies | {("routing", "models", k): v for k, v in settings.routing.models.items()}).items():
        with _errors_at(tree.find(*path)):
            check_policy(policy)
    if settings.generator_count:
        with _errors_at(tree.find(next((key for key in ("engine_options", "engine") if tree.has(key)), "precision"))):
            check_engine(settings.engine, settings.engine_options, settings.precision)


def find_program(entry: EngineCommand) -> str | None:
    """The absolute path of the program that an entry runs, if it exists."""
    program = entry.command[0]
    if "/" in program:
        program = os.path.join(entry.working_dir or ".", program)
    found = shutil.which(program, path=entry.env.get("PATH"))
    return found and os.path.abspath(found)


def missing_programs(loaded: LoadedSettings) -> Iterator[SettingsError]:
    for index, entry in enumerate(loaded.settings.engines):
        program = entry.command[0]
        folder = entry.working_dir or "."
        node = loaded.tree.find("engines", index)
        if not entry.replicas or "{" in program:
            continue
        if not os.path.isdir(folder):
            yield node.find("working_dir").error(f"{entry.name} cannot run in {folder}, which is not a directory")
        elif not find_program(entry):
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
    return tuple(models)
