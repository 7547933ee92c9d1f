"""Finds or downloads the files of the models that generators run, and of those that frontends tokenize for."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field

from fleet.generator.engines.catalog import needs_weights
from fleet.generator.fetch import fetch_model, find_model
from fleet.schema.tree import ConfigNode, SettingsError
from fleet.settings.load import LoadedSettings, model_source
from fleet.supervisor.planner.installed import errors_at
from frontends.generation.tokenizer import load_model
from ipc.settings.generation import LocalModel


@dataclass
class ModelFiles:
    """What was found, and what was not."""

    models: dict[str, LocalModel] = field(default_factory=dict)  # by the name that clients use
    folders: dict[str, str] = field(default_factory=dict)  # by group
    errors: dict[str, SettingsError] = field(default_factory=dict)  # by group
    uncached: list[str] = field(default_factory=list)


def model_files(loaded: LoadedSettings, progress: Callable[[str], None] | None) -> ModelFiles:
    """With no `progress` it downloads nothing. Raises `SettingsError` for a tokenizer, but not for a group's model."""
    settings = loaded.settings
    files = ModelFiles()
    checked: set[tuple[str, bool]] = set()
    find = functools.cache(functools.partial(fetch_model, progress=progress) if progress else find_model)

    def add(name: str, source: str, node: ConfigNode, weights: bool | None, limit: int | None, generated: bool) -> str:
        with errors_at(node):
            folder = find(source, weights=weights)
            if folder is None:
                files.uncached.append(source)
                return ""
            model = LocalModel(name=name, directory=str(folder), max_context=limit, generated=generated)
            if (model.directory, generated) not in checked:
                load_model(model)
                checked.add((model.directory, generated))
        if files.models.setdefault(name, model).directory != model.directory:
            raise node.error(f"another entry serves other files as {name}; give one of them another `served_name`")
        return model.directory

    for group in loaded.groups:
        if entry := group.embedded:
            node = group.node.find("model")
            try:
                files.folders[group.name] = add(
                    entry.served,
                    node.folder_or_id(entry.model),
                    node,
                    needs_weights(entry.engine),
                    entry.max_context,
                    True,
                )
            except SettingsError as error:
                files.errors[group.name] = error
    # A node with no generator of its own still tokenizes for those of other nodes.
    if settings.cluster.is_node and loaded.tree.has("model") and not settings.generator_count:
        add(str(settings.model), model_source(loaded), loaded.tree.find("model"), False, settings.max_context, True)
    for name, source in settings.tokenizers.items():
        if name not in files.models:
            add(name, source, loaded.tree.find("tokenizers", name), False, None, False)
    return files
