"""From checked settings to the processes that they ask for. Only the planner's process runs this."""

import json
import shlex
from pathlib import Path

import psutil
from msgspec.structs import replace

from fleet.schema.settings import Settings
from fleet.settings.cluster import link_settings
from fleet.settings.load import LoadedSettings
from fleet.settings.model_names import fallback_chains, plain_aliases, weighted_aliases
from fleet.supervisor.core.specs import Group, Plan
from fleet.supervisor.planner.digest import child_spec
from fleet.supervisor.planner.installed import policy_dirs
from ipc.addresses import host_port
from ipc.generation.messages import GENERATE
from ipc.generation.tasks import task_of
from ipc.keys import KeyLimits, KeyRules
from ipc.settings.cluster import NodeSettings
from ipc.settings.coordinator import CoordinatorSettings
from ipc.settings.frontend import ConfiguredKey, FrontendSettings
from ipc.settings.generation import LocalModel, ProxySettings


def describe_processes(
    loaded: LoadedSettings,
    groups: tuple[Group, ...],
    models: tuple[LocalModel, ...],
    node: NodeSettings | None,
    *,
    code: str,
    reloads: int,
    reconfigures_frontends: bool,
) -> Plan:
    settings = loaded.settings
    cluster = loaded.settings.cluster
    coordinator = _coordinator_settings(loaded, models, node)
    processes = [child_spec(settings, "coordinator", 0, "coordinator", coordinator, (code, cluster, node))]
    if any(group.has_generators for group in groups):
        proxy = (
            ProxySettings(listen=node.proxy_url, secret=cluster.secret or "", allow=cluster.allow)
            if node
            else ProxySettings()
        )
        processes.append(child_spec(settings, "proxy", 0, "proxy", proxy, (code, proxy)))
    processes += (spec for group in groups for spec in group.replicas[: group.min_replicas])
    frontend = _frontend_settings(settings, models)
    fixed = frontend
    if reconfigures_frontends:
        fixed = replace(frontend, aliases={}, weighted_aliases={}, fallbacks={}, local_models=())
    for slot in range(settings.http_workers):
        processes.append(child_spec(settings, "frontend", slot, f"frontend-{slot}", frontend, (code, reloads, fixed)))
    return Plan(
        processes=tuple(processes),
        drain_timeout=settings.drain_timeout,
        hang_timeout=settings.hang_timeout,
        log=settings.log,
        node=node.id if node else 0,
        shares_workers=node is not None,
        url=public_url(settings),
        example=_example(settings, models),
        warnings=tuple(loaded.warnings),
        groups=groups,
        memory_budget=settings.memory_budget,
        sleep_budget=psutil.virtual_memory().total // 2,
        has_outside_workers=loaded.has_outside_workers,
    )


def public_url(settings: Settings) -> str:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host)
    return f"{'https' if settings.http.tls_cert else 'http'}://{host_port(host, settings.port)}"


def _key_limits(settings: Settings) -> dict[str, KeyLimits]:
    return {str(key.name): key.limits for key in settings.api_keys if key.limits != KeyLimits()}


def _key_rules(settings: Settings) -> dict[str, KeyRules]:
    """By name, without the secrets."""
    return {str(key.name): _rules_of(key) for key in settings.api_keys}


def _rules_of(key: KeyRules) -> KeyRules:
    return KeyRules(**{name: getattr(key, name) for name in KeyRules.__struct_fields__})


def _coordinator_settings(
    loaded: LoadedSettings, models: tuple[LocalModel, ...], node: NodeSettings | None
) -> CoordinatorSettings:
    settings = loaded.settings
    return CoordinatorSettings(
        upstreams=loaded.upstreams,
        dialect=settings.dialect,
        dp_aware=settings.dp_aware,
        policy=settings.policy,
        routing=settings.routing,
        limits=settings.limits,
        key_limits=_key_limits(settings),
        aliases=plain_aliases(settings),
        tokenized_models=tuple(model.name for model in models),
        admin_token=settings.admin_token,
        public_url=public_url(settings),
        plugin_dirs=policy_dirs(loaded),
        key_rules=_key_rules(settings),
        store=settings.store,
        state_dir=str(settings.state_dir),
        cluster=settings.cluster,
        node=node and replace(node, generated_models=tuple(model.name for model in models if model.generated)),
    )


def _frontend_settings(settings: Settings, models: tuple[LocalModel, ...]) -> FrontendSettings:
    return FrontendSettings(
        http=settings.http,
        timeouts=settings.timeouts,
        relay=settings.relay,
        drain_timeout=settings.drain_timeout,
        aliases=plain_aliases(settings),
        weighted_aliases=weighted_aliases(settings),
        fallbacks=fallback_chains(settings),
        local_models=models,
        max_local_prefill=settings.max_local_prefill,
        api_keys=tuple(
            ConfiguredKey(name=str(key.name), secret=key.key, rules=_rules_of(key)) for key in settings.api_keys
        ),
        cache_salt_per_key=settings.cache_salt_per_key,
        limits=settings.limits,
        key_limits=_key_limits(settings),
        store=settings.store,
        tracing=settings.tracing,
        link=link_settings(settings.cluster),
        state_dir=str(settings.state_dir),
    )


def _example(settings: Settings, models: tuple[LocalModel, ...]) -> str:
    key = ' -H "Authorization: Bearer $API_KEY"' if settings.api_keys else ""
    url = public_url(settings)
    folders = (Path(model.directory) for model in models if model.name == settings.model)
    if not (settings.generator_count and GENERATE in map(task_of, folders)):  # Only a chat has an obvious request.
        return f"curl {shlex.quote(f'{url}/v1/models')}{key}"
    body = {"model": settings.model, "messages": [{"role": "user", "content": "Say hello."}], "max_tokens": 32}
    target = shlex.quote(f"{url}/v1/chat/completions")
    return f"curl {target}{key} -H 'Content-Type: application/json' -d {shlex.quote(json.dumps(body))}"
