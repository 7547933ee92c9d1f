"""Checks aliases, fallbacks and keys against the settings' models, and puts them in the form that children take."""

from collections.abc import Iterable, Iterator

from fleet.schema.settings import Settings
from fleet.schema.tree import ConfigNode
from fleet.settings.groups import Group
from ipc.workers import WorkerSpec


def check_model_names(
    settings: Settings, tree: ConfigNode, groups: tuple[Group, ...], upstreams: tuple[WorkerSpec, ...]
) -> Iterator[str]:
    """Raises for what cannot work, and yields a warning for what is probably a mistake."""
    declared = [group.models for group in groups if group.routed] + [worker.models for worker in upstreams]
    known = {*(model for models in declared for model in models), *(name for g in groups for name in g.adapters)}
    # Some models are known only once their engine answers, or another node reports them.
    is_complete = all(declared) and not settings.cluster.active

    def unknown(models: Iterable[str], user: str, node: ConfigNode) -> Iterator[str]:
        for model in models:
            if model in settings.aliases and model not in known:
                raise node.error(f"{user} must name a model, not the alias {model}")
            if is_complete and model not in known:
                yield f"{node.where}: {user} names {model}, which nothing here serves; the models are {_listed(known)}"

    for alias, target in settings.aliases.items():
        node = tree.find("aliases", alias)
        if isinstance(target, dict) and not any(target.values()):
            raise node.error(f"the alias {alias} needs a model with a weight above 0")
        yield from unknown([target] if isinstance(target, str) else target, f"the alias {alias}", node)
        if alias in known and alias not in _models_of(target):
            yield f"{node.where}: the alias {alias} hides the model of that name, which can no longer be asked for"
    for index, key in enumerate(settings.api_keys):
        models = [model for model in key.models or () if model not in settings.aliases]
        yield from unknown(models, f"the key {key.name}", tree.find("api_keys", index, "models"))
    for model, fallbacks in settings.fallbacks.items():
        node = tree.find("fallbacks", model)
        yield from unknown((model, *fallbacks), "`fallbacks`", node)
        if loop := _loop_from(model, settings.fallbacks):
            raise node.error(f"the fallbacks form a loop: {' -> '.join(loop)}")


def plain_aliases(settings: Settings) -> dict[str, str]:
    """Each alias with its model. A weighted alias has the model with the most weight, for uses that need only one."""
    return {
        alias: target if isinstance(target, str) else max(target, key=target.__getitem__)
        for alias, target in settings.aliases.items()
    }


def weighted_aliases(settings: Settings) -> dict[str, dict[str, float]]:
    return {alias: target for alias, target in settings.aliases.items() if isinstance(target, dict)}


def fallback_chains(settings: Settings) -> dict[str, tuple[str, ...]]:
    """For each model, its own fallbacks in order, and then theirs."""
    return {model: tuple(_reachable(model, settings.fallbacks)) for model in settings.fallbacks}


def _models_of(target: str | dict[str, float]) -> list[str]:
    return [target] if isinstance(target, str) else list(target)


def _listed(models: set[str]) -> str:
    return ", ".join(sorted(models)[:20]) + (" and more" if len(models) > 20 else "")


def _reachable(model: str, fallbacks: dict[str, tuple[str, ...]]) -> dict[str, str]:
    """The models that a request can get to, nearest first, each with the model that it comes from."""
    found: dict[str, str] = {}
    visits = [model]
    for visited in visits:
        for fallback in fallbacks.get(visited, ()):
            if fallback not in found:
                found[fallback] = visited
                visits.append(fallback)
    return found


def _loop_from(model: str, fallbacks: dict[str, tuple[str, ...]]) -> list[str]:
    comes_from = _reachable(model, fallbacks)
    if model not in comes_from:
        return []
    loop = [comes_from[model], model]
    while loop[0] != model:
        loop.insert(0, comes_from[loop[0]])
    return loop
