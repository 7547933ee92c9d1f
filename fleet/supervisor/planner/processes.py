"""From checked settings to the processes that they ask for. Only the planner's process runs this."""

import hashlib
import json
import os
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path

import msgspec
from msgspec.structs import replace

import fleet
from fleet.schema.settings import Settings
from fleet.settings.cluster import link_settings
from fleet.settings.engines import EngineInstance, instances
from fleet.settings.load import LoadedSettings
from fleet.settings.upstreams import worker_template
from fleet.supervisor.core.specs import Command, Plan, Probe, ProcessSpec
from fleet.supervisor.planner.indexes import assign_indexes
from fleet.supervisor.planner.installed import engine_dirs, policy_dirs
from ipc.addresses import host_port
from ipc.child import ProcessRole
from ipc.settings.cluster import NodeSettings
from ipc.settings.coordinator import CoordinatorSettings
from ipc.settings.frontend import ApiKey, FrontendSettings
from ipc.settings.generation import LocalModel, ProxySettings
from ipc.settings.generator import GeneratorSettings
from ipc.settings.routing import KeyLimits
from ipc.workers import Role, WorkerSpec

_GENERATOR_START_TIMEOUT = 1800

_encode = msgspec.msgpack.Encoder(order="deterministic").encode


def describe_processes(
    loaded: LoadedSettings,
    models: tuple[LocalModel, ...],
    node: NodeSettings | None,
    reloads: int,
    ports: dict[str, int],
    indexes: dict[str, int],
) -> Plan:
    """`ports` is updated with those picked for engines, and `indexes` with the generators' numbers."""
    settings = loaded.settings
    cluster = loaded.settings.cluster
    code = code_fingerprint()
    coordinator = _coordinator_settings(loaded, models, node)
    frontend = _frontend_settings(settings, models)
    processes = [_child_spec(settings, "coordinator", 0, "coordinator", coordinator, (code, cluster, node))]
    if settings.generator_count:
        proxy = (
            ProxySettings(listen=node.proxy_url, secret=cluster.secret or "", allow=cluster.allow)
            if node
            else ProxySettings()
        )
        processes.append(_child_spec(settings, "proxy", 0, "proxy", proxy, (code, proxy)))
        processes += _generators(loaded, next(model for model in models if model.generated), indexes)
    processes += (_engine(loaded, slot, engine) for slot, engine in enumerate(instances(settings, ports)))
    for slot in range(settings.http_workers):
        processes.append(
            _child_spec(settings, "frontend", slot, f"frontend-{slot}", frontend, (code, reloads, frontend))
        )
    return Plan(
        processes=tuple(processes),
        drain_timeout=settings.drain_timeout,
        hang_timeout=settings.hang_timeout,
        log=settings.log,
        node=node.id if node else 0,
        shares_workers=node is not None,
        url=public_url(settings),
        example=_example(settings),
        warnings=tuple(loaded.warnings),
    )


def code_fingerprint() -> str:
    """Changes with our own files, and with the version of any installed package."""
    root = Path(fleet.__file__).parent.parent
    digest = hashlib.sha256()
    for package in ("coordinator", "fleet", "frontends", "ipc"):
        for path in sorted((root / package).rglob("*.py")):
            digest.update(path.read_bytes())
    installed = [path.name for folder in sys.path for path in Path(folder).glob("*.dist-info")]
    return _digest((digest.digest(), sorted(installed)))


def public_url(settings: Settings) -> str:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host)
    return f"{'https' if settings.http.tls_cert else 'http'}://{host_port(host, settings.port)}"


def _digest(value: object) -> str:
    return hashlib.sha256(_encode(value)).hexdigest()[:16]


def _child_spec(settings: Settings, role: ProcessRole, slot: int, name: str, own: object, fixed: object) -> ProcessSpec:
    """The spec of one of Fleet's own processes, which gets the settings `own` and is replaced when `fixed` changes."""
    return ProcessSpec(
        role=role,
        slot=slot,
        name=name,
        digest=_digest(fixed),
        settings=_encode(own),
        silence_timeout=settings.hang_timeout,
    )


def _key_limits(settings: Settings) -> dict[str, KeyLimits]:
    limits = {str(key.name): msgspec.convert(key, KeyLimits, from_attributes=True) for key in settings.api_keys}
    return {name: limit for name, limit in limits.items() if limit != KeyLimits()}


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
        aliases=settings.aliases,
        tokenized_models=tuple(model.name for model in models),
        admin_token=settings.admin_token,
        public_url=public_url(settings),
        plugin_dirs=policy_dirs(loaded),
        cluster=settings.cluster,
        node=node and replace(node, generated_models=tuple(model.name for model in models if model.generated)),
    )


