"""The checks that depend on what this machine has: plug-ins, extras and programs."""

import contextlib
import os
import shutil
from collections.abc import Iterable, Iterator

from coordinator.routing.policies.loading import PolicyError, check_policy
from fleet.generator.engines.catalog import check_engine
from fleet.generator.errors import ModelError
from fleet.generator.kv.libraries import check_transport
from fleet.schema.tree import ConfigNode, SettingsError
from fleet.schema.workers import EngineCommand
from fleet.settings.groups import Group
from fleet.settings.load import LoadedSettings
from frontends.generation.text.model import ModelFilesError
from ipc.plugins import add_plugin_dirs, holds_plugin


@contextlib.contextmanager
def errors_at(node: ConfigNode) -> Iterator[None]:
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


def engine_dirs(groups: Iterable[Group]) -> tuple[str, ...]:
    return _plugin_dirs([(group.embedded.engine, group.node.find("engine")) for group in groups if group.embedded])


def check_installed(loaded: LoadedSettings) -> None:
    """Imports each policy, and the generators' engines."""
    add_plugin_dirs(policy_dirs(loaded) + engine_dirs(loaded.groups))
    for policy, node in _policies(loaded):
        with errors_at(node):
            check_policy(policy)
    for group in loaded.groups:
        if entry := group.embedded:
            key = next((key for key in ("engine_options", "engine") if group.node.has(key)), "precision")
            with errors_at(group.node.find(key)):
                check_engine(entry.engine, entry.engine_options, entry.precision)
            if group.role != "any":
                with errors_at(loaded.tree.find("kv_transfer", "transport")):
                    check_transport(loaded.settings.kv_transfer.transport)


def find_programs(entry: EngineCommand) -> dict[str, str | None]:
    """The absolute path of an entry's program and of its wrapper, by name. None for one that does not exist."""
    paths = {}
    for program in (*entry.wrapper[:1], entry.command[0]):
        relative = os.path.join(entry.working_dir or ".", program) if "/" in program else program
        found = shutil.which(relative, path=entry.env.get("PATH"))
        paths[program] = found and os.path.abspath(found)
    return paths


def missing_programs(groups: Iterable[Group]) -> Iterator[SettingsError]:
    for group in groups:
        entry = group.replicas[0].command if group.count.most else None
        if entry is None:
            continue
        node = group.node
        if not os.path.isdir(folder := entry.working_dir or "."):
            yield node.find("working_dir").error(f"{group.name} cannot run in {folder}, which is not a directory")
            continue
        for program, path in find_programs(entry).items():
            if not path and "{" not in program:
                lack = "an executable file" if "/" in program else "on PATH"
                yield node.find("command").error(f"{group.name} needs {program}, which is not {lack}")
