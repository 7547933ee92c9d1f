"""The planner's part in an upgrade: Fleet's own processes are replaced, and HTTP engines are not."""

import importlib
import pkgutil
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from fleet.generator.engines.catalog import import_engine
from fleet.settings.load import LoadedSettings
from fleet.supervisor.core.specs import Group, Plan, ProcessSpec
from fleet.supervisor.errors import StartError
from fleet.supervisor.planner.digest import digest_of
from ipc.generation.tasks import task_of


def check_imports(loaded: LoadedSettings, folders: Mapping[str, str]) -> None:
    """Imports what `check_starts` does not run: the cluster's code and the generators' engines.

    `folders` has the model's folder of each group whose engine is to be imported too.
    """
    if loaded.settings.cluster.active:
        _try_import("coordinator", partial(importlib.import_module, "coordinator.cluster.start"))
    if loaded.settings.cluster.is_node:
        _try_import("coordinator", partial(_import_package, "coordinator.cluster.nodes"))
    for group in loaded.groups:
        if group.embedded and group.name in folders:
            engine = group.embedded.engine
            _try_import(f"engine {engine}", partial(import_engine, engine, task_of(Path(folders[group.name]))))


def _import_package(name: str) -> None:
    for module in pkgutil.iter_modules(importlib.import_module(name).__path__, f"{name}."):
        importlib.import_module(module.name)


def _try_import(name: str, load: Callable[[], object]) -> None:
    try:
        load()
    except Exception as error:
        raise StartError(f"the installed {name} cannot be imported: {type(error).__name__}: {error}") from None


def for_upgrades(plan: Plan, upgrades: int) -> Plan:
    """Makes the count of upgrades part of the digest of each of Fleet's own processes."""

    def counted(spec: ProcessSpec) -> ProcessSpec:
        return replace(spec, digest=digest_of((spec.digest, upgrades))) if upgrades and not spec.command else spec

    groups = tuple(replace(group, replicas=tuple(map(counted, group.replicas))) for group in plan.groups)
    return replace(plan, processes=tuple(map(counted, plan.processes)), groups=groups)


def keep_engines(
    groups: tuple[Group, ...], digests: dict[str, tuple[str, str]], warnings: list[str], *, is_upgrade: bool
) -> tuple[Group, ...]:
    """Keeps an engine's digest if only the new release has changed its command. Updates `digests` and `warnings`."""

    def kept(spec: ProcessSpec) -> ProcessSpec:
        if not spec.command:
            return spec
        planned, running = digests.get(spec.name, (spec.digest, spec.digest))
        if planned != spec.digest and not is_upgrade:
            running = spec.digest
        digests[spec.name] = spec.digest, running
        return replace(spec, digest=running)

    result = tuple(replace(group, replicas=tuple(map(kept, group.replicas))) for group in groups)
    changed = [old.name for old, new in zip(groups, result, strict=True) if old != new]
    if changed and is_upgrade:
        warnings.append(f"this release has another command for {', '.join(changed)}; `fleetctl reload` applies it")
    return result