def _frontend_settings(settings: Settings, models: tuple[LocalModel, ...]) -> FrontendSettings:
    return FrontendSettings(
        http=settings.http,
        timeouts=settings.timeouts,
        relay=settings.relay,
        drain_timeout=settings.drain_timeout,
        aliases=settings.aliases,
        local_models=models,
        max_local_prefill=settings.max_local_prefill,
        api_keys=tuple(ApiKey(name=str(key.name), secret=key.key) for key in settings.api_keys),
        limits=settings.limits,
        key_limits=_key_limits(settings),
        store=settings.store,
        tracing=settings.tracing,
        link=link_settings(settings.cluster),
        state_dir=str(settings.state_dir),
    )


def _generators(loaded: LoadedSettings, model: LocalModel, indexes: dict[str, int]) -> Iterator[ProcessSpec]:
    settings = loaded.settings
    groups: list[tuple[str, Role, int]] = [
        ("prefill", "context", settings.prefill_generators),  # First, as their slots number their KV ports.
        ("generator", "any", settings.generators or 0),
        ("decode", "generation", settings.decode_generators),
    ]
    members = [(f"{prefix}-{index}", role) for prefix, role, count in groups for index in range(count)]
    assign_indexes([name for name, _ in members], indexes)
    for slot, (name, role) in enumerate(members):
        fixed = GeneratorSettings(
            model=model.name,
            directory=model.directory,
            engine=settings.engine,
            engine_options=settings.engine_options,
            precision=settings.precision,
            role=role,
            max_context=settings.max_context,
            batching=settings.batching,
            kv_transfer=settings.kv_transfer,
            plugin_dirs=engine_dirs(loaded) or msgspec.UNSET,
        )
        # The thread count stays out of the digest, so scaling does not restart the others and lose their caches.
        threads = max(1, usable_cores() // len(members))
        own = replace(fixed, threads=threads, drain_timeout=settings.drain_timeout, index=indexes[name])
        yield replace(
            _child_spec(settings, "generator", slot, name, own, fixed),
            worker=WorkerSpec(id=name, kind="generator", role=role, supervised=True, models=(model.name,)),
            start_timeout=_GENERATOR_START_TIMEOUT,
        )


def usable_cores() -> int:
    """The cores that we may run on, or fewer under a container's or a unit's CPU quota."""
    cores = len(os.sched_getaffinity(0))
    try:
        group = Path(Path("/proc/self/cgroup").read_text().rpartition("0::")[2].strip())
        for folder in (group, *group.parents):
            limit = Path(f"/sys/fs/cgroup{folder}/cpu.max")
            quota, period = limit.read_text().split() if limit.exists() else ("max", "")
            if quota != "max":
                cores = min(cores, max(1, int(quota) // int(period)))
    except (OSError, ValueError):
        pass
    return cores


def _engine(loaded: LoadedSettings, slot: int, engine: EngineInstance) -> ProcessSpec:
    entry = engine.entry
    worker = replace(
        worker_template(entry, loaded.settings, loaded.tree.find("engines")),
        id=engine.name,
        role=entry.role,
        url=f"http://{host_port(entry.host, engine.port)}",
        supervised=True,
        kv_events=engine.kv_events,
    )
    ready_path = entry.health_path or "/health"
    probe = Probe(
        kind=entry.probe,
        host=entry.host,
        port=engine.port,
        ready_path=ready_path,
        live_path=entry.liveness_path or ready_path,
        api_key=worker.api_key,
    )
    return ProcessSpec(
        role="engine",
        slot=slot,
        name=engine.name,
        digest=_digest((engine.argv, engine.env, engine.files, entry.working_dir, entry.host, engine.port)),
        command=Command(
            argv=engine.argv, env=engine.env, files=engine.files, working_dir=entry.working_dir, probe=probe
        ),
        worker=worker if entry.routed else None,
        resources=frozenset([f"port {engine.port}", *(f"device {device}" for device in engine.devices)]),
        start_timeout=entry.start_timeout,
        silence_timeout=entry.liveness_timeout,
        stop_grace=entry.stop_timeout,
    )


def _example(settings: Settings) -> str:
    key = ' -H "Authorization: Bearer $API_KEY"' if settings.api_keys else ""
    url = public_url(settings)
    if not settings.generator_count:  # Only the engines know their models' names.
        return f"curl {shlex.quote(f'{url}/v1/models')}{key}"
    body = {"model": settings.model, "messages": [{"role": "user", "content": "Say hello."}], "max_tokens": 32}
    target = shlex.quote(f"{url}/v1/chat/completions")
    return f"curl {target}{key} -H 'Content-Type: application/json' -d {shlex.quote(json.dumps(body))}"
